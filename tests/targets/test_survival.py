import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

from fedbeat.errors import UserError
from fedbeat.federation.metrics import Tally, as_lists
from fedbeat.targets.kinds import target_from_plain, target_to_plain
from fedbeat.targets.survival import Survival
from fedbeat.targets.survival.grid import LifeTable, round_up
from fedbeat.targets.survival.metrics import brier_scores
from fedbeat.targets.target import PredictionOptions

# Eight rows with tied times, and their risks.
SMALL = Survival().encode(["1", "1", "1+", "2", "2", "3", "3+", "4"])
SMALL_RISKS = torch.tensor([1, 1, 0, 1, 0, 0, 1, 0.0])[:, None]


def target_of(labels, min_count=10):
    times, is_event = round_up(labels[:, 0].numpy()), labels[:, 1].numpy() > 0
    counts = (Counter(times[side].tolist()) for side in (is_event, ~is_event))
    return Survival.from_counts(*counts, min_count)


def simulate(rows, unit=100.0, strength=1.0):
    """Return risks and labels whose true survival is exp(-time / unit · exp(risk))."""
    random = np.random.default_rng(0)
    risks = strength * random.normal(size=rows)
    until_event, until_censored = random.exponential(np.exp(-risks)), random.uniform(0, 2, rows)
    labels = np.c_[unit * np.minimum(until_event, until_censored), until_event < until_censored]
    return torch.tensor(risks).float()[:, None], torch.tensor(labels).float()


def calibrate(target, risks, labels, clients=1):
    parts = zip(risks.chunk(clients), labels.chunk(clients), strict=True)
    sums = [target.calibration_sums(*part) for part in parts]
    return target.calibrated({name: sum(part[name] for part in sums) for name in sums[0]})


def score(target, risks, labels, clients=1):
    """Return the metrics. As on the server, they are summarized without the calibration."""
    tally = Tally(Survival(target.times, target.hazards))
    for part in zip(risks.chunk(clients), labels.chunk(clients), strict=True):
        tally.add(as_lists(target.metric_sums(*part, "full")))
    metrics = tally.metrics()
    return metrics.overall | metrics.arrays


def swap_events(labels, rows):
    labels = labels.clone()
    labels[rows, 1] = 1 - labels[rows, 1]
    return labels


@pytest.fixture(scope="module")
def cohort():
    risks, labels = simulate(3000)
    return calibrate(target_of(labels), risks, labels), risks, labels


# The grid


def test_times_are_rounded_up_to_two_digits():
    times = np.array([0, 0.1, 0.123, 7, 99.5, 180, 365, 1000, 1234.5], np.float32)
    assert round_up(times).tolist() == [0, 0.1, 0.13, 7, 100, 180, 370, 1000, 1300]


@pytest.mark.parametrize("unit", [1e-3, 365, 3e7])
@pytest.mark.parametrize("rows", [25, 2000])
def test_every_interval_holds_ten_rows_in_any_unit(unit, rows):
    labels = simulate(rows, unit)[1]
    grid = target_of(labels).times
    assert np.histogram(labels[:, 0], [0, *grid])[0].min() >= 10
    assert len(grid) <= 32
    assert all(float(f"{time:.2g}") == time for time in grid)


def test_events_at_time_zero_are_kept():
    target = target_of(SMALL - torch.tensor([1, 0]), min_count=1)
    assert target.times == [0, 1, 2, 3]
    metrics = score(target, torch.zeros(16, 1), SMALL.repeat(2, 1) - torch.tensor([1, 0]))
    (curve,) = (curve for curve in metrics["kaplan_meier"] if curve[0] is not None)
    assert curve == pytest.approx([6 / 8, 6 / 8 * 3 / 5, 6 / 8 * 3 / 5 * 2 / 3, 0])
    assert target.survival_at(np.zeros(1), [0]).item() == pytest.approx(0.75, abs=0.005)


@pytest.mark.parametrize(
    "outcomes", [["5+"] * 30, ["5"] * 30, ["0"] * 30, ["3", "70+"], ["1", "2+"] * 15, []]
)
def test_degenerate_outcomes_give_finite_results(outcomes):
    labels = Survival().encode(outcomes)
    risks = torch.linspace(-50, 50, len(labels))[:, None]
    target = calibrate(target_of(labels), risks, labels)
    stored = json.dumps(target_to_plain(target), allow_nan=False)
    assert target_from_plain(json.loads(stored)) == target
    json.dumps(score(target, risks, labels), allow_nan=False)
    assert target.derivatives(risks.T[None], labels).loss.isfinite().all()
    assert target.suspicion(risks, labels).isfinite().all()


# The loss


def test_the_loss_is_that_of_proportional_odds():
    target = Survival([1.0, 2.0], [math.log(2), math.log(4)])  # The odds are 1 and 3.
    labels = target.encode(["1", "2", "1+", "2+", "9", "0.2+"])
    risks = torch.full((6, 1), math.log(2))  # That makes them 2 and 6.
    # An event in the second interval has the chance 6/7 - 2/3, which is 2/7 times a constant.
    chances = torch.tensor([2 / 3, 2 / 7, 1 / 3, 1 / 7, 1 / 7, 1])
    torch.testing.assert_close(target.losses(risks, labels), -chances.log())


