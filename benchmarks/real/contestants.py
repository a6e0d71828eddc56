"""One run of a federated method, or of the pooled models, and its scores."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

import fedbeat as fb
from benchmarks.real.sets import Parts
from fedbeat.data.inputs.feature_cache import Encoder, compute_features
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.federation.server import Server

GROUP = "patient_id"
NON_FEATURES = ["label", "client", "id", GROUP]
CLIENTS, CALIBRATION_BINS = 5, 15
# Clients with fewer labels do not count towards the rank correlation of their noise rates.
LEAST_LABELS = 30

Scores = dict[str, float]


def measured_fit(method: Any, data: Any, seed: int, run_dir: Path) -> tuple[Any, Scores]:
    """Return a run in one process, with its processor time, its stages' round trips and bytes."""
    trainer, aggregate, trips = fb.FederatedTrainer("cpu", 1, progress=False), Server.aggregate, 0

    def count_and_aggregate(*args: Any, **options: Any) -> Any:
        nonlocal trips
        trips += 1
        return aggregate(*args, **options)

    with mock.patch.object(Server, "aggregate", count_and_aggregate), threadpool_limits(1):
        began = time.process_time()
        run = trainer.fit(method, data, seed=seed, run_dir=run_dir)
        seconds = time.process_time() - began
    bytes_up = sum(stage["bytes_up"] for stage in run.summary["stages"].values())
    return run, {"seconds": seconds, "round_trips": trips, "megabytes_up": bytes_up / 1e6}


def cached(file: Path, measure: Callable[[], Any]) -> Any:
    """Return what `measure` gives, which is kept in this file so that a benchmark can resume."""
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def federated(method: str, parts: Parts, seed: int, encoder: str | None) -> Scores:
    with tempfile.TemporaryDirectory() as folder:
        source, inputs = parts.written(Path(folder))
        group = GROUP if GROUP in parts.train else None
        data = fb.FederatedData(source, clients=CLIENTS, group_column=group, encoder=encoder)
        run, found = measured_fit(fb.Blueprint(method)(), data, seed, Path(folder, "run"))
        predictor = fb.Predictor(run)
        found |= scores(predictor.probabilities(inputs), predictor.classes, parts.test.label)
        audit = pd.DataFrame(fb.audit(run).rows)
    if parts.wrong.any():
        audit["wrong"] = parts.wrong[audit.row]
        found["audit_auroc"] = metrics.roc_auc_score(audit.wrong, audit.score)
        large = audit[audit.groupby("client").row.transform("size") >= LEAST_LABELS]
        rates = large.groupby("client")[["score", "wrong"]].mean()
        if "client" in parts.train:
            found["client_ranks"] = rates.score.corr(rates.wrong, method="spearman")
    return found | {"accused": (audit.score > 0.5).mean()}


def pooled(parts: Parts, seed: int, encoder: str | None) -> dict[str, Scores]:
    found, labels = {}, parts.train.label
    for name, (model, train, test) in _pooled_models(parts, seed, encoder).items():
        model.fit(train, labels)
        found[name] = scores(model.predict_proba(test), model.classes_, parts.test.label)
    return found


def catboost(parts: Parts, seed: int, encoder: str | None) -> Scores:
    """CatBoost with its defaults, but for one thread, since idle ones would add to its time."""
    from catboost import CatBoostClassifier

    features = parts.train.drop(columns=NON_FEATURES, errors="ignore")
    train, test, categories = catboost_inputs(features, parts.test)
    quiet = {"verbose": False, "allow_writing_files": False}
    model = CatBoostClassifier(cat_features=categories, random_seed=seed, thread_count=1, **quiet)
    began = time.process_time()
    model.fit(train, parts.train.label)
    found = {"seconds": time.process_time() - began}
    return found | scores(model.predict_proba(test), model.classes_, parts.test.label)


