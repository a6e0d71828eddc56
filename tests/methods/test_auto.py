import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import fedbeat as fb
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.pipeline import load
from fedbeat.learners.linear.terms import LENGTH
from fedbeat.methods.stages.auto import blending
from fedbeat.noise import by_client
from fedbeat.noise.evidence import rare_mistakes, weigh_evidence
from fedbeat.targets.ranking import ranking_metrics, wilson_interval
from tests.own import read_rows
from tests.runs import assert_same_weights, fit, killed

OTHER = {"yes": "no", "no": "yes"}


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
    pooled = LogisticRegression(C=1 / run.figure("learners/penalty"), tol=1e-8).fit(x, y)
    fits = torch.load(run.checkpoint("learners"))["state"]["fields"]
    weights = fits["linear"]["weights"][:, -1, 0]
    np.testing.assert_allclose(weights, [*pooled.intercept_, *pooled.coef_[0]], atol=0.02)


def test_overlapping_classes_are_no_wrong_labels_and_the_metrics_are_sklearns(cli):
    table("d.csv", 900, overlapping)
    test, _ = table("t.csv", 2000, overlapping, seed=1)
    status, output, error = cli(
        "fit --method Auto --data.source d.csv --data.test t.csv --run_dir r"
    )
    assert status == 0 and "allowing for wrong labels" not in error and "always guessing" in output
    run = fb.Run("r")
    assert np.mean([row["score"] > 0.5 for row in fb.audit(run).rows]) < 0.005
    assert run.figure("calibration_error") < 0.04
    assert cli("predict r --input t.csv --probabilities true --threshold 0.2")[0] == 0
    rows = pd.DataFrame(read_rows("predictions.csv"))
    p, is_yes = rows.p_yes.astype(float), test.label == "yes"
    assert (rows.label == "yes").equals(p >= 0.2)
    assert run.figure("auroc") == pytest.approx(metrics.roc_auc_score(is_yes, p), abs=1e-3)
    assert run.figure("brier") == pytest.approx(metrics.brier_score_loss(is_yes, p), abs=1e-4)
    assert run.figure("guess_accuracy") == pytest.approx(max(is_yes.mean(), 1 - is_yes.mean()))
    assert run.arrays["confusion"] == metrics.confusion_matrix(is_yes, p > 0.5).tolist()


def test_flipped_labels_are_found_and_corrected_and_the_trees_export():
    _, wrong = table("d.csv", 990, crossed, flipped=0.15)
    table("t.csv", 300, crossed, seed=1)
    run = fit(fb.Auto(), fb.FederatedData("d.csv", "t.csv"))
    assert run.figure("assumed_noise") == pytest.approx(0.15, abs=0.04)
    assert run.test_accuracy > 0.95 and run.figure("test_loss") < 0.15
    audit = pd.DataFrame(fb.audit(run).rows)
    assert metrics.roc_auc_score(wrong[audit.row], audit.score) > 0.97
    fb.export(run, "m.onnx")
    assert json.loads(Path("m.json").read_text())["classes"] == ["no", "yes"]


def test_boosted_trees_alone_learn_what_no_linear_model_can():
    table("d.csv", 300, crossed)
    run = fit(fb.BoostedTrees(), fb.FederatedData("d.csv", "d.csv"))
    assert run.finished == ["learners", "blend"] and run.test_accuracy > 0.95
    with pytest.raises(fb.UserError, match="tables and vectors"):
        fit(fb.BoostedTrees(), fb.FederatedData("digits"))


def test_sicker_patients_at_one_client_are_no_wrong_labels():
    def sicker_at_z(rows, random):
        return rows.b + 3 * (rows.a > 0.43) + random.logistic(size=len(rows)) > 1

    table("d.csv", 1500, sicker_at_z)[0].drop(columns="a").to_csv("d.csv", index=False)
    run = fit(fb.Auto(trees=False), fb.FederatedData("d.csv"))
    audit = fb.audit(run)
    assert run.figure("assumed_noise") is None and run.figure("outvoted") is None
    assert not audit.worth_checking and audit.findings.clients["z"].wrong.low == 0


