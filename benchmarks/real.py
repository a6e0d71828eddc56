"""A method on real tables, beside scikit-learn on the pooled rows. See docs/results.md.

    python -m benchmarks.real FOLDER_OR_FILE... [--flip even] [--method Auto]

A file is split 70 to 30, and shared among five clients. A folder has `train` and `test` files.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fedbeat as fb

FLIPPED, GROUP = 0.2, "patient_id"
SHOWN = ("auroc", "log_loss", "accuracy")


def parts(path: Path, seed: int, flip: str | None) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """The training rows, the test rows, and which training labels were flipped."""
    if path.is_dir():
        train, test = (pd.read_csv(next(path.glob(f"{part}.csv*"))) for part in ("train", "test"))
    else:
        whole = pd.read_csv(path, na_values="?")
        train, test = train_test_split(
            whole, test_size=0.3, random_state=seed, stratify=whole.label
        )
    train, test = (each.reset_index(drop=True).astype({"label": str}) for each in (train, test))
    random, classes = np.random.default_rng(seed), train.label.value_counts().index.to_numpy()
    flipped = (random.random(len(train)) < FLIPPED) & bool(flip)
    codes = pd.Categorical(train.label, classes).codes
    if flip == "one_way":  # The commonest class is mistaken for the next.
        flipped &= codes == 0
    shift = random.integers(1, len(classes), len(train)) if flip == "even" else 1
    train["label"] = classes[(codes + flipped * shift) % len(classes)]
    return train, test, flipped


def scores(probabilities: np.ndarray, classes: Any, labels: pd.Series) -> dict[str, float]:
    probabilities = probabilities.astype(float)
    is_class = labels.to_numpy()[:, None] == np.array(classes, object)
    return {
        "auroc": metrics.roc_auc_score(is_class, probabilities),
        "log_loss": -np.log(probabilities[is_class].clip(1e-7)).mean(),
        "accuracy": (probabilities.argmax(1) == is_class.argmax(1)).mean(),
    }


def pooled(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> dict[str, dict[str, float]]:
    features = train.drop(columns=["label", "client", "id", GROUP], errors="ignore")
    numbers = list(features.select_dtypes("number"))
    categories = (
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        features.columns.drop(numbers),
    )
    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    models = {
        "linear": (scaled, LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)),
        "boosting": (
            "passthrough",
            HistGradientBoostingClassifier(max_iter=500, early_stopping=True, random_state=seed),
        ),
    }
    found = {}
    for name, (step, model) in models.items():
        whole = make_pipeline(make_column_transformer((step, numbers), categories), model)
        whole.fit(features, train.label)
        found[name] = scores(whole.predict_proba(test), whole.classes_, test.label)
    return found


def federated(
    method: str, train: pd.DataFrame, test: pd.DataFrame, flipped: np.ndarray, seed: int
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(source := Path(folder, "train.csv"), index=False)
        data = fb.FederatedData(source, clients=5, group_column=GROUP if GROUP in train else None)
        trainer, began = fb.FederatedTrainer("cpu", 1, progress=False), time.process_time()
        run = trainer.fit(fb.Blueprint(method)(), data, seed=seed, run_dir=Path(folder, "run"))
        found = {"seconds": time.process_time() - began}
        predictor = fb.Predictor(run)
        found |= scores(predictor.probabilities(test), predictor.classes, test.label)
        audit = pd.DataFrame(fb.audit(run).rows)
    if flipped.any():
        found["audit_auroc"] = metrics.roc_auc_score(flipped[audit.row], audit.score)
    return found | {"accused": (audit.score > 0.5).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--method", default="Auto")
    parser.add_argument("--flip", choices=["even", "one_way"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--cache", type=Path, default="runs/real", help="Finished results.")
    given = parser.parse_args()
    given.cache.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(
        "| Set | AUROC | Rival | Log loss | Rival | Accuracy | Rival | Accused | Audit | CPU, s |"
    )
    print("|---" + "|--:" * 9 + "|")
    for path in given.sets:
        name, found = path.name.partition(".")[0], []
        for seed in given.seeds:
            train, test, flipped = parts(path, seed, given.flip)
            files = [
                given.cache / f"{name}-{given.flip}-{seed}-{n}.json"
                for n in ("pooled", given.method)
            ]
            if not files[0].exists():
                files[0].write_text(json.dumps(pooled(train, test, seed)))
            if not files[1].exists():
                files[1].write_text(json.dumps(federated(given.method, train, test, flipped, seed)))
            found.append([json.loads(each.read_text()) for each in files])
        print(_row(name, found), flush=True)


def _row(name: str, found: list[Any]) -> str:
    """For each figure, the rival is the pooled model whose mean on the test rows is better."""
    ours = pd.DataFrame([each[1] for each in found])
    rivals = pd.DataFrame([pd.DataFrame([e[0][m] for e in found]).mean() for m in found[0][0]])
    cells = [name]
    for figure in SHOWN:
        rival = rivals[figure].min() if figure == "log_loss" else rivals[figure].max()
        cells += [f"{ours[figure].mean():.3f} ± {ours[figure].std():.3f}", f"{rival:.3f}"]
    audit = f"{ours.audit_auroc.mean():.3f}" if "audit_auroc" in ours else ""
    return (
        f"| {' | '.join(cells)} | {ours.accused.mean():.1%} | {audit} | {ours.seconds.mean():.0f} |"
    )


if __name__ == "__main__":
    main()