def test_derivatives_agree_with_autograd_and_are_bounded(cohort):
    target, risks, labels = cohort
    risks = (3 * risks.double()).requires_grad_()
    losses = target.losses(risks, labels.double())
    (gradient,) = torch.autograd.grad(losses.sum(), risks, create_graph=True)
    (hessian,) = torch.autograd.grad(gradient.sum(), risks)
    found = target.derivatives(risks.detach().T[None], labels)
    for part, expected in zip(found, (losses, gradient, hessian), strict=True):
        torch.testing.assert_close(part.flatten(), expected.flatten(), rtol=1e-5, atol=1e-5)
    extreme = target.derivatives(1e4 * risks.detach().float().T[None], labels)
    assert extreme.gradient.abs().max() <= 1
    assert 0 <= extreme.hessian.min() <= extreme.hessian.max() <= 1


# Predicting


def test_calibration_recovers_true_survival_from_risks_of_the_wrong_scale():
    risks, labels = simulate(3000, strength=1.5)
    target = calibrate(target_of(labels), risks / 2, labels, clients=3)
    columns = target.prediction_columns(risks / 2, PredictionOptions(times=[0, 12.5, 100]))
    assert list(columns) == ["risk", "survival_0", "survival_12.5", "survival_100"]
    for time in (0, 12.5, 100):
        truth = np.exp(-time / 100 * risks[:, 0].exp().numpy())
        assert np.abs(columns[f"survival_{time}"] - truth).mean() < 0.02


def test_noised_terms_undo_a_shift_of_all_risks():
    risks, labels = simulate(3000, strength=0)
    target = target_of(labels)
    totals = target.bounded_terms(risks - 1.5, labels).sum(0)
    survival = target.calibrated_from_noised(totals, 1.0).survival_at(np.array([-1.5]), [100])
    assert survival.item() == pytest.approx(math.exp(-1), abs=0.03)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_survival_starts_at_one_and_falls_with_time_and_with_risk(cohort, is_calibrated):
    target = cohort[0] if is_calibrated else target_of(cohort[2])
    survival = target.survival_at(np.linspace(-3, 3, 13), np.linspace(0, target.times[-1], 301))
    assert (survival[:, 0] == 1).all()
    assert (np.diff(survival, axis=1) < 0).all()
    assert (np.diff(survival[:, 1:], axis=0) < 0).all()


def test_a_time_after_follow_up_is_refused(cohort):
    target, risks, _ = cohort
    with pytest.raises(UserError, match=r"The time 365 is after .* at most 200,"):
        target.prediction_columns(risks, PredictionOptions(times=[30, 365]))


# Metrics


@pytest.mark.parametrize("min_count", [1, 10])
def test_concordance_at_one_client_is_exact_on_any_grid(min_count):
    metrics = score(target_of(SMALL, min_count), SMALL_RISKS, SMALL)
    assert metrics["concordance"] == pytest.approx(0.7)
    sums = target_of(SMALL, min_count).metric_sums(SMALL_RISKS, SMALL, "full")
    assert sums["raw_pair_counts"][0][0].tolist() == [2 * 14, 20]


def test_concordance_compares_rows_of_different_clients():
    assert score(target_of(SMALL, 1), SMALL_RISKS, SMALL, 8)["concordance"] == pytest.approx(0.7)


@pytest.mark.parametrize("step", [1e-3, 30])
def test_concordance_over_clients_is_close_to_that_of_lifelines(cohort, step):
    lifelines = pytest.importorskip("lifelines")
    _, risks, labels = cohort
    labels = torch.stack([(labels[:, 0] / step).ceil() * step, labels[:, 1]], 1)
    target = calibrate(target_of(labels), risks, labels)
    times, events = labels.numpy().T
    expected = lifelines.utils.concordance_index(times, -risks[:, 0].numpy(), events)
    assert score(target, risks, labels, 10)["concordance"] == pytest.approx(expected, abs=0.002)


def test_kaplan_meier_and_its_interval_are_those_of_lifelines():
    lifelines = pytest.importorskip("lifelines")
    fitted = lifelines.KaplanMeierFitter().fit(*SMALL.numpy().T)
    table = LifeTable(np.array([[0, 1, 0, 1, 0], [2, 2, 1, 1, 0]]))
    assert table.kaplan_meier == pytest.approx(fitted.survival_function_.to_numpy()[1:, 0])
    expected = fitted.confidence_interval_.to_numpy()[1:].T
    assert np.array(table.kaplan_meier_interval) == pytest.approx(expected, abs=1e-4)


def test_the_brier_score_weighs_rows_for_censoring():
    # An event at 1, a row censored at 1, an event at 2, and a row censored at 2.
    counts = np.array([[[0, 1, 1], [1, 1, 0]]])
    # The last two stand for the three rows that survived the first interval.
    expected = [(0.8**2 + 3 * 0.2**2) / 4, (0.4**2 + 1.5 * 0.4**2 + 1.5 * 0.6**2) / 4]
    assert brier_scores(counts, np.array([[0.8, 0.4]])) == pytest.approx(expected)


