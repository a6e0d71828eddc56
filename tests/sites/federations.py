"""Real coordinators and sites, on the loopback."""

import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml

from fedbeat.data.readers.dispatch import read
from fedbeat.settings import plain
from tests.forks import Fork
from tests.runs import start

NAMES = ("east", "north", "south")
LIMIT = 300


def write_data():
    """A file for each site, one with all of them for a simulation, and test and public data."""
    digits, client = read("digits"), np.repeat(["north", "south", "east"], [90, 60, 40])
    x, y = digits.x[:190], digits.y[:190].copy()
    y[(client == "east") & (y == 0)] = 1  # A site need not have every class.
    np.savez("all.npz", x=x, y=y, client=client)
    for name in NAMES:
        own = client == name
        np.savez(f"{name}.npz", x=x[own], y=y[own], client=client[own])
    np.savez("test.npz", x=digits.x[-100:], y=digits.y[-100:])
    np.savez("public.npz", x=digits.x[400:500], y=digits.y[400:500])


def config_of(method, **data):
    return {"method": plain(method), "data": {"source": "unread.npz", **data}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Federation:
    """Starts the commands, and ends whichever are left."""

    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.processes, self.output = {}, {}
        self.shared_flags = ()

    def opt_out(self):
        """Let every party that starts from now on do without secure sums."""
        self.shared_flags = ("--trainer.privacy.secure", "false")

    def serve(self, config, *flags, **options):
        Path("config.yaml").write_text(yaml.safe_dump(config))
        self._start("coordinator", "serve", "--config", "config.yaml", *flags, **options)

    def join(self, name, *flags, **options):
        self._start(name, "join", "--data.source", f"{name}.npz", *flags, **options)

    def until(self, name, text):
        """Wait until a process has written this."""
        deadline = time.monotonic() + LIMIT
        while text not in self.said(name):
            assert time.monotonic() < deadline, self.everything()
            assert self.processes[name].poll() is None or text in self.said(name), self.everything()
            time.sleep(0.02)

    def said(self, name):
        self.output[name] += (self.processes[name].stdout.buffer.read() or b"").decode()
        return self.output[name]

    def everything(self):
        return "\n".join(f"--- {name}\n{self.said(name)}" for name in self.processes)

    def finish(self, *names, status=0):
        deadline = time.monotonic() + LIMIT
        for name in names or self.processes:
            while self.processes[name].poll() is None:
                assert time.monotonic() < deadline, self.everything()
                self.everything()
                time.sleep(0.1)
            assert self.processes[name].returncode == status, self.everything()

    def kill(self, name):
        with suppress(ProcessLookupError):
            os.killpg(self.processes[name].pid, signal.SIGKILL)
        self.processes[name].kill()  # It may not have its own process group yet.
        self.processes[name].wait()

    def _start(self, name, command, *flags, **options):
        own = ("--address", self.address, "--run_dir", name, *self.shared_flags)
        launch = start if options else Fork
        self.processes[name], self.output[name] = launch(command, *own, *flags, **options), ""
        os.set_blocking(self.processes[name].stdout.fileno(), False)


class Slowly:
    """A callback that leaves a killed site the time to come back."""

    def on_round_end(self, row):
        time.sleep(0.8)


SLOWLY = ("--trainer.callbacks", "tests.sites.federations.Slowly")
