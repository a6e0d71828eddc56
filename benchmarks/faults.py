"""Kills, freezes and cut links at seeded moments. Each run must end with the undisturbed model.

    python -m benchmarks.faults heart/train.csv --trials 50

The table's three largest clients are the sites, with TLS and keys. Each reaches the coordinator
through a relay on the loopback, whose death cuts the link. As under the shipped service files, a
party that is killed or ends with status 75 is started again. Any other error fails the trial. If
the coordinator has finished while a site was away, it is started once more, as its warning asks.
"""

import argparse
import random
import select
import shutil
import signal
import socket
import socketserver
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.parties import (
    Fork,
    fork_command,
    free_port,
    import_everything,
    largest_difference,
    write_sites,
)
from benchmarks.tables import print_table
from fedbeat.cli.command import TRY_AGAIN
from fedbeat.sites.keys import make_keys

SITES, COORDINATOR = 3, "coordinator"
KINDS = ("kill", "freeze", "cut")
# A freeze may outlast the coordinator's --timeout, which is short so that this happens.
TIMEOUT_SECONDS, MAX_OUTAGE_SECONDS, HANG_SECONDS = 4, 6, 120
EQUAL = "equal"


@dataclass(frozen=True)
class Fault:
    """It strikes once the first site has sent `messages`, and `delay` seconds more have passed."""

    kind: str
    victim: str
    messages: int
    delay: float
    outage: float

    @classmethod
    def draw(cls, seed: int, sites: list[str], total_messages: int) -> "Fault":
        rng = random.Random(seed)
        victim = COORDINATOR if seed % 2 else rng.choice(sites)
        outage = rng.uniform(0, MAX_OUTAGE_SECONDS if KINDS[seed % 3] == "freeze" else 2)
        messages = rng.randrange(1, total_messages)
        return cls(KINDS[seed % 3], victim, messages, rng.uniform(0, 0.01), outage)


def relay(port: int, coordinator_port: int) -> None:
    """Pass each connection to `port` on to the coordinator, until this process is killed."""

    def handle(site: socket.socket, *_: object) -> None:
        address = "127.0.0.1", coordinator_port
        with suppress(OSError), socket.create_connection(address) as coordinator:
            other_end = {site: coordinator, coordinator: site}
            for end in other_end:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                for source in select.select(list(other_end), [], [])[0]:
                    if not (content := source.recv(2**16)):
                        return
                    other_end[source].sendall(content)

    socketserver.ThreadingTCPServer.allow_reuse_address = True
    socketserver.ThreadingTCPServer(("127.0.0.1", port), handle).serve_forever()  # type: ignore[arg-type]


class Trial:
    """One run in `folder`, whose parent holds the tables and the keys."""

    def __init__(self, folder: Path, sites: list[str]) -> None:
        folder.mkdir()
        self.folder, self.sites, self.parties = folder, sites, [COORDINATOR, *sites]
        port = free_port()
        serve = f"serve --address 127.0.0.1:{port} --keys ../keys/coordinator"
        serve += f" --timeout {TIMEOUT_SECONDS}"
        self._launchers = {COORDINATOR: partial(fork_command, folder, COORDINATOR, serve)}
        for name in sites:
            relay_port = free_port()
            join = f"join --address 127.0.0.1:{relay_port} --keys ../keys/{name}"
            join += f" --data.source ../{name}.csv"
            self._launchers[name] = partial(fork_command, folder, name, join)
            link = partial(relay, relay_port, port)
            self._launchers[f"link {name}"] = partial(Fork, link, folder / "links.log")
        self.is_served_twice = False
        self._running: dict[str, Fork] = {}

    def count_messages(self) -> int:
        record = self.folder / self.sites[0] / "privacy/sent.csv"
        return record.read_bytes().count(b"\n") - 1 if record.exists() else 0

    def play(self, fault: Fault | None) -> str | None:
        """Run to the end, and return what went wrong, if anything."""
        deadline = time.monotonic() + HANG_SECONDS
        self._running = {name: launch() for name, launch in self._launchers.items()}
        try:
            while any(self._running[name].poll() != 0 for name in self.parties):
                if time.monotonic() > deadline:
                    return "hang"
                if fault and self.count_messages() >= fault.messages:
                    self._strike(fault)
                    fault = None
                for name, process in self._running.items():
                    if process.poll() in (TRY_AGAIN, -signal.SIGKILL):
                        self._running[name] = self._launchers[name]()
                    elif process.status:
                        return f"{name} ended with status {process.status}"
                if self._running[COORDINATOR].status == 0 and not self._are_all_served():
                    self.is_served_twice = True
                    self._running[COORDINATOR] = self._launchers[COORDINATOR]()
                time.sleep(0.01)
            return "the fault came too late" if fault else None
        finally:
            for process in self._running.values():
                process.kill()

    def _are_all_served(self) -> bool:
        return all((self.folder / name / "summary.json").exists() for name in self.sites)

    def _strike(self, fault: Fault) -> None:
        names = [fault.victim]
        if fault.kind == "cut":
            names = [f"link {name}" for name in (self.sites if COORDINATOR in names else names)]
        time.sleep(fault.delay)
        for name in names:
            self._running[name].send(signal.SIGSTOP if fault.kind == "freeze" else signal.SIGKILL)
        time.sleep(fault.outage)
        if fault.kind == "freeze":
            self._running[fault.victim].send(signal.SIGCONT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--first_seed", type=int, default=0)
    args = parser.parse_args()
    import_everything()
    folder = Path(tempfile.mkdtemp(prefix="faults-"))
    sites = write_sites(args.table, folder, SITES)
    make_keys(folder / "keys", sites, ["127.0.0.1"])
    undisturbed = Trial(folder / "undisturbed", sites)
    if problem := undisturbed.play(None):
        sys.exit(f"Without a fault: {problem}. See {undisturbed.folder}.")
    total_messages, model = undisturbed.count_messages(), undisturbed.folder / COORDINATOR
    trials, equal = Counter[str](), Counter[str]()
    for seed in range(args.first_seed, args.first_seed + args.trials):
        fault, start = Fault.draw(seed, sites, total_messages), time.monotonic()
        trial = Trial(folder / str(seed), sites)
        outcome = trial.play(fault)
        if outcome is None:
            gaps = [largest_difference(trial.folder / name, model) for name in trial.parties]
            outcome = f"weights differ by {max(gaps):.1g}" if any(gaps) else EQUAL
        print(f"{seed}: {outcome} after {time.monotonic() - start:.0f} s, {fault}", flush=True)
        if trial.is_served_twice:
            print(f"{seed}: a second `serve` handed the model over.")
        label = f"{fault.kind}, {'the coordinator' if fault.victim == COORDINATOR else 'a site'}"
        trials[label] += 1
        equal[label] += outcome == EQUAL
    rows = {label: [str(trials[label]), str(equal[label])] for label in sorted(trials)}
    print_table(["Trials", "Equal models"], rows)
    if equal != trials:
        sys.exit(f"The logs are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
