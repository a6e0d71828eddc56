"""Auto on numbers, times to an event and tags, beside pooled rivals. See docs/results.md.

    python -m benchmarks.real.outcomes FOLDER

Each set in the folder has a `train.csv` and a `test.csv`. Numbers are also run with 5% of the
training labels ten times too large.
"""

import argparse
import logging
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from catboost import CatBoost, Pool
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from sklearn import metrics
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.multiclass import OneVsRestClassifier

import fedbeat as fb
from benchmarks.real.contestants import (
    NON_FEATURES,
    Scores,
    cached,
    catboost_inputs,
    measured_fit,
    pooled_inputs,
)
from benchmarks.real.sets import Parts

SLIPPED_SHARE = 0.05
COX_PENALTY = 0.01
CATBOOST_LOSSES = {"number": "RMSE", "survival": "Cox", "labels": "MultiLogloss"}


@dataclass(frozen=True)
class Outcomes:
    """A data set, and which of its training labels were made wrong."""

    train: pd.DataFrame
    test: pd.DataFrame
    is_wrong: np.ndarray | None = None

    @property
    def kind(self) -> Any:
        if "event" in self.train:
            return "survival"
        return "number" if self.train.label.dtype.kind in "if" else "labels"

    @property
    def features(self) -> list[str]:
        return list(self.train.columns.drop([*NON_FEATURES, "time", "event"], errors="ignore"))

    def tags(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return a 0 or 1 for each of these rows and each tag of the training rows."""
        names = self.train.label.str.get_dummies("|").columns
        return rows.label.str.get_dummies("|").reindex(columns=names, fill_value=0)

    def with_slips(self, seed: int) -> "Outcomes":
        is_wrong = np.random.default_rng(seed).random(len(self.train)) < SLIPPED_SHARE
        train = self.train.assign(label=self.train.label * np.where(is_wrong, 10, 1))
        return replace(self, train=train, is_wrong=is_wrong)

    def score(self, predicted: Any) -> float:
        """Return the RMSE, the concordance or the mean average precision on the test rows."""
        if self.kind == "number":
            return metrics.root_mean_squared_error(self.test.label, predicted)
        if self.kind == "survival":
            return concordance_index(self.test.time, -np.asarray(predicted), self.test.event)
        return metrics.average_precision_score(self.tags(self.test), predicted)


def federated(outcomes: Outcomes, seed: int) -> Scores:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "train.csv")
        outcomes.train.to_csv(source, index=False)
        data = fb.FederatedData(source, target=outcomes.kind)
        run, scores = measured_fit(fb.Auto(), data, seed, Path(folder, "run"))
        predictor = fb.Predictor(run)
        if outcomes.kind == "labels":
            return scores | {"Auto": outcomes.score(predictor.probabilities(outcomes.test))}
        predicted = pd.DataFrame(predictor(outcomes.test))
        if outcomes.kind == "survival":
            return scores | {"Auto": outcomes.score(predicted.risk)}
        if outcomes.is_wrong is not None:
            audit = pd.DataFrame(fb.audit(run).rows)
            scores["audit"] = metrics.roc_auc_score(outcomes.is_wrong[audit.row], audit.score)
    coverage = outcomes.test.label.between(predicted.low, predicted.high).mean()
    return scores | {"Auto": outcomes.score(predicted.value), "coverage": coverage}


def catboost(outcomes: Outcomes, seed: int) -> Scores:
    """CatBoost with its defaults, but for one thread, since idle ones would add to its time."""
    train, test = outcomes.train, outcomes.test
    if outcomes.kind == "survival":
        labels = np.where(train.event, train.time, -train.time)
    else:
        labels = train.label if outcomes.kind == "number" else outcomes.tags(train)
    x, test_x, categories = catboost_inputs(train[outcomes.features], test)
    options = {"loss_function": CATBOOST_LOSSES[outcomes.kind], "random_seed": seed}
    model = CatBoost(options | {"thread_count": 1, "verbose": False, "allow_writing_files": False})
    began = time.process_time()
    model.fit(Pool(x, labels, categories))
    seconds = time.process_time() - began
    return {"CatBoost": outcomes.score(model.predict(test_x)), "catboost_seconds": seconds}


def classical(outcomes: Outcomes, seed: int) -> Scores:
    """Ridge, Cox, or logistic regression and extra trees, on scaled and one-hot inputs."""
    train = outcomes.train
    features = Parts(train[outcomes.features], outcomes.test, np.empty(0), is_arrays=False)
    x, test_x = pooled_inputs(features, None)["linear"]
    if outcomes.kind == "number":
        ridge = RidgeCV(np.logspace(-3, 4, 15)).fit(x, train.label)
        return {"linear": outcomes.score(ridge.predict(test_x))}
    if outcomes.kind == "survival":
        rows = pd.DataFrame(x).add_prefix("x").assign(time=train.time, event=train.event)
        cox = CoxPHFitter(penalizer=COX_PENALTY).fit(rows, "time", "event")
        return {"linear": outcomes.score(test_x @ cox.params_.to_numpy())}
    tags = outcomes.tags(train)
    linear = OneVsRestClassifier(LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000))
    trees = ExtraTreesRegressor(500, max_features="sqrt", random_state=seed)
    return {
        "linear": outcomes.score(linear.fit(x, tags).predict_proba(test_x)),
        "extra trees": outcomes.score(trees.fit(x, tags).predict(test_x)),
    }


def main() -> None:
    contestants = {run.__name__: run for run in (federated, catboost, classical)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=contestants, default=list(contestants))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--cache", type=Path, default="runs/outcomes", help="Finished results.")
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    results = []
    for path in sorted(given.folder.iterdir()):
        clean = Outcomes(pd.read_csv(path / "train.csv"), pd.read_csv(path / "test.csv"))
        for seed in given.seeds:
            versions = {path.name: clean}
            if clean.kind == "number":
                versions[f"{path.name}, slipped"] = clean.with_slips(seed)
            for name, outcomes in versions.items():
                result: dict[str, Any] = {"set": name}
                for contestant in given.only:
                    file = given.cache / f"{name}-{seed}-{contestant}.json"
                    result |= cached(file, partial(contestants[contestant], outcomes, seed))
                results.append(result)
    summary = pd.DataFrame(results).groupby("set").agg(["mean", "std"])
    print(summary.T.to_string(float_format="{:.5g}".format, na_rep=""))


if __name__ == "__main__":
    main()
