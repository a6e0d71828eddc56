"""Adapting, checking labels and updating, on real data. See docs/results.md.

python -m benchmarks.routine adapt FOLDER [--encoder NAME]     # train and test, both with `client`
python -m benchmarks.routine checks SETS... [--flip column]    # as for benchmarks.real
python -m benchmarks.routine update FLAGS_OF_FIT...
"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

import fedbeat as fb
from benchmarks import checks
from fedbeat.cli.experiment import Experiment
from fedbeat.data.pipeline import load
from fedbeat.runs.choices import adapted_folder

Rows = Iterator[dict[str, Any]]

TRAINER = fb.FederatedTrainer("cpu", 1, progress=False, evaluate_every=100)


def adapt(given: argparse.Namespace, seed: int, folder: Path) -> Rows:
    """Each model on each client's test rows, as the mean over clients."""
    train, test = (next(given.folder.glob(f"{part}.*")) for part in ("train", "test"))
    data = fb.FederatedData(train, encoder=given.encoder, image_size=given.image_size)
    run = TRAINER.fit(fb.Auto(), data, seed=seed, run_dir=folder)
    choices = fb.adapt(run)
    known = (pd.read_csv if test.suffix == ".csv" else pd.read_parquet)(test)
    joint, found = fb.Predictor(run), []
    for client, choice in choices.items():
        alone = fb.Predictor(adapted_folder(run, client) / "alone")
        is_own = (known.client == client).to_numpy()
        is_class = known.label[is_own].to_numpy(str)[:, None] == np.array(joint.classes)
        for model, predictor in {
            "alone": alone,
            "joint": joint,
            "kept": fb.Predictor(run, client),
        }.items():
            beliefs = predictor.probabilities(test)[is_own]
            ranked = is_class.any(0) & ~is_class.all(0)
            found.append(
                {
                    "row": model,
                    "accuracy": 100 * np.mean(beliefs.argmax(1) == is_class.argmax(1)),
                    "log loss": -np.log(beliefs[is_class].clip(1e-7)).mean(),
                    "AUROC": metrics.roc_auc_score(is_class[:, ranked], beliefs[:, ranked]),
                    "not joint": choice.kept != "joint",
                }
            )
    yield from pd.DataFrame(found).groupby("row").mean().reset_index().to_dict("records")


def update(given: argparse.Namespace, seed: int, folder: Path) -> Rows:
    """The old model has four fifths of the rows. Then the others arrive."""
    method, data, network = Experiment(given.flags).parts
    fresh = TRAINER.fit(method, data, network, seed=seed, run_dir=folder / "fresh")
    rows = np.array([line["row"] for line in fb.audit(fresh).rows])
    missing = pd.DataFrame({"row": rows[rows % 5 == 0], "corrected": "drop"})
    missing.to_csv(folder / "missing.csv", index=False)
    earlier = replace(data, corrections=folder / "missing.csv")
    old = TRAINER.fit(method, earlier, network, seed=seed, run_dir=folder / "old")
    new = TRAINER.fit(
        method,
        replace(data, corrections=""),
        network,
        seed=seed,
        run_dir=folder / "new",
        init_from=old.path,
    )
    for name, run in {"old": old, "updated": new, "fresh": fresh}.items():
        yield {
            "row": name,
            "accuracy": 100 * (run.test_accuracy or 0),
            "rounds": run.figure("rounds"),
        }


def simulated(given: argparse.Namespace, seed: int, folder: Path) -> Rows:
    """200 rows are drawn, and get the labels that they had before the simulated noise."""
    method, data, network = Experiment(given.flags).parts
    first = TRAINER.fit(method, data, network, seed=seed, run_dir=folder / "first")
    fb.audit(first).write(review := folder / "review.csv", budget=200)
    lines = pd.read_csv(review, dtype=str, keep_default_na=False)
    source = load(data, seed).source
    lines["corrected"] = np.array(source.classes)[source.y[lines.row.astype(int)]]
    lines.to_csv(review, index=False)
    data = replace(data, corrections=review)
    second = TRAINER.fit(
        method, data, network, seed=seed, run_dir=folder / "second", init_from=first.path
    )
    for name, run in {"unchecked": first, "checked": second}.items():
        yield {"row": name, "accuracy": 100 * (run.test_accuracy or 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    jobs = parser.add_subparsers(required=True, dest="job")
    for name in ("adapt", "checks", "simulated", "update"):
        job = jobs.add_parser(name, allow_abbrev=False)
        job.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    jobs.choices["adapt"].add_argument("folder", type=Path)
    jobs.choices["adapt"].add_argument("--encoder")
    jobs.choices["adapt"].add_argument("--image_size", type=int)
    checks.add_arguments(jobs.choices["checks"])
    given, flags = parser.parse_known_args()
    given.flags = flags
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if given.job == "checks":
        checks.print_tables(checks.measure(given))
        return
    rows: list[dict[str, Any]] = []
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            measure = {"adapt": adapt, "simulated": simulated, "update": update}[given.job]
            rows += measure(given, seed, Path(folder))
    print(pd.DataFrame(rows).groupby("row", sort=False).agg(["mean", "std"]).round(3).to_string())


if __name__ == "__main__":
    main()
