"""The size of a run folder with 3,000 classes, for few clients and for four times as many.

    python -m benchmarks.classes --method JointTransition

Auto takes far longer, since it fits six models with 3,000 outputs each.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np

import fedbeat as fb
from benchmarks.tables import print_table

CLASSES, COLUMNS, WRONG, CLIENTS = 3000, 16, 0.2, (5, 20)


def write_rows(file: Path, count: int) -> None:
    random = np.random.default_rng(0)
    true = np.arange(count) % CLASSES
    x = 3 * random.normal(size=(CLASSES, COLUMNS))[true] + random.normal(size=(len(true), COLUMNS))
    label = np.where(random.random(len(true)) < WRONG, random.permutation(true), true)
    np.savez(file, x=x.astype(np.float32), y=label)


def measured(method: fb.Method, clients: int, rows: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        write_rows(file := Path(folder, "rows.npz"), rows)
        began, data = time.perf_counter(), fb.FederatedData(file, clients=clients)
        run = fb.FederatedTrainer(progress=False).fit(method, data, run_dir=Path(folder, "run"))
        size = sum(each.stat().st_size for each in run.path.rglob("*"))
        return f"{size / 1e6:.0f} MB in {time.perf_counter() - began:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="JointTransition")
    parser.add_argument("--clients", nargs="+", type=int, default=CLIENTS)
    parser.add_argument("--rows", type=int, default=6 * CLASSES)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    sizes = [measured(fb.Blueprint(given.method)(), count, given.rows) for count in given.clients]
    print_table([f"{count} clients" for count in given.clients], {given.method: sizes})


if __name__ == "__main__":
    main()
