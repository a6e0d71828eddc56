"""The audit beside cleanlab, on the same frozen features of CIFAR-10.

    python -m benchmarks.audit CIFAR10 CIFAR-10_human.pt

fedbeat works on ten clients. cleanlab gets all data pooled, and the five-fold predictions of a
logistic regression, with the penalty that best predicts the noisy labels.
"""

import argparse
import tempfile
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import fedbeat as fb
from fedbeat.data.pipeline import load

TOP = 1000
PENALTIES = (0.001, 0.01)


def cleanlab_scores(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    models = (LogisticRegression(C=each, tol=1e-3) for each in PENALTIES)
    folds = [cross_val_predict(each, scale(x), labels, method="predict_proba") for each in models]
    return 1 - get_label_quality_scores(labels, min(folds, key=lambda p: log_loss(labels, p)))


def measure(data: fb.FederatedData, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = fb.FederatedTrainer(progress=False, evaluate_every=100)
        run = trainer.fit(fb.JointTransition(), data, seed=seed, run_dir=folder)
        rows = sorted(fb.audit(run).rows, key=lambda row: row["row"])
    population = load(replace(data, noise=None), seed)
    labels = np.array([population.classes.index(row["label"]) for row in rows])
    wrong, ours = labels != population.source.y, np.array([row["score"] for row in rows])
    x = population.pooled.inputs.take(torch.arange(len(rows))).numpy()
    figures = {"wrong": wrong.mean(), "estimated": ours.mean()}
    for name, scores in (("fedbeat", ours), ("cleanlab", cleanlab_scores(x, labels))):
        figures[f"{name} AUROC"] = roc_auc_score(wrong, scores)
        figures[f"{name} top {TOP}"] = wrong[np.argsort(-scores)[:TOP]].mean()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("human")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    noises: dict[str, fb.Noise] = {
        "random_label1": fb.Given("random_label1", given.human),
        "worse_label": fb.Given("worse_label", given.human),
        "instance-dependent 40%": fb.InstanceDependent(0.4),
    }
    encoder = {"encoder": "timm/resnet18.a1_in1k", "image_size": 64, "test_samples": 100}
    for name, noise in noises.items():
        data = fb.FederatedData(given.source, noise=noise, **encoder)
        results = [measure(data, seed) for seed in given.seeds]
        print(name)
        for figure in results[0]:
            values = [float(each[figure]) for each in results]
            spread = f" ± {stdev(values):.3f}" if len(values) > 1 else ""
            print(f"  {figure:<20}{fmean(values):.3f}{spread}", flush=True)


if __name__ == "__main__":
    main()
