import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import fedbeat as fb
from fedbeat.federation.metrics import Tally, as_lists
from fedbeat.privacy.fixed_point import FixedPoint
from fedbeat.targets.kinds import target_from_plain, target_to_plain
from fedbeat.targets.number import Number


def scaled(target, values):
    return target.encode([repr(float(value)) for value in values])


def rows(means, values):
    """Return a target, the outputs of a model that knows the means, and the labels."""
    median = float(np.median(values))
    target = Number(median, float(1.48 * np.median(abs(values - median))) or 1.0)
    return target, scaled(target, means)[:, None], scaled(target, values)


def prices(count, seed=0):
    """Return means from 100,000 to 400,000, and values that scatter by a tenth about them."""
    random = np.random.default_rng(seed)
    means = random.uniform(1e5, 4e5, count)
    return means, means * random.normal(1, 0.1, count)


def coverage(target, means, values):
    _, low, high = target.predict(scaled(target, means)[:, None]).numpy().T
    return np.mean((low <= values) & (values <= high))


def calibrated_by_clients(target, clients):
    for _ in range(target.calibration_passes):
        sums = [target.calibration_sums(*client) for client in clients]
        target = target.calibrated({name: sum(part[name] for part in sums) for name in sums[0]})
    return target, [target.for_client(target.calibration_sums(*client)) for client in clients]


@pytest.mark.parametrize(
    "count, half_width", [(20, 19), (19, 18), (9, 9), (8, math.inf), (0, math.inf)]
)
def test_the_half_width_is_the_residual_of_the_conformal_rank(count, half_width):
    target = Number(3.3, 7.1)
    residuals = np.arange(1, count + 1) * (-1) ** np.arange(count)
    outputs = scaled(target, np.full(count, 50))[:, None]
    target = target.calibrated_on(outputs, scaled(target, 50 + residuals))
    stored = target_from_plain(json.loads(json.dumps(target_to_plain(target), allow_nan=False)))
    predicted = stored.predict(scaled(target, [50])[:, None])[0].tolist()
    assert predicted == pytest.approx([50, 50 - half_width, 50 + half_width])


def test_intervals_widen_with_the_value_and_cover_clean_rows_despite_wrong_labels():
    means, values = prices(2000)
    values[::20] *= 10
    target, outputs, labels = rows(means, values)
    target = target.calibrated_on(outputs, labels)
    means, values = prices(4000, seed=1)
    for part in (means < 2e5, means > 3e5):
        assert 0.87 < coverage(target, means[part], values[part]) < 0.94


def test_intervals_hold_at_clients_whose_noise_differs():
    random = np.random.default_rng(0)
    means, target = random.normal(size=400), Number()
    clients = [
        (scaled(target, means)[:, None], scaled(target, random.normal(means, noise)))
        for noise in (0.2, 1.0)
    ]
    _, by_client = calibrated_by_clients(target, clients)
    means = random.normal(size=4000)
    for local, noise in zip(by_client, (0.2, 1.0), strict=True):
        assert 0.87 < coverage(local, means, random.normal(means, noise)) < 0.94


@pytest.mark.parametrize("factor", [10, 0.1, 1000, 2.20462])
def test_a_slipped_point_or_another_unit_is_ranked_first_and_undone(factor):
    means, right = prices(600)
    right, is_wrong = right.round(-2), np.arange(600) % 20 == 0
    target, outputs, labels = rows(means, np.where(is_wrong, right * factor, right))
    target = target.calibrated_on(outputs, labels)
    assert metrics.roc_auc_score(is_wrong, target.suspicion(outputs, labels)) > 0.99
    suggested = np.array(target.suggest(outputs[is_wrong], labels[is_wrong]), float)
    assert np.isclose(suggested, right[is_wrong], 1e-5).mean() > 0.9
    assert (target.mend(outputs, labels) - scaled(target, right)).abs().gt(1e-4).sum() <= 2


def test_a_rare_negative_label_is_disputed_only_if_the_model_does_not_predict_it():
    random = np.random.default_rng(0)
    means = np.r_[-30, 1000, random.normal(1000, 300, 800)]
    target, outputs, labels = rows(means, np.r_[-60, -60, random.normal(means[2:], 50)])
    predicted, unexpected = target.calibrated_on(outputs, labels).suspicion(outputs, labels)[:2]
    assert predicted < 0.5 < unexpected


def test_a_whole_client_in_another_unit_is_mended_and_the_others_are_not():
    means, values = prices(1000)
    target, outputs, right = rows(means, values)
    labels = torch.cat([scaled(target, 2.20462 * values[:200]), right[200:]])
    clients = list(zip(outputs.split(200), labels.split(200), strict=True))
    target, _ = calibrated_by_clients(target, clients)
    mended = torch.cat([target.mend(*client) for client in clients])
    assert (mended - right).abs().gt(1e-4).sum() <= 5


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, means: means * random.lognormal(-0.5, 1, len(means)),
        lambda random, means: random.poisson(means),
        lambda random, means: (random.random(len(means)) < 0.2) * random.exponential(5 * means),
    ],
    ids=["skewed", "counts", "mostly zeros"],
)
def test_right_labels_with_a_long_tail_are_left_alone(draw):
    random = np.random.default_rng(0)
    means = random.lognormal(0, 0.5, 1500)
    target, outputs, labels = rows(means, draw(random, means))
    assert torch.equal(target.calibrated_on(outputs, labels).mend(outputs, labels), labels)


