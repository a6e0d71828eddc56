"""Only trained weights travel, and the results are those of sending everything."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation import server
from fedbeat.federation.aggregation.frozen import frozen_names
from tests import frozen, toys
from tests.frozen import TRAINED_BYTES, WIDTH
from tests.runs import (
    Wiretap,
    assert_same_weights,
    figures_by_round,
    fit,
    killed,
    small_fedbeat,
    weights,
)

CLIENTS = 4
PLAN = fb.Plan(rounds=3, max_steps=2, lr=0.03)
SECURE = {"privacy": fb.Privacy(secure=True)}
JOINT = fb.Calibrated(fb.JointTransition(PLAN, PLAN))


@pytest.fixture
def data(sites):
    return fb.FederatedData(**sites)


@pytest.fixture
def fit_sending_everything(monkeypatch):
    def run(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(server, "frozen_names", lambda module: [])
            return fit(*arguments, **options)

    return run


def per_client(run, direction, stage):
    """Return the bytes of each round but the last, which also has the final scores."""
    rows = [row for row in run.metrics if row["stage"] == stage]
    rows = rows[:-1] or rows
    return [row[f"bytes_{direction}"] / CLIENTS for row in rows]


def scores(run):
    rows = figures_by_round(run)
    return [{name: row[name] for name in row if not name.startswith("bytes")} for row in rows]


def test_buffers_are_frozen_unless_a_layer_in_training_mode_measures_them():
    parameters = {f"backbone.{layer}.{name}" for layer in (1, 2) for name in ("weight", "bias")}
    statistics = {"running_mean", "running_var", "num_batches_tracked"}
    assert set(frozen_names(frozen.MovingStatistics())) == {"scale", *parameters}
    everything = {"scale", *parameters, *(f"backbone.2.{name}" for name in statistics)}
    assert set(frozen_names(frozen.Probe())) == everything


@pytest.mark.parametrize(
    ("method", "trainer", "copies"),
    [
        (fb.FedAvg(PLAN), {}, 1),
        (fb.FedAvg(PLAN), SECURE, 1),
        (fb.FedAvg(PLAN), {"merge": "median", "clip": 0.1, "server_optimizer": "adam"}, 1),
        (fb.FedAvg(PLAN), {"steps": toys.Trimmed(), "compress": "fp16"}, 1),
        (JOINT, {}, 1),
        (fb.FedNoRo(PLAN, PLAN), {}, 1),  # It compares single replies.
        (fb.SCAFFOLD(replace(PLAN, momentum=0)), {}, 2),  # Each trained weight has a control.
    ],
    ids=["FedAvg", "secure", "server", "steps", "JointTransition", "FedNoRo", "SCAFFOLD"],
)
def test_after_the_first_round_little_but_trained_weights_travels(
    data, fit_sending_everything, method, trainer, copies
):
    tap = Wiretap()
    run = fit(method, data, frozen.Probe, [tap], trainer=trainer)
    everything = fit_sending_everything(method, data, frozen.Probe, trainer=trainer)
    assert_same_weights(run, everything)
    assert scores(run) == scores(everything)
    limit = 1.1 * copies * TRAINED_BYTES
    first, *later = (row["bytes_down"] / CLIENTS for row in run.metrics)
    assert max(later) < limit < first / 3
    assert max(reply.nbytes for _, task, *_, reply in tap.messages if task == "train") < limit


def test_fedbeats_ensemble_and_estimator_leave_out_the_backbone(data, fit_sending_everything):
    method = small_fedbeat(warmup=PLAN, estimate=PLAN, correct=PLAN, threshold=0.0)
    run = fit(method, data, frozen.Probe)
    assert_same_weights(run, fit_sending_everything(method, data, frozen.Probe))
    # Clients hold the mean, and lack the variance. The estimator's head has 100 outputs.
    assert TRAINED_BYTES < per_client(run, "down", "extract")[0] < 1.1 * TRAINED_BYTES
    for direction in ("down", "up"):
        assert max(per_client(run, direction, "estimate")[1:]) < 1.1 * 10 * TRAINED_BYTES
        assert max(per_client(run, direction, "correct")[1:]) < 1.1 * TRAINED_BYTES


def test_compression_applies_to_the_trained_weights_alone(data):
    run = fit(fb.FedAvg(PLAN), data, frozen.Probe, trainer={"compress": "int8"})
    assert max(per_client(run, "up", "train")) < 0.3 * TRAINED_BYTES


def test_running_statistics_of_a_frozen_backbone_are_averaged(data, fit_sending_everything):
    run = fit(fb.FedAvg(PLAN), data, frozen.MovingStatistics)
    assert_same_weights(run, fit_sending_everything(fb.FedAvg(PLAN), data, frozen.MovingStatistics))
    moving_bytes = TRAINED_BYTES + 2 * 4 * WIDTH
    assert all(moving_bytes < size < 1.1 * moving_bytes for size in per_client(run, "up", "train"))


@pytest.mark.parametrize(
    "trainer",
    [{}, SECURE, {"server_optimizer": "momentum", "personal": ["head"]}],
    ids=["plain", "secure", "stateful"],
)
def test_a_frozen_weight_that_changes_is_averaged_from_that_round_on(
    data, fit_sending_everything, trainer
):
    method = fb.FedAvg(replace(PLAN, rounds=5, max_steps=1))
    run = fit(method, data, frozen.Thawing, trainer=trainer)
    everything = fit_sending_everything(method, data, frozen.Thawing, trainer=trainer)
    torch.testing.assert_close(weights(run), weights(everything), rtol=0, atol=1e-6)
    assert scores(run) == [pytest.approx(row, abs=1e-5) for row in scores(everything)]
    sizes, whole = per_client(run, "up", "train"), per_client(everything, "up", "train")[0]
    assert sum(size > whole for size in sizes) == 1
    assert sizes[0] + 4 * WIDTH < sizes[-1] < whole / 3


def test_compression_goes_on_when_a_weight_thaws(data):
    method = fb.FedAvg(replace(PLAN, rounds=5, max_steps=1))
    exact = fit(method, data, frozen.Thawing)
    compressed = fit(method, data, frozen.Thawing, trainer={"compress": "int8"})
    torch.testing.assert_close(weights(compressed), weights(exact), rtol=0, atol=0.01)


def test_clients_train_on_the_servers_frozen_weights_and_not_on_their_own(data):
    run = fit(fb.FedAvg(PLAN), data, frozen.Unseeded, trainer={"devices": 2})
    probabilities = fb.Predictor(run).probabilities("test.npz")
    labels = torch.from_numpy(np.load("test.npz")["y"]).long()
    loss = torch.nn.functional.nll_loss(torch.as_tensor(probabilities).log(), labels)
    assert run.figure("test_loss") == pytest.approx(float(loss), abs=1e-5)


def test_workers_and_a_resume_change_neither_weights_nor_bytes(data):
    def run(callbacks=None, **options):
        return fit(JOINT, data, frozen.Probe, callbacks, **options)

    alone = run(trainer={"devices": 1})
    killed(lambda callbacks: run(callbacks, run_dir="resumed"), "joint", 1, "train")
    killed(lambda callbacks: run(callbacks, run_dir="resumed"), "joint", 3, "train")
    resumed = run(run_dir="resumed", trainer={"devices": 2})
    assert_same_weights(resumed, alone)
    assert figures_by_round(resumed) == figures_by_round(alone)
