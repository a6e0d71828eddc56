import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.methods.stages.blend.growing import L2, best_splits, leaves_of
from fedbeat.results.uncertainty import ranking_metrics, wilson_interval
from tests.own import read_rows
from tests.runs import assert_same_weights, fit, killed


def table(name, count, rule, flipped=0.0, seed=0):
    """Clients are skewed by `a`. Returns the rows, and which labels are flipped."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(random.normal(size=(count, 2)), columns=["a", "b"])
    rows["town"] = random.choice(list("pqrs"), count)
    wrong = random.random(count) < flipped
    rows["label"] = np.where(rule(rows, random) ^ wrong, "yes", "no")
    rows["client"] = pd.qcut(rows.a, 3, labels=list("xyz"))
    rows.to_csv(name, index=False)
    return rows, wrong


def overlapping(rows, random):
    return rows.a - rows.b + random.logistic(size=len(rows)) > 0


def crossed(rows, random):
    return (rows.a > 0) ^ rows.town.isin(["p", "r"])


def test_the_linear_model_is_the_pooled_optimum_on_skewed_clients():
    table("d.csv", 600, overlapping)
    data = fb.FederatedData("d.csv", holdout=0)
    run = fit(fb.Auto(trees=False), data)
    described = fb.Description.from_plain(run.data["description"])
    ((x, y),) = load(data, 0).as_described(described).pooled.batches(999)
    x = described.prepare(x)
    # Two softmax outputs share the penalty that one logit bears.
    pooled = LogisticRegression(C=2 / run.figure("linear/penalty"), tol=1e-8).fit(x, y)
    weights = torch.load(run.checkpoint("linear"))["state"]["best"]["weights"][:, -1].diff()[:, 0]
    np.testing.assert_allclose(weights, [*pooled.intercept_, *pooled.coef_[0]], atol=0.02)


def test_a_split_is_the_one_worked_out_by_hand():
    gradients = torch.tensor([[-4.0, 4, -2, 2], [-1, -1, 1, 1]])
    histograms = torch.stack([gradients, torch.ones(2, 4)])[:, None, None]
    for is_category, right, gradient in ((True, [0, 1, 0, 1], 6), (False, [0, 1, 1, 1], 4)):
        feature, goes_right, sums = best_splits(histograms, torch.tensor([is_category, False]), 0)
        assert (feature.item(), goes_right[0].tolist()) == (0, list(map(bool, right)))
        assert leaves_of(sums)[0, 0, 1].item() == pytest.approx(-gradient / (sum(right) + L2))


def test_overlapping_classes_are_no_wrong_labels_and_the_metrics_are_sklearns(cli):
    table("d.csv", 900, overlapping)
    test, _ = table("t.csv", 2000, overlapping, seed=1)
    status, output, error = cli(
        "fit --method Auto --data.source d.csv --data.test t.csv --run_dir r"
    )
    assert status == 0 and "no evidence of wrong labels" in error and "always guessing" in output
    run = fb.Run("r")
    assert np.mean([row["score"] > 0.5 for row in fb.audit(run).rows]) < 0.005
    assert run.figure("calibration_error") < 0.04
    assert cli("predict r --input t.csv --probabilities true --threshold 0.2")[0] == 0
    rows = pd.DataFrame(read_rows("predictions.csv"))
    p, is_yes = rows.p_yes.astype(float), test.label == "yes"
    assert (rows.label == "yes").equals(p >= 0.2)
    assert run.figure("auroc") == pytest.approx(metrics.roc_auc_score(is_yes, p), abs=1e-3)
    assert run.figure("brier") == pytest.approx(2 * metrics.brier_score_loss(is_yes, p), abs=1e-4)
    assert run.figure("guess_accuracy") == pytest.approx(max(is_yes.mean(), 1 - is_yes.mean()))
    assert run.arrays["confusion"] == metrics.confusion_matrix(is_yes, p > 0.5).tolist()


def test_flipped_labels_are_found_and_corrected_and_the_trees_export():
    _, wrong = table("d.csv", 990, crossed, flipped=0.15)
    table("t.csv", 300, crossed, seed=1)
    run = fit(fb.Auto(), fb.FederatedData("d.csv", "t.csv"))
    assert run.figure("estimated_noise") == pytest.approx(0.15, abs=0.04)
    assert run.test_accuracy > 0.95 and run.figure("test_loss") < 0.15
    audit = pd.DataFrame(fb.audit(run).rows)
    assert metrics.roc_auc_score(wrong[audit.row], audit.score) > 0.97
    fb.export(run, "m.onnx")
    assert json.loads(Path("m.json").read_text())["classes"] == ["no", "yes"]


def test_it_is_the_same_after_a_kill_and_on_two_workers():
    table("d.csv", 150, crossed)
    run = partial(fit, fb.Auto(), fb.FederatedData("d.csv"), None)
    whole = run(trainer={"devices": 2, "threads": 1}, run_dir="whole")
    for stage, task in (("linear", "slope"), ("trees", "sum_up")):
        killed(lambda callbacks: run(callbacks, run_dir="cut"), stage, 2, task)
    assert_same_weights(whole, run(run_dir="cut"))
    assert whole.figure("linear/rounds") < 13


def test_a_model_that_does_not_beat_guessing_is_warned_of(cli):
    table("d.csv", 400, lambda rows, random: random.random(len(rows)) < 0.1)
    assert "does not beat" in cli("fit --method Auto --method.trees false --data.source d.csv")[2]


def test_ranking_metrics_and_intervals_match_their_definitions():
    random = np.random.default_rng(0)
    labels = random.random(400) < 0.3
    bins = (random.normal(size=400) * 3 + 4 * labels + 15).astype(int).clip(0, 39)
    rare = [np.bincount(bins[labels == side], minlength=40) for side in (False, True)]
    found = ranking_metrics(np.array([[rare[1][::-1], rare[0]], [rare[0][::-1], rare[1]]]))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(labels, bins))
    assert found["average_precision"] == pytest.approx(
        metrics.average_precision_score(labels, bins)
    )
    draws = [random.integers(400, size=400) for _ in range(200)]
    spread = np.std([metrics.roc_auc_score(labels[each], bins[each]) for each in draws])
    assert found["auroc_error"] == pytest.approx(spread, rel=0.2)
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