@pytest.mark.parametrize("spoil", [lambda labels: "no", lambda labels: labels.map(OTHER)])
def test_a_client_with_one_label_or_reversed_labels_is_outvoted_and_named(cli, spoil):
    rows, _ = table("d.csv", 450, lambda rows, random: rows.b > -0.3)
    rows.to_csv("t.csv", index=False)
    rows.loc[rows.client == "y", "label"] = spoil(rows.label[rows.client == "y"])
    rows.to_csv("d.csv", index=False)
    _, output, error = cli("fit --data.source d.csv --data.test t.csv --run_dir r")
    assert "Client y" in error and "left out of training and scoring: y." in output
    assert fb.Run("r").test_accuracy > 0.97 and fb.Run("r").figure("holdout_agreement") > 0.93
    assert "y (outvoted)" in cli("audit r")[1]
    rates = fb.audit("r").noise_rates
    assert rates["y"] > 0.5 and max(rates["x"], rates["z"]) < 0.02


def test_each_clients_noise_is_found_with_its_direction():
    random = np.random.default_rng(0)
    true, client = random.integers(3, size=900), np.arange(900) % 3
    wrong = random.random(900) < np.array([0, 0.2, 0.3])[client] * np.array([2, 0.5, 0])[true]
    x = (4 * np.eye(3)[true] + random.normal(size=(900, 3))).astype("f4")
    np.savez("d.npz", x=x, y=np.array(["cat", "dog", "eel"])[true + wrong], client=client)
    audit = fb.audit(fit(fb.Auto(trees=False), fb.FederatedData("d.npz"), run_dir="r"))
    for name, finding in audit.findings.clients.items():
        rate = wrong[client == int(name)].mean()
        assert audit.noise_rates[name] == pytest.approx(rate, abs=0.04)
        assert rate <= finding.disputed < rate + 0.05
    assert audit.commonest_mistake("2") == ("cat", "dog") and audit.commonest_mistake("0") is None
    assert audit.worth_checking["dog"] == pytest.approx(wrong[true == 0].sum(), rel=0.1)
    assert max(row["score"] for row in audit.rows) <= 0.9


@pytest.mark.parametrize("shape", [(3, 3), (1,)])
def test_each_clients_likelihood_and_matrix_match_their_definitions(shape):
    noise, spread = torch.randn(shape).double(), torch.tensor([0.7]).double()
    beliefs, given = torch.randn(13, 3).softmax(1).double(), torch.randint(3, (13,))
    everyone, clients = torch.ones(13, dtype=torch.bool), (torch.arange(13) >= 8).long()
    arguments = (
        beliefs,
        noise,
        spread,
        by_client.ClientLabels(given, clients, 2, everyone, ~everyone),
    )
    losses = -by_client.log_likelihoods(*arguments).logsumexp(1)
    found, grid = (losses, by_client.client_transitions(*arguments)), by_client.GRID
    common = noise * (torch.eye(3) if shape == (1,) else 1)
    each = (common + 0.7 * grid[:, None, None] * torch.eye(3)).softmax(2)
    chances = (beliefs @ each)[:, range(13), given].split(8, 1)
    for loss, transition, part in zip(*found, chances, strict=True):
        joint = part.prod(1) * (-(grid**2) / 2).softmax(0)
        assert loss.item() == pytest.approx(-math.log(joint.sum()), rel=1e-5)
        expected = torch.tensordot(joint / joint.sum(), each, 1)
        torch.testing.assert_close(transition, expected.float())


def test_texts_get_sklearns_tf_idf_regression_and_share_the_pieces_of_words():
    random = np.random.default_rng(0)
    words = [["delightful", "wonderful", "film", "a"], ["dreadful", "horrible", "film", "a"]]
    labels = random.integers(2, size=120)
    texts = [" ".join(random.choice(words[label], 3)) for label in labels]
    pd.DataFrame({"text": texts, "label": labels}).to_csv("d.csv", index=False)
    run = fit(fb.Auto(correct=False), fb.FederatedData("d.csv", clients=3, holdout=0))
    bags = TfidfVectorizer(analyzer=Tokenizer(fb.Text(), ngrams=True).ids, min_df=10)
    pooled = LogisticRegression(C=1 / run.figure("learners/penalty"), tol=1e-8)
    pooled.fit(LENGTH * bags.fit_transform(texts), labels)
    new = ["wonderfully delighted", "horribly", "a film", "film dreadful"]
    ours = np.diff(np.log(fb.Predictor(run).probabilities(new)))[:, 0]
    assert np.corrcoef(ours, pooled.decision_function(LENGTH * bags.transform(new)))[0, 1] > 0.995
    assert ours[0] < 0 < ours[1]
    fb.export(run, "m.onnx")
    assert "two neighbouring words" in Path("m.json").read_text()


