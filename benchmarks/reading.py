"""`fedbeat inspect` on a CSV of 28 columns, beside pandas. Each reader runs in a new process."""

import io
import logging
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fedbeat.cli.inspect import main as inspect

ROWS, WARM_UP_ROWS, REPEATS = 400_000, 200, 5
TABLES = ("numbers", "mixed", "visits")
READERS = {"pandas": pd.read_csv, "inspect": lambda path: inspect("inspect", [path])}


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


def measure(reader: str, path: Path, warm_up_path: Path) -> tuple[float, float]:
    """Return CPU seconds, and megabytes at the peak, both above those for a small file."""
    logging.disable(logging.WARNING)
    seconds = []
    for file in (warm_up_path, warm_up_path, path):  # The first one loads modules.
        memory, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        with redirect_stdout(io.StringIO()):
            READERS[reader](str(file))
        seconds.append(time.process_time() - began)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return seconds[2] - seconds[1], growth / 1024


def main() -> None:
    print("| Table | Reader | CPU, s | Memory, MB | CPU ÷ pandas | Range | Memory ÷ pandas |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for table in TABLES:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "table.csv"), Path(folder, "warm-up.csv")
            for path, rows in zip(paths, (ROWS, WARM_UP_ROWS), strict=True):
                _in_new_process(write, path, table, rows)
            repeats = [
                [_in_new_process(measure, reader, *paths) for reader in READERS]
                for _ in range(REPEATS)
            ]
        by_reader = np.array(repeats).swapaxes(0, 1)  # [readers, repeats, 2]
        for reader, costs in zip(READERS, by_reader, strict=True):
            seconds, megabytes = np.median(costs, 0)
            times, memories = (costs / by_reader[0]).T
            print(
                f"| {table} | {reader} | {seconds:.2f} | {megabytes:.0f} | {np.median(times):.1f} "
                f"| {times.min():.1f} to {times.max():.1f} | {np.median(memories):.2f} |"
            )


def _in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


if __name__ == "__main__":
    main()
