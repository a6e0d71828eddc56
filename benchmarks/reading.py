"""Reading a CSV of 30 columns, beside pandas. Each reader runs in a new process."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

SIZES, REPEATS = (100_000, 1_000_000), 3


def write(path: Path, rows: int) -> None:
    """14 decimals, two with gaps, 6 integers, 7 categories, an id, a label and a client."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": np.arange(rows),
            **{f"x{i}": random.normal(size=rows).round(3) for i in range(14)},
            **{f"n{i}": random.integers(100, size=rows) for i in range(6)},
            **{f"c{i}": random.choice([f"cat{n}" for n in range(8)], rows) for i in range(7)},
            "label": random.choice(["no", "yes"], rows),
            "client": random.choice(list("abc"), rows),
        }
    )
    frame.loc[::17, ["x0", "x1"]] = np.nan
    frame.to_csv(path, index=False)


def reader(name: str) -> Callable[[str], object]:
    """`read` stops where pandas does. `load` also finds repeats, cuts the rows, and scales."""
    if name == "pandas":
        return pd.read_csv
    from fedbeat.data.description.exchange import describe
    from fedbeat.data.options import FederatedData
    from fedbeat.data.pipeline import load
    from fedbeat.data.readers.dispatch import read

    return read if name == "read" else lambda path: describe(load(FederatedData(path), 0))


def measure(name: str, path: str) -> tuple[float, float]:
    """CPU seconds, and megabytes at the peak, both above the imports."""
    read = reader(name)
    memory, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    read(path)
    seconds = time.process_time() - began
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024


def main() -> None:
    print("| Rows | Reader | CPU, s | Memory, MB | CPU ÷ pandas | Memory ÷ pandas |")
    print("|--:|---|--:|--:|--:|--:|")
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            _in_new_process("write", path, rows)
            names = ("pandas", "read", "load")
            repeats = [{n: _in_new_process(n, path) for n in names} for _ in range(REPEATS)]
        for name in names:
            own, theirs = (np.array([each[n] for each in repeats]) for n in (name, "pandas"))
            figures = map(median, (*own.T, *(own / theirs).T))
            print("| {:,} | {} | {:.2f} | {:.0f} | {:.2f} | {:.2f} |".format(rows, name, *figures))


def _in_new_process(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.reading", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout or "[]")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "write":
        write(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        print(json.dumps(measure(*sys.argv[1:])))
