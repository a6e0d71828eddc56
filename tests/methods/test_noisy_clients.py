"""FedNoRo and FedELC, and the stages that they share."""

from math import exp, inf, log

import pytest
import torch
from torch import nn

import fedbeat as fb
from fedbeat.methods.baselines.fedelc import LabelLearner
from fedbeat.methods.baselines.fednoro import DistilledClassifier
from fedbeat.methods.baselines.noisy_clients import distance_discounts, scale_class_losses
from tests.runs import Wiretap, assert_same_weights, fit, weights

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")

PLAN = fb.Plan(rounds=3, epochs=2, optimizer="Adam", lr=0.01)
NOISY = fb.FederatedData("digits", clients=5, noise=fb.Symmetric(0.6, clients=[1, 3]))


def test_class_losses_are_scaled_over_the_clients_that_have_the_class():
    losses = torch.tensor([[1.0, 0, 2, 0], [3, 4, 2, 0], [2, 6, 0, 0]])
    expected = [[0, 0, 0, 0], [1, 0, 0, 0], [0.5, 1, 0, 0]]
    assert scale_class_losses(losses, losses > 0).tolist() == expected


def test_a_noisy_client_is_discounted_by_its_distance_to_the_nearest_clean_one():
    def model(weight, bias, steps=0):
        return {"w": torch.tensor(weight), "b": torch.tensor(bias), "steps": torch.tensor(steps)}

    models = {"a": model([0.0, 0], 0.0), "b": model([9.0, 9], 0.0)}
    models |= {"near b": model([9.0, 7], 0.0, 50), "near a": model([-3.0, 4], 3.0)}
    expected = {"a": 1, "b": 1, "near b": exp(-2 / 8), "near a": exp(-1)}  # 8 is 5 + 3.
    assert distance_discounts(models, ["a", "b"]) == pytest.approx(expected)
    assert set(distance_discounts(models, ["away"]).values()) == {1}


def test_fednoro_mixes_the_teacher_with_the_label_over_the_classes_that_a_client_has():
    module = DistilledClassifier(nn.Identity())
    module.teacher_weight = 0.8
    logits = torch.tensor([[log(6), 0, 5]], requires_grad=True)
    log_shares = torch.tensor([[log(0.25), log(0.75), -inf]])  # The prediction is 2/3, 1/3.
    teacher = torch.tensor([[0.5, 0.25, 0.25]])
    loss = module.training_step((logits, torch.tensor([1]), log_shares, teacher), 0)
    divergence = 0.5 * log(0.75) + 0.25 * log(0.75) + 0.25 * log(0.25)
    assert loss.item() == pytest.approx(0.8 * divergence + 0.2 * log(3))
    loss.backward()
    assert logits.grad[0].tolist() == pytest.approx([0.2 * 2 / 3, -0.2 * 2 / 3, 0])


def test_fednoros_teacher_gains_weight_along_a_gaussian():
    method = fb.FedNoRo(train=fb.Plan(rounds=8), ramp=0.5)
    _, stage = method.stages(fb.Description("image", [1, 8, 8], "ab", {"a": 9}), None)
    expected = [0.8 * exp(-5), 0.8 * exp(-5 / 4), 0.8, 0.8]
    assert [stage.teacher_weight(round) for round in (1, 3, 5, 8)] == pytest.approx(expected)


def test_fedelc_moves_a_soft_label_down_the_gradient_of_its_loss():
    module = LabelLearner(nn.Identity(), alpha=0.5, beta=0.2, label_lr=10)
    module.label_logits = torch.tensor([[7, 7], [log(3), 0]])  # The second is 0.75, 0.25.
    prediction = torch.tensor([[0.2, 0.8]])
    loss = module.training_step((prediction.log(), torch.tensor([0]), torch.tensor([1])), 0)
    divergence = 0.2 * log(0.2 / 0.75) + 0.8 * log(0.8 / 0.25)
    entropy = -0.2 * log(0.2) - 0.8 * log(0.8)
    assert loss.item() == pytest.approx((divergence + 0.2 * entropy) / 2 - 0.5 * log(0.75))
    step = 10 * ((0.75 - 0.2) / 2 + 0.5 * (0.75 - 1))
    torch.testing.assert_close(module.label_logits, torch.tensor([[7, 7], [log(3) - step, step]]))


@pytest.mark.parametrize("kind", [fb.FedNoRo, fb.FedELC])
def test_the_noisy_clients_are_found_and_any_number_of_workers_agree(kind):
    run = fit(kind(PLAN, PLAN, keep_best=True), NOISY, "MLP")
    assert sorted(torch.load(run.checkpoint("warmup"))["state"]["clean_clients"]) == ["0", "2", "4"]
    assert run.figure("chosen_round") in (1, 2, 3)
    assert run.test_accuracy > 0.9
    if kind is fb.FedELC:
        assert run.figure("relabelled_accuracy") > 0.5  # As given, 40% are right.
    spread = fit(kind(PLAN, PLAN, keep_best=True), NOISY, "MLP", trainer={"devices": 2})
    assert_same_weights(run, spread)


def test_the_farthest_noisy_client_counts_for_its_size_over_e():
    data = fb.FederatedData("digits", clients=2, holdout=0, noise=fb.Symmetric(0.8, clients=[1]))
    tap = Wiretap()
    run = fit(fb.FedNoRo(PLAN, fb.Plan(rounds=1)), data, "MLP", [tap])
    sent = {c: r.tensors for *step, c, _, r in tap.messages if step == ["train", "train"]}
    name, share = "network.head.bias", 718 / exp(1) / (719 + 718 / exp(1))
    expected = sent["0"][name].lerp(sent["1"][name], share)
    torch.testing.assert_close(weights(run)["train/final.ckpt", name], expected)


def test_an_option_that_single_replies_cannot_take_is_refused_before_training():
    with pytest.raises(fb.UserError, match="warmup merges single replies"):
        fit(fb.FedNoRo(), NOISY, "MLP", trainer={"compress": "int8"})
