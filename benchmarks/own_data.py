"""The default `fit` on real tables and texts, beside scikit-learn on the pooled rows.

    python -m benchmarks.own_data FILE...

Each contestant starts from the file, in a new process. The time is that of the processor after the
imports, with any workers'. Both have their defaults, but scikit-learn gets one thread, since idle
threads would add to its time.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from operator import itemgetter
from pathlib import Path
from statistics import median

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegressionCV
from threadpoolctl import threadpool_limits

import fedbeat as fb
from benchmarks.real.contestants import pooled_inputs
from benchmarks.real.sets import Parts
from benchmarks.tables import print_table, ratio


def federated(file: Path) -> Callable[[], object]:
    method, data, trainer = fb.Auto(), fb.FederatedData(file), fb.FederatedTrainer(progress=False)

    def fit() -> None:
        with tempfile.TemporaryDirectory() as folder:
            trainer.fit(method, data, run_dir=folder)

    return fit


def scikit_learn(file: Path) -> Callable[[], object]:
    def fit() -> None:
        rows = pd.read_csv(file, na_values="?").astype({"label": str})
        models = {"linear": LogisticRegressionCV(), "boosting": HistGradientBoostingClassifier()}
        for name, (x, _) in pooled_inputs(Parts(rows, rows[:1], None, False), None).items():
            models[name].fit(x, rows.label)

    threadpool_limits(1)
    return fit


def seconds(contestant: Callable[[Path], Callable[[], object]], file: Path) -> tuple[float, float]:
    """On the processor, and on the clock."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    fit = contestant(file)
    used, began = sum(os.times()[:4]), time.perf_counter()
    fit()
    return sum(os.times()[:4]) - used, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    given, rows = parser.parse_args(), {}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for file in given.files:
            turns = [
                [fresh.submit(seconds, each, file).result() for each in (federated, scikit_learn)]
                for _ in range(given.repeats)
            ]
            ours, theirs = zip(*turns, strict=True)
            name = file.parent.name if file.stem == "train" else file.name.partition(".")[0]
            rows[name] = [
                *(f"{median(cpu for cpu, _ in each):.1f}" for each in (ours, theirs)),
                *(ratio(ours, theirs, itemgetter(at)) for at in (0, 1)),
            ]
    print_table(["fedbeat, CPU s", "scikit-learn", "Ratio", "Ratio on the clock"], rows)


if __name__ == "__main__":
    main()
