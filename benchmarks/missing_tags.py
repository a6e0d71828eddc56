"""Missing tags: fit, check some rows, and fit again, beside pooled models on the same labels.

python -m benchmarks.missing_tags FOLDER     # train.csv and test.csv: numbers, and `label` as a|b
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
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import KFold, cross_val_predict

import fedbeat as fb

TRAINER = fb.FederatedTrainer("cpu", 1, progress=False)
NON_FEATURES = ["label", "client"]
THRESHOLDS = np.arange(0.05, 0.8, 0.025)

Rows = Iterator[dict[str, Any]]


def split_tags(cells: pd.Series, names: pd.Index) -> np.ndarray:
    """Return which tags each cell names, [N, L]."""
    return cells.str.get_dummies("|").reindex(columns=names, fill_value=0).to_numpy(bool)


def join_tags(has_tag: np.ndarray, names: pd.Index) -> list[str]:
    return ["|".join(names[row]) or "|" for row in has_tag]


def score(truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    return {
        "macro F1": metrics.f1_score(truth, predicted, average="macro"),
        "micro F1": metrics.f1_score(truth, predicted, average="micro"),
        "mean AP": metrics.average_precision_score(truth, probabilities),
        "Brier": np.square(probabilities - truth).mean(),
    }


def measure(options: argparse.Namespace, seed: int, folder: Path) -> Rows:
    """Yield each model's scores on the test rows, whose tags are complete."""
    train, test = (pd.read_csv(options.folder / f"{part}.csv") for part in ("train", "test"))
    names = train.label.str.get_dummies("|").columns
    truth, test_truth = split_tags(train.label, names), split_tags(test.label, names)
    given = truth & (np.random.default_rng(seed).random(truth.shape) >= options.missing)
    train.assign(label=join_tags(given, names)).to_csv(folder / "train.csv", index=False)
    inputs, test_inputs = (
        rows.drop(columns=NON_FEATURES, errors="ignore") for rows in (train, test)
    )

    data = fb.FederatedData(folder / "train.csv", target="labels")
    first = TRAINER.fit(fb.Auto(), data, seed=seed, run_dir=folder / "first")
    audit = fb.audit(first)
    audit.write(review := folder / "review.csv", budget=options.budget)
    lines = pd.read_csv(review, dtype=str, keep_default_na=False)
    checked = lines.row.astype(int).to_numpy()
    lines.assign(corrected=join_tags(truth[checked], names)).to_csv(review, index=False)
    data = replace(data, corrections=review)
    second = TRAINER.fit(
        fb.Auto(), data, seed=seed, run_dir=folder / "second", init_from=first.path
    )

    ranked = pd.DataFrame(audit.rows)
    lacks_tag = (given != truth).any(1)[ranked.row]
    if lacks_tag.any():
        yield {"model": "audit", "AUROC": metrics.roc_auc_score(lacks_tag, ranked.score)}
    for name, run in {"Auto, unchecked": first, "Auto": second}.items():
        predictor = fb.Predictor(run)
        predicted = split_tags(pd.DataFrame(predictor(test_inputs)).label, names)
        yield {"model": name, **score(test_truth, predicted, predictor.probabilities(test_inputs))}

    given[checked] = truth[checked]
    forest = ExtraTreesClassifier(300, random_state=seed)
    by_tag = forest.fit(inputs, given).predict_proba(test_inputs)
    probabilities = np.stack(by_tag, 1)[..., 1]
    folds = KFold(shuffle=True, random_state=seed)
    by_tag = cross_val_predict(forest, inputs, given, cv=folds, method="predict_proba")
    out_of_fold = np.stack(by_tag, 1)[..., 1]
    tuned = max(
        THRESHOLDS, key=lambda cut: metrics.f1_score(given, out_of_fold > cut, average="macro")
    )
    for name, threshold in {"extra trees": 0.5, "extra trees, tuned threshold": tuned}.items():
        yield {"model": name, **score(test_truth, probabilities > threshold, probabilities)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--missing", type=float, default=0.3, help="The share of tags to remove.")
    parser.add_argument("--budget", type=int, default=200, help="The rows to check.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    rows: list[dict[str, Any]] = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(options, seed, Path(folder))
    table = pd.DataFrame(rows).groupby("model", sort=False).agg(["mean", "std"])
    print(table.round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
