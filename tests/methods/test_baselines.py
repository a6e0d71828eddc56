from dataclasses import replace
from math import log

import numpy as np
import pytest
import torch
from torch import nn

import fedbeat as fb
from fedbeat.methods.baselines.fedcorr import mean_lid
from fedbeat.methods.baselines.mixture import in_upper_component
from fedbeat.modules.revised_classifier import RevisedClassifier
from tests.published import write_sentiment140
from tests.runs import Wiretap, assert_same_weights, fit, killed, weights

SHORT = fb.Plan(rounds=2, optimizer="Adam", lr=0.01)
LONG = fb.Plan(rounds=8, epochs=4, optimizer="Adam", lr=0.005)
STAGED = {
    "bltm": fb.BLTM(replace(SHORT, epochs=3), 0.0, SHORT, SHORT),
    "fedcorr": fb.FedCorr(SHORT, SHORT, SHORT),
    "fednoro": fb.FedNoRo(replace(SHORT, epochs=3), SHORT),
    "fedelc": fb.FedELC(replace(SHORT, epochs=3), SHORT),
}
SIMPLE = [fb.FedProx, fb.GCE, fb.SCE, fb.Local, fb.Pooled, fb.TrueLabels, fb.Oracle]
LOGITS, LABELS = torch.tensor([[0.25, 0.75], [0.64, 0.36]]).log(), torch.tensor([0, 0])


def test_the_robust_losses_follow_their_formulas():
    gce, sce = fb.GeneralisedCrossEntropy(0.5), fb.SymmetricCrossEntropy(0.1, 2)
    assert gce(LOGITS, LABELS) == pytest.approx(((1 - 0.5) / 0.5 + (1 - 0.8) / 0.5) / 2)
    expected = -0.1 * (log(0.25) + log(0.64)) / 2 + 2 * 4 * (0.75 + 0.36) / 2
    assert sce(LOGITS, LABELS) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_bltm_revises_t_then_takes_absolute_values_and_normalises_rows():
    module = RevisedClassifier(nn.Identity(), num_classes=2)
    module.revision.data += torch.tensor([[0.0, 0.4], [-0.3, 0.0]])
    transition = torch.tensor([[[0.9, 0.1], [0.1, 0.9]]])
    loss = module.training_step((LOGITS[:1], LABELS[:1], transition), 0)
    assert loss.item() == pytest.approx(-log(0.25 * 0.9 / 1.4 + 0.75 * 0.2 / 1.1))


@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_lid_finds_the_dimension_of_a_flat_cloud(dimension):
    points = torch.rand(3000, dimension, generator=torch.Generator().manual_seed(0))
    assert mean_lid(nn.functional.pad(points, (0, 5))) == pytest.approx(dimension, rel=0.15)


def test_the_mixture_marks_the_higher_group_and_nothing_among_equals():
    assert in_upper_component(torch.tensor([5.0, 1.1, 5.2, 0.9])).tolist() == [
        True,
        False,
        True,
        False,
    ]
    assert not in_upper_component(torch.ones(3)).any()


# With one epoch the texts are ranked rightly, but the head's random bias still decides the class.
@pytest.mark.parametrize(
    "method", [*(kind(replace(SHORT, epochs=3)) for kind in SIMPLE), *STAGED.values()], ids=type
)
def test_every_baseline_runs_on_text(method, tmp_path, caplog):
    path = write_sentiment140(tmp_path / "tweets.csv", count=600)
    data = fb.FederatedData(path, clients=3, test_share=0.2, noise=fb.InstanceDependent(0.1))
    assert fit(method, data, fb.Blueprint("TextBag", pairs=50)).test_accuracy > 0.7
    assert "left out" not in caplog.text


@pytest.mark.parametrize(
    ("name", "moments"),
    [
        ("bltm", [("estimate", 2, "train"), ("correct", 2, "train")]),
        ("fedcorr", [("identify", 2, "train"), ("train", 2, "train")]),
        ("fedelc", [("warmup", 3, "class_losses"), ("train", 2, "train")]),
    ],
)
def test_a_baseline_with_private_state_resumes_to_the_same_weights(sites, name, moments):
    def run(callbacks=None, run_dir="killed"):
        data = fb.FederatedData(**sites, noise=fb.Symmetric(0.2))
        return fit(STAGED[name], data, "MLP", callbacks, run_dir=run_dir)

    for moment in moments:
        killed(run, *moment)
    assert_same_weights(run(), run(run_dir="whole"))


def test_true_labels_is_fedavg_on_the_data_without_noise():
    noisy = fb.FederatedData("digits", noise=fb.Symmetric(0.5))
    clean = fit(fb.FedAvg(SHORT), replace(noisy, noise=None), "MLP")
    assert_same_weights(fit(fb.TrueLabels(SHORT), noisy, "MLP"), clean)


