"""Adapting, reviewing and updating, on real data. See docs/results.md.

python -m benchmarks.routine adapt FOLDER [--encoder NAME]     # train and test, both with `client`
python -m benchmarks.routine review FOLDER [--checked 50 100]  # train, test and truth.csv
python -m benchmarks.routine update FLAGS_OF_FIT...
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

import fedbeat as fb
from fedbeat.cli.experiment import Experiment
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


def review(given: argparse.Namespace, seed: int, folder: Path) -> Rows:
    """Test accuracy once the true labels have stood in for a reviewer."""
    train, test = (next(given.folder.glob(f"{part}.*")) for part in ("train", "test"))
    truth, data = pd.read_csv(given.folder / "truth.csv"), fb.FederatedData(train, test, clients=5)
    first = TRAINER.fit(fb.Auto(), data, seed=seed, run_dir=folder / "first")
    yield {"row": 0, "audit": 100 * (first.test_accuracy or 0)}
    ranked = np.array([line["row"] for line in fb.audit(first).rows])
    orders = {"audit": ranked, "random": np.random.default_rng(seed).permutation(ranked)}
    for count in given.checked:
        found: dict[str, Any] = {"row": count}
        for name, rows in orders.items():
            verdicts = {"row": rows[:count], "corrected": truth.true_label[rows[:count]]}
            pd.DataFrame(verdicts).to_csv(file := folder / f"{name}{count}.csv", index=False)
            corrected = replace(data, corrections=file)
            run = TRAINER.fit(fb.Auto(), corrected, seed=seed, run_dir=file.with_suffix(""))
            found[name] = 100 * (run.test_accuracy or 0)
        yield found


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    jobs = parser.add_subparsers(required=True)
    for job in (adapt, review, update):
        own = jobs.add_parser(job.__name__, allow_abbrev=False)
        own.set_defaults(job=job)
        own.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
        if job is not update:
            own.add_argument("folder", type=Path)
    jobs.choices["adapt"].add_argument("--encoder")
    jobs.choices["adapt"].add_argument("--image_size", type=int)
    jobs.choices["review"].add_argument("--checked", type=int, nargs="+", default=[70, 210])
    given, flags = parser.parse_known_args()
    given.flags = flags
    logging.disable(logging.WARNING)
    rows: list[dict[str, Any]] = []
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            rows += given.job(given, seed, Path(folder))
    print(pd.DataFrame(rows).groupby("row", sort=False).agg(["mean", "std"]).round(3).to_string())


if __name__ == "__main__":
    main()
