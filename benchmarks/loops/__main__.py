"""Run one loop in this process, and leave its times and its weights in the folder."""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.workloads import Workload


def peak_megabytes() -> float:
    """Not `getrusage`, whose peak a process inherits from its parent."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def main(name: str, folder: Path, workload: Workload, options: dict[str, object]) -> None:
    loop, marks = import_module(f"benchmarks.loops.{name}"), []
    imports = peak_megabytes()

    def mark() -> None:
        if workload.device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.time())

    if weights := loop.run(workload, folder, mark, **options):  # Only the first process has any.
        result = {"marks": marks, "above_imports": peak_megabytes() - imports}
        (folder / "result.json").write_text(json.dumps(result))
        torch.save(weights, folder / "weights.pt")


if __name__ == "__main__":
    name, folder, workload, options = sys.argv[1:]
    main(name, Path(folder), Workload(**json.loads(workload)), json.loads(options))