@pytest.mark.parametrize("kind", [fb.TrueLabels, fb.Oracle])
def test_a_bound_that_needs_the_truth_is_refused_without_it(kind):
    with pytest.raises(fb.UserError, match=r"needs a simulation with --data\.noise"):
        fit(kind(), fb.FederatedData("digits"))


def test_the_oracle_undoes_noise_that_outvotes_the_truth():
    data = fb.FederatedData("digits", clients=2, noise=fb.PairFlip(0.8))
    plan = replace(LONG, rounds=3)
    assert fit(fb.Oracle(plan), data, "MLP").test_accuracy > 0.85
    assert fit(fb.FedAvg(plan), data, "MLP").test_accuracy < 0.2


def test_pooled_passes_over_all_samples_and_local_sends_nothing(sites):
    data, tap = fb.FederatedData(**sites, holdout=0), Wiretap()
    name = "network.features.2.num_batches_tracked"
    assert weights(fit(fb.Pooled(SHORT), data))["train/final.ckpt", name] == 2 * 10
    local = weights(fit(fb.Local(SHORT), data, callbacks=[tap]))
    assert local["train/clients/north/final.ckpt", name] == 2 * 5
    assert not any(sent.tensors or reply.tensors for *_, sent, reply in tap.messages)


@pytest.mark.parametrize("kind", [fb.GCE, fb.SCE])
def test_a_robust_loss_beats_cross_entropy_under_symmetric_noise(kind):
    data = fb.FederatedData("digits", clients=2, noise=fb.Symmetric(0.5))
    robust, plain = (fit(each(LONG), data, "MLP").test_accuracy for each in (kind, fb.FedAvg))
    assert robust > plain + 0.05


@pytest.mark.slow
def test_fedcorr_finds_the_noisy_clients_and_beats_fedavg_under_noise_by_client():
    data = fb.FederatedData("digits", clients=8, holdout=0, noise=fb.ByClient(0.6, 0.5))
    plan = fb.Plan(rounds=5, epochs=3, batch_size=16, lr=0.03, momentum=0.5)
    run = fit(fb.FedCorr(plan, plan, plan), data, "MLP")
    noisy = {name for name, own in run.data["clients"].items() if own["noise_rate"] > 0}
    estimated = torch.load(run.checkpoint("identify"))["state"]["noise"]
    assert 0 < len(noisy) < 8
    assert {name for name, noise in estimated.items() if noise > 0.1} == noisy
    assert run.summary["stages"]["finetune"]["relabelled_accuracy"] > 0.85
    assert run.test_accuracy > fit(fb.FedAvg(replace(plan, rounds=15)), data, "MLP").test_accuracy


def test_fedcorr_falls_back_on_the_least_noisy_client_when_none_looks_clean(monkeypatch, caplog):
    monkeypatch.setattr(
        "fedbeat.methods.baselines.fedcorr.in_upper_component", lambda v: np.ones(len(v), bool)
    )
    run = fit(STAGED["fedcorr"], fb.FederatedData("digits", clients=3), "MLP")
    assert "No client looks clean" in caplog.text
    assert run.summary["finished"]


def test_fedcorr_does_not_flag_a_client_for_being_visited_often(sites, monkeypatch):
    monkeypatch.setattr("fedbeat.methods.baselines.fedcorr.mean_lid", lambda points: 2.0)
    method = fb.FedCorr(identify=fb.Plan(rounds=4, participation=0.5, max_steps=1))
    run = fit(method, fb.FederatedData(**sites), "MLP", stage="identify")
    assert [row["noisy_clients"] for row in run.metrics] == [0] * 4


@pytest.mark.slow
def test_scaffold_gains_on_fedavg_where_clients_drift_apart():
    data = fb.FederatedData("digits", clients=5, split=fb.Dirichlet(0.05), holdout=0)
    plan = fb.Plan(rounds=12, epochs=5, lr=0.05, momentum=0)
    losses = [
        fit(method(plan), data, fb.Blueprint("MLP")).figure("test_loss")
        for method in (fb.FedAvg, fb.SCAFFOLD)
    ]
    assert losses[1] < 0.8 * losses[0]


def test_co_teachers_pick_samples_for_each_other():
    from fedbeat.methods.baselines.co_teaching import Pair

    pair = Pair(fb.Blueprint(torch.nn.Linear, in_features=2, out_features=2, bias=False))
    pair.log, pair.kept_share = lambda *_: None, 0.5
    pair.network.weight.data = torch.tensor([[2.0, 0], [0, 0]])  # The first sample is its easiest.
    pair.peer.weight.data = torch.tensor([[0, 2.0], [0, 0]])
    pair.training_step((torch.eye(2), torch.zeros(2, dtype=torch.long)), 0).backward()
    assert pair.network.weight.grad.tolist() == [[0, -0.5], [0, 0.5]]
    assert pair.peer.weight.grad.tolist() == [[-0.5, 0], [0.5, 0]]
