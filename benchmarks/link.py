"""The default run between real sites, on the loopback and over a slow link, beside its simulation.

    python -m benchmarks.link heart/train.csv
    python -m benchmarks.link stroke/train.csv --sites 12 --categorical heparin_before face

The table's column `client` gives the sites. Over the link, each party has a network namespace of
its own. Not every kernel has netem, so a process between TUN devices delays the packets. TCP's
handshake and slow start thus pay the round trip too. This needs Linux, and no privileges.
"""

import argparse
import ctypes
import fcntl
import heapq
import json
import os
import select
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.parties import (
    SECONDS,
    Fork,
    fork_command,
    import_everything,
    largest_difference,
    write_sites,
)
from benchmarks.tables import print_table
from fedbeat.sites.keys import make_keys

ONE_WAY_SECONDS, BITS_PER_SECOND = 0.05, 50e6
COORDINATOR_HOST, PORT = "10.0.0.1", 9092
IS_ISOLATED = "FEDBEAT_BENCHMARK_IS_ISOLATED"
# From Linux's sched.h and if_tun.h.
CLONE_NEWNET, TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x40000000, 0x400454CA, 0x1, 0x1000
LIBC = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Measurement:
    """One run. `messages` and `site_mb` are the most of any site, and `wire_mb` is all traffic."""

    seconds: float
    cpu_seconds: float
    messages: int
    wire_mb: float
    coordinator_mb: float
    site_mb: float
    difference: float


def call_libc(name: str, *arguments: int) -> None:
    if getattr(LIBC, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")


def open_current_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def new_namespace() -> Iterator[int]:
    """Run the block in a new network namespace, and yield a descriptor that keeps it alive."""
    former = open_current_namespace()
    call_libc("unshare", CLONE_NEWNET)
    try:
        yield open_current_namespace()
    finally:
        call_libc("setns", former, CLONE_NEWNET)


def open_tun(name: str, host: str, peer: str) -> int:
    """Add a point-to-point device to this namespace, and return the descriptor of its packets."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    for command in (f"addr add {host} peer {peer} dev {name}", f"link set {name} up"):
        subprocess.run(["ip", *command.split()], check=True)
    return device


def delay_packets(other_end: dict[int, int]) -> None:
    """Pass each device's packets to its other end, at the link's rate and after its delay."""
    in_flight: list[tuple[float, int, bytes]] = []
    busy_until = dict.fromkeys(other_end, 0.0)
    while True:
        pause = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for device in select.select(list(other_end), [], [], pause)[0]:
            packet = os.read(device, 2**16)
            start = max(busy_until[device], time.monotonic())
            busy_until[device] = start + 8 * len(packet) / BITS_PER_SECOND
            arrival = busy_until[device] + ONE_WAY_SECONDS
            heapq.heappush(in_flight, (arrival, other_end[device], packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, device, packet = heapq.heappop(in_flight)
            os.write(device, packet)


def wire_bytes() -> int:
    """Return the bytes that have crossed the coordinator's devices, both ways."""
    return sum(
        device.bytes_sent + (0 if name == "lo" else device.bytes_recv)
        for name, device in psutil.net_io_counters(pernic=True).items()
    )


def run_sites(folder: Path, label: str, host: str, namespaces: dict[str, int]) -> Measurement:
    """Start all parties at once, each site in its namespace, and wait until the last has ended."""
    start, bytes_before = time.monotonic(), wire_bytes()
    address = f"--address {host}:{PORT}"
    with ExitStack() as stack:
        parties = [fork_command(folder, label, f"serve {address} --keys keys/coordinator")]
        for name, namespace in namespaces.items():
            command = f"join {address} --keys keys/{name}"
            command += f" --data.source {name}.csv"
            enter = partial(call_libc, "setns", namespace, CLONE_NEWNET)
            parties.append(fork_command(folder, f"{label}-{name}", command, enter))
        for party in parties:
            stack.callback(party.kill)
        while set(statuses := [party.poll() for party in parties]) != {0}:
            if any(statuses) or time.monotonic() > start + SECONDS:
                sys.exit("\n".join(log.read_text() for log in folder.glob(f"{label}*.log")))
            time.sleep(0.02)
    seconds = time.monotonic() - start
    records = [folder / f"{label}-{name}/privacy/sent.csv" for name in namespaces]
    return Measurement(
        seconds,
        sum(party.cpu_seconds for party in parties),
        max(len(record.read_text().splitlines()) - 1 for record in records),
        (wire_bytes() - bytes_before) / 1e6,
        parties[0].peak_mb,
        max(party.peak_mb for party in parties[1:]),
        largest_difference(folder / label, folder / "simulation"),
    )


def measure(folder: Path, names: list[str], repeats: int) -> dict[str, list[Measurement]]:
    """Run on the loopback and over the link in turn."""
    namespaces: dict[str, int] = {}
    other_end: dict[int, int] = {}
    for number, name in enumerate(names, 1):
        site_host = f"10.0.{number}.2"
        with new_namespace() as namespaces[name]:
            far = open_tun("uplink", site_host, COORDINATOR_HOST)
        near = open_tun(f"site{number}", COORDINATOR_HOST, site_host)
        other_end |= {near: far, far: near}
    together = dict.fromkeys(names, open_current_namespace())
    link = Fork(partial(delay_packets, other_end), folder / "link.log")
    runs: dict[str, list[Measurement]] = {"Loopback": [], "Slow link": []}
    try:
        for repeat in range(repeats):
            runs["Loopback"].append(run_sites(folder, f"near{repeat}", "127.0.0.1", together))
            runs["Slow link"].append(
                run_sites(folder, f"far{repeat}", COORDINATOR_HOST, namespaces)
            )
    finally:
        link.kill()
    return runs


def format_row(runs: list[Measurement]) -> list[str]:
    return [
        ", ".join(f"{run.seconds:.1f}" for run in runs),
        f"{median(run.cpu_seconds for run in runs):.1f}",
        str(max(run.messages for run in runs)),
        f"{median(run.wire_mb for run in runs):.1f}",
        f"{max(run.coordinator_mb for run in runs):.0f}",
        f"{max(run.site_mb for run in runs):.0f}",
        f"{max(run.difference for run in runs):.1g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--sites", type=int, help="Take only this many of the largest clients.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--categorical", nargs="+", default=[], help="For the simulation.")
    args = parser.parse_args()
    if IS_ISOLATED not in os.environ:  # Start again in a namespace, which is the coordinator's.
        command = ["unshare", "-rn", sys.executable, "-m", "benchmarks.link", *sys.argv[1:]]
        os.execvpe(command[0], command, {**os.environ, IS_ISOLATED: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # No proxy can be reached from these namespaces.
    import_everything()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        names = write_sites(args.table, folder, args.sites)
        make_keys(folder / "keys", names, ["127.0.0.1", COORDINATOR_HOST])
        (folder / "data.yaml").write_text(json.dumps({"data": {"categorical": args.categorical}}))
        start = time.monotonic()
        simulation = fork_command(
            folder, "simulation", "fit --config data.yaml --data.source all.csv"
        )
        if simulation.poll(waits=True):
            sys.exit((folder / "simulation.log").read_text())
        print(f"The simulation takes {time.monotonic() - start:.1f} s.")
        runs = measure(folder, names, args.repeats)
    header = ["Seconds", "CPU s", "Messages a site", "MB on the wire", "Coordinator, MiB"]
    header += ["Site, MiB", "Weights, off the simulation's"]
    print_table(header, {name: format_row(repeats) for name, repeats in runs.items()})
    print(f"The machine's load average is {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
