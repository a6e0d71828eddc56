"""Starting one loop in processes of its own, and measuring it from outside."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from benchmarks.workloads import Workload

# Ray and torchrun listen on the machine's outward address, and Ray probes for a cloud.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Setup:
    """A file in `loops/`, the threads that torch may use, and the processes under torchrun."""

    loop: str
    threads: int
    options: dict[str, Any] = field(default_factory=dict)
    torchrun: int = 0


@dataclass(frozen=True)
class Measurement:
    """Seconds and megabytes.

    Args:
        start: From the launch to the end of the first round, less one usual round.
        round: The median of the other rounds.
        memory: The most that all processes held together, with shared pages counted once.
        above_imports: How far the first process's peak rose after its imports.
        accuracy: Of the last weights.
    """

    start: float
    round: float
    memory: float
    above_imports: float
    accuracy: float


def measure(setup: Setup, workload: Workload, folder: Path) -> Measurement:
    command = [sys.executable]
    if setup.torchrun:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={setup.torchrun}"]
        command += ["--master-addr=127.0.0.1", "--master-port=29500"]
    command += ["-m", "benchmarks.loops", setup.loop, str(folder)]
    command += [json.dumps(asdict(workload)), json.dumps(setup.options)]
    if setup.loop.startswith("with_"):
        command = [*LOOPBACK_ONLY, *command]
    environment = {**os.environ, **QUIET, "OMP_NUM_THREADS": str(setup.threads)}
    (folder / "result.json").unlink(missing_ok=True)
    with (folder / "log").open("w") as log:
        launched = time.time()
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        memory = _watch(process)
    if process.returncode:
        raise RuntimeError(f"{setup} failed:\n{(folder / 'log').read_text()}")
    result = json.loads((folder / "result.json").read_text())
    marks = result["marks"]
    usual = median(end - start for start, end in pairwise(marks[1:]))
    accuracy = workload.accuracy(folder, torch.load(folder / "weights.pt"))
    return Measurement(
        marks[1] - launched - usual, usual, memory, result["above_imports"], accuracy
    )


def _watch(process: psutil.Popen) -> float:
    """Sample the memory until the process ends. Looking is not free, so it is done rarely."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(1)
    return peak / 2**20