def test_risk_groups_are_quarters_whose_curves_follow_the_predictions(cohort):
    metrics = score(*cohort, clients=4)
    assert metrics["group_sizes"] == pytest.approx([750] * 4, abs=15)
    halfway = [curve[16] for curve in metrics["kaplan_meier"]]
    assert halfway == sorted(halfway, reverse=True)
    assert [curve[16] for curve in metrics["predicted_survival"]] == pytest.approx(
        halfway, abs=0.04
    )
    assert metrics["brier"] < metrics["guess_brier"]
    assert metrics["calibration_error"] < 0.02


@pytest.mark.parametrize(
    ("low", "high", "sizes"), [(10, 10, [10, 0, 0, 10]), (19, 1, [20]), (5, 4, None)]
)
def test_no_curve_is_drawn_through_fewer_than_ten_rows(cohort, low, high, sizes):
    risks = torch.tensor([-3.0] * low + [3.0] * high)[:, None]
    metrics = score(cohort[0], risks, cohort[2][: low + high])
    assert metrics.get("group_sizes") == sizes
    assert len(metrics.get("kaplan_meier", [])) == len(sizes or [])


def test_no_sum_of_one_patient_tells_apart_the_times_in_an_interval(cohort):
    target, risk = cohort[0], torch.tensor([[0.3]])
    start, end = target.times[20:22]

    def sent(time):
        labels = torch.tensor([[time, 1]])
        sums = {name: (total,) for name, total in target.calibration_sums(risk, labels).items()}
        return as_lists(sums | target.metric_sums(risk, labels, "full"))

    assert sent(start + 0.01) == sent(end - 0.01) != sent(end + 0.01)


# Auditing


@pytest.mark.parametrize("count", [2, 40])
def test_absurd_times_are_impossible_however_many_rows_hold_them(cohort, count):
    labels = cohort[2].clone()
    labels[:count, 0], labels[count, 0] = 9999, 4000
    reasons = target_of(labels).explain_impossible(labels)
    assert sorted(reasons) == list(range(count + 1))
    assert "9999 looks like a code" in reasons[0]
    assert "20 times the end of follow-up" in reasons[count]


def test_outcomes_against_the_risk_are_disputed_and_true_ones_seldom(cohort):
    target, risks, labels = cohort
    assert (target.suspicion(risks, labels) > 0.5).sum() <= 6
    odd = torch.tensor([[-5.0], [4], [0]]), target.encode(["0.1", "150+", "9999+"])
    assert (target.suspicion(*odd) > 0.5).all()
    at_end, beyond = target.suspicion(torch.zeros(2, 1), target.encode(["200+", "500+"]))
    assert beyond > 10 * at_end
    assert target.suggest(*odd) == ["0.1+", "", ""]


def test_only_the_client_with_swapped_events_is_found_and_it_shapes_no_curve(cohort, caplog):
    _, risks, labels = cohort
    labels = swap_events(labels, slice(0, 300))
    target = calibrate(target_of(labels), risks, labels, clients=10)
    assert "At 1 of the clients" in caplog.text
    parts = zip(risks.chunk(10), labels.chunk(10), strict=True)
    first, *others = (target.find_miscoding(*part) for part in parts)
    assert "higher risk are censored sooner" in first.finding
    assert not any(others)
    assert target.survival_at(np.zeros(1), [100]).item() == pytest.approx(math.exp(-1), abs=0.03)


def test_a_mirrored_share_of_events_is_found_without_any_signal_in_the_risks():
    labels = torch.stack([torch.arange(600.0) % 97, torch.arange(600) % 10 == 0], 1)
    labels, risks = swap_events(labels, slice(0, 60)), torch.zeros(60, 1)
    target = target_of(labels)
    finding = target.find_miscoding(risks, labels[:60]).finding
    assert finding.startswith("90% of its rows have an event, against 18%")
    assert target.find_miscoding(risks, labels[60:120]) is None
    assert target.find_miscoding(risks, labels[60:120] * torch.tensor([1, 0])) is None


@pytest.mark.parametrize(
    ("clients", "scale"), [(2, 30.4375), (3, 365.25), (10, 12), (4, 1 / 30.4375), (30, 1 / 365.25)]
)
def test_only_the_client_with_another_unit_of_time_is_found(cohort, clients, scale):
    risks, labels = cohort[1], cohort[2].clone()
    labels[: 3000 // clients, 0] /= scale
    target, parts = target_of(labels), zip(risks.chunk(clients), labels.chunk(clients), strict=True)
    first, *others = (target.find_miscoding(*part) for part in parts)
    assert first.scale == scale
    assert not any(others)


def test_a_brief_follow_up_is_not_taken_for_another_unit(cohort):
    risks, labels = cohort[1], cohort[2].clone()
    times, ends = labels[:300, 0], torch.linspace(1, 8, 300)
    labels[:300] = torch.stack([times.minimum(ends), labels[:300, 1] * (times < ends)], 1)
    assert target_of(labels).find_miscoding(risks[:300], labels[:300]) is None
