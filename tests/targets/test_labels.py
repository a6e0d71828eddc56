"""Several tags a row: the loss, the metrics, calibration with missing tags, and the audit."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics

from fedbeat.federation.metrics import Tally, as_lists
from fedbeat.targets.kinds import target_from_plain, target_to_plain
from fedbeat.targets.labels import Labels
from fedbeat.targets.labels.calibration import choose_thresholds
from fedbeat.targets.labels.metrics import bin_centres
from fedbeat.targets.target import PredictionOptions

TARGET = Labels(["a", "b", "c"])


def draw_tags(rows, seed=0):
    """Return log-odds, [rows, 3], and tags that follow them."""
    random = torch.Generator().manual_seed(seed)
    log_odds = 2 * torch.randn(rows, 3, generator=random) - torch.tensor([0, 1, 2])
    return log_odds, torch.bernoulli(log_odds.sigmoid(), generator=random)


def score(outputs, labels, clients=1):
    tally = Tally(TARGET)
    for client, rows in enumerate(torch.arange(len(labels)).chunk(clients)):
        tally.add(as_lists(TARGET.metric_sums(outputs[rows], labels[rows], "full")), str(client))
    return tally.metrics()


def test_a_row_without_tags_is_negative_for_all():
    assert TARGET.encode(["a|c", "|", "b"]).tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert TARGET.encode([]).shape == (0, 3)


def test_the_derivatives_are_those_of_binary_cross_entropy():
    log_odds, labels = draw_tags(50)
    log_odds[0] = torch.tensor([-200, 0, 200])
    log_odds.requires_grad_()
    losses = torch.nn.BCEWithLogitsLoss(reduction="none")(log_odds, labels).sum(1)
    (gradient,) = torch.autograd.grad(losses.sum(), log_odds, create_graph=True)
    (hessian,) = torch.autograd.grad(gradient.sum(), log_odds)
    found = TARGET.derivatives(log_odds.detach().T[:, None], labels)
    torch.testing.assert_close(TARGET.losses(log_odds, labels), losses)
    torch.testing.assert_close(found.loss[0], losses)
    torch.testing.assert_close(found.gradient[:, 0].T, gradient)
    torch.testing.assert_close(found.hessian[:, 0].T, hessian)


def test_a_rows_derivatives_do_not_depend_on_its_place():
    target, random = Labels(list(map(str, range(200)))), torch.Generator().manual_seed(0)
    raw = 3 * torch.randn(200, 5, 101, generator=random)
    labels = torch.bernoulli(raw[:, 0].T.sigmoid(), generator=random)
    apart = map(target.derivatives, raw.split(7, 2), labels.split(7))
    for whole, parts in zip(target.derivatives(raw, labels), zip(*apart, strict=True), strict=True):
        assert torch.equal(whole, torch.cat(parts, -1))


def test_metrics_summed_over_clients_agree_with_scikit_learn():
    log_odds, labels = draw_tags(900)
    found, predicted = score(log_odds, labels, clients=3), log_odds >= 0
    precision, recall, f1, support = metrics.precision_recall_fscore_support(labels, predicted)
    exact = {"precision": precision, "recall": recall, "f1": f1, "support": support}
    for name, expected in exact.items():
        assert found.arrays[f"label_{name}"] == pytest.approx(expected)
    for average in ("macro", "micro"):
        expected = metrics.f1_score(labels, predicted, average=average)
        assert found.overall[f"{average}_f1"] == pytest.approx(expected)
    ranked = {"auroc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    for name, rank in ranked.items():
        expected = rank(labels, log_odds, average=None)
        assert found.arrays[f"label_{name}"] == pytest.approx(expected, abs=0.005)
        assert found.overall[f"mean_{name}"] == pytest.approx(expected.mean(), abs=0.005)
    of_first_client = metrics.average_precision_score(labels[:300], log_odds[:300])
    assert found.clients["0"]["mean_average_precision"] == pytest.approx(of_first_client, abs=0.005)


def test_a_tag_that_no_row_has_is_undefined_and_left_out_of_the_means():
    outputs = torch.tensor([[2.0, 0, 1], [1, 0, -1], [-1, 0, -1], [-2, 0, -1]])
    found = score(outputs, TARGET.encode(["a|b", "a", "|", "|"]))
    assert found.arrays["label_auroc"] == [1.0, 0.5, None]
    assert found.arrays["label_average_precision"] == [1.0, 0.25, None]
    assert found.arrays["label_f1"] == [1.0, 0.4, None]
    assert found.overall["mean_auroc"] == 0.75
    assert found.overall["macro_f1"] == pytest.approx(0.7)
    assert found.overall["micro_f1"] == 0.6  # The false alarm for the third tag counts.


def test_each_tag_has_a_threshold_of_its_own_unless_one_is_given():
    target = Labels(TARGET.names, thresholds=[0.2, 0.5, 0.7])
    outputs = torch.tensor([[0.3, 0.6, 0.6], [0.1, 0.1, 0.1]]).logit()
    assert target.prediction_columns(outputs, PredictionOptions()) == {"label": ["a|b", ""]}
    options = PredictionOptions(probabilities=True, threshold=0.5)
    expected = {"label": ["b|c", ""], "p_a": [0.3, 0.1], "p_b": [0.6, 0.1], "p_c": [0.6, 0.1]}
    assert target.prediction_columns(outputs, options) == expected


def test_a_threshold_is_half_of_the_best_f1():
    # Flagging the 10 rows at 0.9 finds 9 tags, and the 90 rows at 0.1 hold 9 more: F1 is 18/28.
    rows = np.array([[90, 10]])
    slope = np.log(9) / bin_centres(2)[1]
    assert choose_thresholds(rows, slope, np.zeros(1)) == pytest.approx([9 / 28])


def test_calibration_undoes_overconfidence_and_survives_json():
    log_odds, labels = draw_tags(20_000)
    target = TARGET.calibrated(TARGET.calibration_sums(2 * log_odds + 0.4, labels))
    assert (target.predict(2 * log_odds + 0.4) - log_odds.sigmoid()).abs().max() < 0.02
    assert target_from_plain(json.loads(json.dumps(target_to_plain(target)))) == target


def test_calibration_on_no_rows_changes_nothing():
    target = TARGET.calibrated(TARGET.calibration_sums(torch.empty(0, 3), TARGET.encode([])))
    assert target == Labels(TARGET.names, 1.0, [0.0] * 3, [0.5] * 3, [1.0] * 3)


def test_checks_give_the_probabilities_of_the_true_tags():
    log_odds, truth = draw_tags(20_000)
    shares = torch.tensor([0.9, 0.7, 0.5])
    given = truth * torch.bernoulli(shares.expand_as(truth), generator=torch.Generator())
    labels = torch.cat([truth[:4000], given[4000:]])
    checks = TARGET.check_sums(truth[:4000], given[:4000], torch.full((4000,), 5.0).double())
    target = TARGET.calibrated(TARGET.calibration_sums(log_odds, labels) | checks)
    assert target.given_shares == pytest.approx((0.2 + 0.8 * shares).tolist(), abs=0.03)
    assert (target.predict(log_odds) - log_odds.sigmoid()).abs().max() < 0.05


@pytest.mark.parametrize(("kept", "weight"), [(1, 5.0), (0, 0.0), (0, 1.0)])
def test_checks_change_nothing_if_they_confirm_were_not_drawn_or_cover_all_rows(kept, weight):
    log_odds, labels = draw_tags(200)
    sums = TARGET.calibration_sums(log_odds, labels)
    checks = TARGET.check_sums(labels, kept * labels, torch.full((200,), weight).double())
    assert TARGET.calibrated(sums | checks) == TARGET.calibrated(sums)


def test_the_audit_disputes_and_mends_a_missing_or_a_spurious_tag():
    outputs = torch.tensor([[6.0, 6, -8]] * 3 + [[-8, -8, -8]])
    labels = TARGET.encode(["a|b", "a", "a|b|c", "b"])
    assert (TARGET.suspicion(outputs, labels) > 0.5).tolist() == [False, True, True, True]
    assert TARGET.suggest(outputs, labels)[1:] == ["a|b", "a|b", "|"]


def test_few_right_rows_are_disputed():
    log_odds, labels = draw_tags(2000)
    assert (TARGET.suspicion(log_odds, labels) > 0.5).float().mean() < 0.05
