"""Starting a coordinator and its sites on the loopback, and waiting for them."""

import csv
import gc
import math
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

import fedbeat
from fedbeat.cli.main import main

SECONDS = 1200
# All parties share this machine's cores.
ONE_THREAD = "--trainer.threads 1"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_together(folder: str | Path, *commands: str) -> None:
    """Each is a command of fedbeat's."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "fedbeat", *command.split()],
            cwd=folder,
            env=environment,
            stdout=subprocess.DEVNULL,
        )
        for command in commands
    ]
    try:
        if any(each.wait(SECONDS) for each in processes):
            sys.exit("A run failed.")
    finally:
        for each in processes:
            each.kill()


def import_everything() -> None:
    """Import all that a party needs, so that a fork of this process starts at once."""
    for package in ("cli", "data", "federation", "learners", "methods", "sites"):
        path = import_module(f"fedbeat.{package}").__path__
        for module in pkgutil.walk_packages(path, f"fedbeat.{package}."):
            import_module(module.name)
    import_module("torch._dynamo")  # Torch imports it with the first optimiser.
    torch.set_num_threads(1)  # Once OpenMP has started threads here, it would hang in a fork.
    gc.freeze()


class Fork:
    """Calls a function in a child of this process, which must have no threads.

    Attributes:
        peak_mb: The child's peak resident memory, once it has ended.
    """

    def __init__(self, work: Callable[[], object], log: Path) -> None:
        self.status: int | None = None
        self.peak_mb = self.cpu_seconds = 0.0
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid:
            return
        status = 1
        try:
            os.chdir(log.parent)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for stream in (1, 2):
                os.dup2(output, stream)
            work()
            status = 0
        except SystemExit as end:
            status = end.code if isinstance(end.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def poll(self, waits: bool = False) -> int | None:
        """Return the exit status, or None while the child runs."""
        if self.status is None:
            pid, status, usage = os.wait4(self.pid, 0 if waits else os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
                self.peak_mb = usage.ru_maxrss / 1024
                self.cpu_seconds = usage.ru_utime + usage.ru_stime
        return self.status

    def send(self, number: signal.Signals) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self.poll(waits=True)


def fork_command(
    folder: Path, name: str, command: str, prepare: Callable[[], object] = lambda: None
) -> Fork:
    """Start a command of fedbeat's in `folder`, with the run folder `name` and a log beside it."""

    def run() -> None:
        prepare()
        main(f"{command} --run_dir {name} {ONE_THREAD}".split())

    return Fork(run, folder / f"{name}.log")


def write_sites(table: Path, folder: Path, count: int | None) -> list[str]:
    """Write NAME.csv for each of the table's largest clients, and all.csv. Return the names."""
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    names = [name for name, _ in Counter(row["client"] for row in rows).most_common(count)]
    for stem, clients in [("all", names), *((name, [name]) for name in names)]:
        with (folder / f"{stem}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row for row in rows if row["client"] in clients)
    return names


def largest_difference(first: Path, second: Path) -> float:
    """Return the largest difference between two runs' final weights, over all of their stages."""
    ours, theirs = _final_weights(first), _final_weights(second)
    shapes = [{key: tensor.shape for key, tensor in run.items()} for run in (ours, theirs)]
    if not ours or shapes[0] != shapes[1]:
        return math.inf
    gaps = [(ours[key] - theirs[key])[ours[key] != theirs[key]].abs() for key in ours]
    return torch.cat([torch.zeros(1), *gaps]).max().item()


def _final_weights(run_dir: Path) -> dict[tuple[str, str], torch.Tensor]:
    run = fedbeat.Run(run_dir)
    return {
        (stage, name): tensor.double()
        for stage in run.finished
        for name, tensor in torch.load(run.checkpoint(stage)).get("state_dict", {}).items()
    }
