"""`fedbeat inspect` on a CSV of 28 columns, beside pandas. Each reader runs in a new process."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

ROWS, WARM_UP_ROWS, REPEATS = 400_000, 200, 3
TABLES = ("numbers", "mixed", "visits")


def write(path: Path, table: str, rows: int) -> None:
    """Write a label, a client and 26 other columns, of which two have gaps."""
    random = np.random.default_rng(0)
    columns = {"label": random.choice(["no", "yes"], rows), "client": random.choice([*"abc"], rows)}
    if table == "mixed":
        columns["id"] = np.arange(rows)
    if table == "visits":
        columns["patient_id"] = random.integers(rows // 4, size=rows)
        columns["reference"] = np.char.add("R", random.permutation(rows).astype(str))
        columns["seen"] = random.integers(10**9, 17 * 10**8, rows).astype("datetime64[s]")
    if table != "numbers":
        columns |= {f"n{i}": random.integers(100, size=rows) for i in range(6)}
        columns |= {f"c{i}": random.choice([f"cat{n}" for n in range(8)], rows) for i in range(7)}
    for index in range(28 - len(columns)):
        is_gap = (np.arange(rows) % 17 == 0) & (index < 2)
        columns[f"x{index}"] = pa.array(random.normal(size=rows).round(3), mask=is_gap)
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def reader(name: str) -> Callable[[str], object]:
    if name == "pandas":
        return pd.read_csv
    from fedbeat.cli.inspect import main as inspect

    return lambda path: inspect("inspect", [path])


def measure(name: str, path: str, warm_up_path: str) -> tuple[float, float]:
    """Return CPU seconds, and megabytes at the peak, both above those for a small file."""
    read, seconds = reader(name), []
    for file in (warm_up_path, warm_up_path, path):  # The first one loads modules.
        memory, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        with redirect_stdout(sys.stderr):
            read(file)
        seconds.append(time.process_time() - began)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return seconds[2] - seconds[1], growth / 1024


def main() -> None:
    print("| Table | Reader | CPU, s | Memory, MB | CPU ÷ pandas | Memory ÷ pandas |")
    print("|---|---|--:|--:|--:|--:|")
    names = ("pandas", "inspect")
    for table in TABLES:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "table.csv"), Path(folder, "warm-up.csv")
            for path, rows in zip(paths, (ROWS, WARM_UP_ROWS), strict=True):
                _in_new_process("write", path, table, rows)
            repeats = [
                {name: _in_new_process(name, *paths) for name in names} for _ in range(REPEATS)
            ]
        baseline = np.array([repeat["pandas"] for repeat in repeats])
        for name in names:
            costs = np.array([repeat[name] for repeat in repeats])
            figures = map(median, (*costs.T, *(costs / baseline).T))
            print("| {} | {} | {:.2f} | {:.0f} | {:.2f} | {:.2f} |".format(table, name, *figures))


def _in_new_process(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.reading", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout or "[]")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "write":
        write(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    else:
        print(json.dumps(measure(*sys.argv[1:])))
