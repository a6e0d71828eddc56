"""The default `fit` on real tables and texts, beside scikit-learn on the pooled rows.

    python -m benchmarks.own_data FILE...

Each contestant starts from the file, in a new process. The time is that of the processor after the
imports, with any workers'. Both have their defaults, but scikit-learn gets one thread, since idle
threads would add to its time.
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegressionCV
from threadpoolctl import threadpool_limits

import fedbeat as fb
from benchmarks.real.contestants import pooled_inputs
from benchmarks.real.sets import Parts
from benchmarks.tables import print_table, ratio
from benchmarks.timing import clock, cpu, in_turns, typical


def federated(file: Path) -> Callable[[], object]:
    method, data, trainer = fb.Auto(), fb.FederatedData(file), fb.FederatedTrainer(progress=False)

    def fit() -> None:
        with tempfile.TemporaryDirectory() as folder:
            trainer.fit(method, data, run_dir=folder)

    logging.disable(logging.WARNING)
    return fit


def scikit_learn(file: Path) -> Callable[[], object]:
    def fit() -> None:
        rows = pd.read_csv(file, na_values="?").astype({"label": str})
        models = {"linear": LogisticRegressionCV(), "boosting": HistGradientBoostingClassifier()}
        for name, (x, _) in pooled_inputs(
            Parts(rows, rows[:1], rows.label.to_numpy(), False), None
        ).items():
            models[name].fit(x, rows.label)

    warnings.simplefilter("ignore")
    threadpool_limits(1)
    return fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    given, rows = parser.parse_args(), {}
    for file in given.files:
        ours, theirs = in_turns(
            [partial(f, file) for f in (federated, scikit_learn)], given.repeats
        )
        name = file.parent.name if file.stem == "train" else file.name.partition(".")[0]
        ratios = [ratio(ours, theirs, kind) for kind in (cpu, clock)]
        rows[name] = [typical(ours, cpu), typical(theirs, cpu), *ratios]
    print_table(["fedbeat, CPU s", "scikit-learn", "Ratio", "Ratio on the clock"], rows)


if __name__ == "__main__":
    main()