def catboost_inputs(
    train: pd.DataFrame, test: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Return both tables with the columns of `train`, categories as text, and those categories."""
    categories = list(train.select_dtypes(exclude="number"))
    as_text, gaps = dict.fromkeys(categories, str), dict.fromkeys(categories, "")
    train, test = (rows[train.columns].fillna(gaps).astype(as_text) for rows in (train, test))
    return train, test, categories


def cleanlab(parts: Parts, seed: int, encoder: str | None) -> Scores:
    quality = cleanlab_quality(parts, seed, encoder)
    return {"audit_auroc": metrics.roc_auc_score(parts.wrong, -quality)}


def cleanlab_quality(parts: Parts, seed: int, encoder: str | None) -> np.ndarray:
    """Its default score, on five-fold predictions of the pooled model that fits the labels best."""
    from cleanlab.rank import get_label_quality_scores

    labels, predictions = parts.train.label.astype("category").cat.codes.to_numpy(int), []
    for model, train, _ in _pooled_models(parts, seed, encoder).values():
        if isinstance(model, LogisticRegressionCV):
            model = LogisticRegression(C=np.ravel(model.fit(train, labels).C_)[0], max_iter=1000)
        folds = StratifiedKFold(shuffle=True, random_state=seed)
        predictions.append(
            cross_val_predict(model, train, labels, cv=folds, method="predict_proba")
        )
    best = min(predictions, key=lambda each: metrics.log_loss(labels, each))
    return get_label_quality_scores(labels, best)


def scores(probabilities: np.ndarray, classes: Any, labels: pd.Series) -> Scores:
    probabilities = probabilities.astype(float)
    is_class = labels.to_numpy()[:, None] == np.array(classes, object)
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == is_class.argmax(1)
    gaps = np.bincount((confidence * (CALIBRATION_BINS - 1e-6)).astype(int), confidence - is_right)
    return {
        "auroc": metrics.roc_auc_score(is_class, probabilities),
        "log_loss": -np.log(probabilities[is_class].clip(1e-7)).mean(),
        "accuracy": is_right.mean(),
        "calibration_error": np.abs(gaps).sum() / len(labels),
    }


def pooled_inputs(parts: Parts, encoder: str | None) -> dict[str, tuple[Any, Any]]:
    """By pooled model, its training and test inputs. Texts have the same terms as ours."""
    train, test = parts.train, parts.test
    if "text" in train and not encoder:
        bags = TfidfVectorizer(analyzer=Tokenizer(fb.Text(), ngrams=True).ids, min_df=2)
        return {"linear": (bags.fit_transform(train.text), bags.transform(test.text))}
    if encoder:
        train, test = (_encoded(each.text, encoder) for each in (train, test))
    train = train.drop(columns=NON_FEATURES, errors="ignore")
    numbers = list(train.select_dtypes("number"))
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    inputs = {}
    for name, step in (("linear", scaled), ("boosting", "passthrough")):
        columns = make_column_transformer((step, numbers), (one_hot, train.columns.drop(numbers)))
        inputs[name] = columns.fit_transform(train), columns.transform(test)
    return inputs


def _pooled_models(parts: Parts, seed: int, encoder: str | None) -> dict[str, tuple[Any, Any, Any]]:
    """Each model, with enough iterations to converge, and its inputs."""
    trees = HistGradientBoostingClassifier(max_iter=500, early_stopping=True, random_state=seed)
    linear = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)
    models = {"linear": linear, "boosting": trees}
    return {name: (models[name], *own) for name, own in pooled_inputs(parts, encoder).items()}


def _encoded(texts: pd.Series, name: str) -> pd.DataFrame:
    encoder = Encoder.find(name, is_text=True).for_inputs((), None, frozen=True)
    tokens = encoder.tokenizer(fb.Text())(texts)
    vectors = compute_features(tokens, torch.arange(len(texts)), encoder, None).values
    return pd.DataFrame(vectors.numpy()).add_prefix("x")