def test_metrics_of_prices_in_the_millions_pass_secure_sums_and_match_scikit_learn():
    means, values = (100 * part for part in prices(300))
    target, outputs, labels = rows(means, values)
    target = target.calibrated_on(outputs, labels)
    tally = Tally(target)
    for part in (slice(100), slice(100, None)):
        sums = target.metric_sums(outputs[part], labels[part], "full")
        totals = {name: torch.as_tensor(total) for name, (total, _) in sums.items()}
        totals = FixedPoint.encode(totals).decode(totals)
        tally.add(as_lists({name: (totals[name], count) for name, (_, count) in sums.items()}))
    found = tally.metrics()
    assert found.overall["rmse"] == pytest.approx(metrics.root_mean_squared_error(values, means))
    assert found.overall["mae"] == pytest.approx(metrics.mean_absolute_error(values, means))
    assert found.overall["r2"] == pytest.approx(metrics.r2_score(values, means))
    assert found.overall["coverage"] == pytest.approx(coverage(target, means, values))
    expected = np.histogram(values - means, found.arrays["residual_edges"])[0]
    assert found.arrays["residual_counts"] == expected.tolist()


def test_the_sums_of_a_single_row_do_not_give_its_value():
    target, outputs = Number(), torch.zeros(1, 1)
    first, second = (
        target.metric_sums(outputs + label, torch.tensor([label]), "full") for label in (1.02, 1.03)
    )
    assert as_lists(first) == as_lists(second)


def test_a_prediction_far_from_zero_keeps_its_digits():
    assert Number(1.7e9, 10.0).predict(torch.tensor([[0.25]]))[0, 0].item() == 1_700_000_002.5


@pytest.mark.parametrize("width", [1, 2])
def test_trees_can_have_a_value_for_each_of_one_or_two_outputs(width):
    network = fb.Blend([1], width, trees=1, leaf_size=width)
    network.leaves += torch.arange(1.0, width + 1)
    x = torch.zeros(1, 1)
    assert (network(x) - network.linear(x))[0].tolist() == pytest.approx([1, 2][:width])


def fit_and_predict(folder, x, values, new_x):
    table = pd.DataFrame({"x": x, "label": values, "client": np.arange(len(x)) % 3})
    table.to_csv(folder / "train.csv", index=False)
    data = fb.FederatedData(folder / "train.csv", target="number")
    run = fb.FederatedTrainer("cpu", 1, progress=False).fit(fb.Auto(), data, run_dir=folder / "run")
    return pd.DataFrame(fb.Predictor(run)(pd.DataFrame({"x": new_x}))).value.to_numpy()


@pytest.mark.slow
def test_auto_predicts_the_mean_of_skewed_labels(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(1, 2, 3000)
    # The median is only 0.61 times the mean.
    predicted = fit_and_predict(tmp_path, x, x * random.lognormal(-0.5, 1, 3000), x[:200])
    assert predicted.mean() == pytest.approx(x[:200].mean(), rel=0.08)


@pytest.mark.slow
def test_auto_fits_a_line_closely_though_some_labels_are_ten_times_too_large(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=600)
    values = (50 + 10 * x + random.normal(0, 0.1, 600)) * np.where(np.arange(600) % 20, 1, 10)
    predicted = fit_and_predict(tmp_path, x, values, [-2.0, 0.5, 2.0])
    assert predicted == pytest.approx([30, 55, 70], abs=0.1)


@pytest.mark.slow
def test_intervals_follow_an_input_that_only_sets_the_noise_also_in_the_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.uniform(-1, 1, (6000, 2)).astype("f"), columns=["x1", "x2"])
    is_noisy = table.x2 > 0
    values = random.normal(50 + 10 * table.x1, np.where(is_noisy, 4, 1))
    table.assign(label=values, client=table.index % 3)[:2000].to_csv(
        tmp_path / "t.csv", index=False
    )
    data = fb.FederatedData(tmp_path / "t.csv", target="number")
    trainer = fb.FederatedTrainer("cpu", 1, progress=False)
    run = trainer.fit(fb.Auto(), data, run_dir=tmp_path / "run")

    predicted = pd.DataFrame(fb.Predictor(run)(table))
    is_covered = predicted.low.le(values) & predicted.high.ge(values)
    # With one width for all, these would be 1.0 and 0.8.
    assert is_covered[2000:].groupby(is_noisy).mean().between(0.86, 0.95).all()
    session = onnxruntime.InferenceSession(fb.export(run, tmp_path / "model.onnx"))
    exported = session.run(None, {session.get_inputs()[0].name: table.to_numpy()[:50]})
    assert np.stack(exported, 1) == pytest.approx(predicted[["value", "low", "high"]][:50], 1e-4)
