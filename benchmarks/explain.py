"""The time of `explain` and of `predict --reasons`, against that of the default `fit`.

python -m benchmarks.explain TABLES...     # A made-up wide table and a long one are added.
"""

import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import fedbeat as fb
from benchmarks.tables import print_table

MADE_UP_SHAPES = ((600, 1000), (100_000, 10))
PREDICTED_ROWS = 1000


def write_table(folder: Path, rows: int, columns: int) -> Path:
    """Write normal columns, of which the first three decide the label."""
    x = np.random.default_rng(0).normal(size=(rows, columns + 1)).round(3)
    table = pd.DataFrame(x[:, :-1]).add_prefix("x")
    path = folder / f"{rows}x{columns}.csv"
    table.assign(label=x[:, 0] + x[:, 1] * x[:, 2] > x[:, -1] / 2).to_csv(path, index=False)
    return path


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measure(table: Path, run: Path) -> list[str]:
    trainer = fb.FederatedTrainer("cpu", 1, progress=False)
    fit = seconds(lambda: trainer.fit(fb.Auto(), fb.FederatedData(table), run_dir=run))
    explain = seconds(lambda: fb.explain(run))
    predictor, rows = fb.Predictor(run), pd.read_csv(table, nrows=PREDICTED_ROWS)
    predict = seconds(lambda: predictor(rows))
    reasons = seconds(lambda: predictor(rows, reasons=3))
    return [f"{figure:.2f}" for figure in (fit, explain, explain / fit, predict, reasons)]


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(write_table(folder, 100, 3), folder / "warm-up")  # Imports are not timed.
        tables = [*map(Path, sys.argv[1:]), *(write_table(folder, *s) for s in MADE_UP_SHAPES)]
        rows = {str(table): measure(table, folder / str(i)) for i, table in enumerate(tables)}
    print_table(["fit, CPU s", "explain", "ratio", "predict", "with reasons"], rows)


if __name__ == "__main__":
    main()
