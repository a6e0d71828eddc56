"""Joining several votes on one item, beside a majority, Dawid-Skene and CROWDLAB.

    python -m benchmarks.votes FOLDER [FOLDER ...]

A folder has `train.csv` or `train.npz`, with a row for each vote and its worker as the client, and
`truth.csv`, with each row's `true_label` and `item`. The rivals are told the items, and CROWDLAB
gets the out-of-fold predictions that fedbeat uses.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import torch
from cleanlab.multiannotator import get_label_quality_multiannotator
from scipy.special import softmax

import fedbeat as fb
from fedbeat.inference.label_scores import ScoredLabels, score_labels
from fedbeat.inference.run_data import load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.review.votes import join_votes


def majority(table: pd.DataFrame) -> np.ndarray:
    """Return each class's share of the votes on each item, [items, classes]."""
    return pd.crosstab(table["item"], table["vote"], normalize="index").to_numpy()


def dawid_skene(table: pd.DataFrame, iterations: int = 100, smoothing: float = 0.01) -> np.ndarray:
    """Return the posterior, [items, classes], with a full confusion matrix for each worker."""
    items, workers, votes = table[["item", "worker", "vote"]].to_numpy().T
    posterior = majority(table)
    classes = posterior.shape[1]
    for _ in range(iterations):
        counts = np.full((workers.max() + 1, classes, classes), smoothing)  # [worker, vote, true]
        np.add.at(counts, (workers, votes), posterior[items])
        log_joint = np.tile(np.log(posterior.mean(0)), (len(posterior), 1))
        np.add.at(log_joint, items, np.log(counts / counts.sum(1, keepdims=True))[workers, votes])
        posterior = softmax(log_joint, axis=1)
    return posterior


def crowdlab(table: pd.DataFrame, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each vote's suggestion, and the probability that the vote is right."""
    result = get_label_quality_multiannotator(
        table.pivot_table("vote", "item", "worker", aggfunc="first"),
        pd.DataFrame(predictions).groupby(table["item"]).mean().to_numpy(),
        verbose=False,
    )
    consensus = result["label_quality"]["consensus_label"].to_numpy()
    quality = result["detailed_label_quality"].to_numpy()
    return consensus[table["item"]], quality[table["item"], table["worker"]]


def judge(table: pd.DataFrame, suggested: np.ndarray, trust: np.ndarray) -> dict[str, float]:
    """Score each vote's suggestion, and the probability that the vote is right."""
    is_wrong = table["vote"] != table["truth"]
    table = table.assign(
        suggested=suggested, right=suggested == table["truth"], score=1 - trust, wrong=is_wrong
    )
    gaps = (table["score"] - is_wrong).groupby((10 * table["score"]).astype(int).clip(0, 9)).sum()
    workers = table.groupby("worker")[["score", "wrong"]].mean()
    return {
        "conflicts": (table.groupby("item")["suggested"].nunique() > 1).sum(),
        "right, % of rows": 100 * table["right"].mean(),
        "right, % of items": 100 * table.groupby("item")["right"].mean().mean(),
        "workers' ranks": workers.corr("spearman").iloc[0, 1],
        "calibration error": gaps.abs().sum() / len(table),
        "estimated % wrong": 100 * table["score"].mean(),
        "% wrong": 100 * is_wrong.mean(),
    }


def measure(folder: Path, seed: int) -> pd.DataFrame:
    """Fit Auto, and return a row of figures for each way of joining the votes."""
    with tempfile.TemporaryDirectory() as run_dir:
        data = fb.FederatedData(next(folder.glob("train.*")))
        trainer = fb.FederatedTrainer(progress=False, devices=1)
        model = TrainedModel.of(trainer.fit(fb.Auto(), data, seed=seed, run_dir=run_dir))
        population = load_run_data(model)
        scored = cast(dict[str, ScoredLabels], dict(score_labels(model, population, True)))
    joined = join_votes(population, scored)
    rows, votes, logits = (
        torch.cat([getattr(client, name) for client in scored.values()])
        for name in ("rows", "labels", "logits")
    )
    assert joined is not None and torch.equal(joined.rows, rows)
    truth = pd.read_csv(folder / "truth.csv", dtype=str).iloc[rows.numpy()]
    sizes = [len(client.rows) for client in scored.values()]
    table = pd.DataFrame(
        {
            "item": pd.factorize(truth["item"])[0],
            "worker": np.repeat(np.arange(len(sizes)), sizes),
            "vote": votes.numpy(),
            "truth": [population.classes.index(name) for name in truth["true_label"]],
        }
    )
    posteriors = {
        "fedbeat": joined.posterior.numpy(),
        "Majority": majority(table)[table["item"]],
        "Dawid-Skene": dawid_skene(table)[table["item"]],
    }
    figures = {
        name: judge(table, posterior.argmax(1), posterior[table.index, table["vote"]])
        for name, posterior in posteriors.items()
    }
    figures["CROWDLAB"] = judge(table, *crowdlab(table, logits.double().softmax(1).numpy()))
    return pd.DataFrame(figures).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for folder in given.folders:
        results = pd.concat([measure(folder, seed) for seed in given.seeds])
        summary = results.groupby(level=0, sort=False).agg(["mean", "std"])
        print(folder.name, summary.T.round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