def test_the_same_command_resumes_a_run_of_another_method(cli):
    table("d.csv", 60, crossed)
    assert cli("fit --data.source d.csv --run_dir r --method JointTransition")[0] == 0
    assert "JointTransition trained" in cli("fit --data.source d.csv --run_dir r")[1]
    status, _, error = cli("fit --data.source d.csv --trainer.clip 1")
    assert status == 2 and "--trainer.clip cannot apply" in error and "JointTransition" in error


def test_it_is_the_same_after_a_kill_and_on_two_workers(monkeypatch):
    table("d.csv", 150, crossed)
    monkeypatch.setattr(blending, "MIN_EVIDENCE", -math.inf)
    monkeypatch.setattr(blending, "MIN_PROGRESS", -math.inf)
    run = partial(fit, fb.Auto(), fb.FederatedData("d.csv"), None)
    whole = run(trainer={"devices": 2, "threads": 1}, run_dir="whole")
    for stage, task in (("learners", "sum_up"), ("blend", "weigh")):
        killed(lambda callbacks: run(callbacks, run_dir="cut"), stage, 2, task)
    assert_same_weights(whole, run(run_dir="cut"))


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


@pytest.mark.parametrize("rate", [0.0, 0.35])
def test_rounds_on_trial_count_only_if_a_mistake_had_been_learnt(rate, monkeypatch):
    monkeypatch.setattr(blending, "weigh_evidence", lambda fits: (weigh_evidence(fits)[0], 0.0))
    random = np.random.default_rng(0)
    y = random.integers(8, size=2000)
    x = random.normal(size=(8, 40))[y] / 2 + random.normal(size=(2000, 40))
    np.savez("own", x=x.astype(np.float32), y=y)
    data = fb.FederatedData("own.npz", clients=2, noise=fb.PairFlip(rate) if rate else None)
    run = fit(fb.Auto(trees=False), data)
    assert run.figure("blend/rounds") >= 1
    assert (run.figure("assumed_noise") or 0) == pytest.approx(rate, abs=0.05)


def test_a_table_takes_at_most_80_round_trips_although_no_fit_ends_early(monkeypatch):
    monkeypatch.setattr(blending, "MIN_EVIDENCE", -math.inf)
    monkeypatch.setattr(blending, "MIN_PROGRESS", -math.inf)
    monkeypatch.setattr("fedbeat.learners.trees.learner.PATIENCE", math.inf)
    monkeypatch.setattr("fedbeat.learners.fisher.TOLERANCE", -math.inf)
    table("d.csv", 300, overlapping)
    trips = Trips()
    fit(fb.Auto(), fb.FederatedData("d.csv"), callbacks=[trips])
    assert 70 < trips.count <= 80


class Trips:
    count = 0

    def on_message(self, stage, task, client, sent, reply):
        self.count += client == "x"


def test_predictions_keep_the_doubt_of_rare_mistakes_alone():
    kept = rare_mistakes(torch.tensor([[98.0, 2], [30, 70]]))
    torch.testing.assert_close(kept, torch.tensor([[0.98, 0.02], [0, 1]]))


def test_a_weak_signal_in_many_classes_does_not_invert_the_model():
    random = np.random.default_rng(0)
    np.savez("own", x=random.normal(size=(600, 5)).astype("f4"), y=random.integers(20, size=600))
    run = fit(fb.Auto(trees=False, correct=False), fb.FederatedData("own.npz"))
    assert torch.load(run.checkpoint("blend"))["state"]["stack"]["weights"].item() > 0


def test_learners_that_cannot_be_stacked_are_refused_before_training():
    class Twice(fb.Auto):
        def learners(self, problem):
            return 2 * super().learners(problem)

    class TreesAlone(fb.Auto):
        def learners(self, problem):
            return super().learners(problem)[1:]

    table("d.csv", 60, crossed)
    for method, reason in ((Twice(), "a name of its own"), (TreesAlone(), "its linear model")):
        with pytest.raises(fb.UserError, match=reason):
            fit(method, fb.FederatedData("d.csv"))
