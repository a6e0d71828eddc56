"""The mathematics of the second model, against autograd and by definition."""

import pytest
import torch

from fedbeat.noise import beliefs, conditions
from fedbeat.noise.beliefs import FirstModelOutputs
from fedbeat.noise.conditions import Condition
from fedbeat.noise.noisy_classes import BelievedClasses


def outputs_and_truth(classes, rows=30):
    torch.manual_seed(0)
    labels, truth = torch.randint(classes, (2, rows))
    return FirstModelOutputs(torch.randn(rows, classes), -torch.rand(rows, classes), labels), truth


@pytest.mark.parametrize("classes", [2, 13, 101])
def test_the_sums_are_the_loss_and_its_derivatives(classes, monkeypatch):
    monkeypatch.setattr(beliefs, "MAX_FEATURE_VALUES", 5000)
    first, truth = outputs_and_truth(classes)
    holds, weights = torch.rand(30, 1) < 0.5, torch.randn(beliefs.weight_count(classes, 1)).double()

    def loss(weights):
        logits = first.log_prior + first.adjustments(holds, weights)
        return torch.nn.functional.cross_entropy(logits, truth, reduction="sum")

    sums, hessian = (
        first.statistics(holds, truth, weights, True),
        torch.func.hessian(loss)(weights),
    )
    expected = {
        "loss": loss(weights),
        "gradient": torch.func.grad(loss)(weights),
        "fisher": hessian,
    }
    torch.testing.assert_close(sums, expected)
    diagonal = first.statistics(holds, truth, weights, False)["fisher"]
    torch.testing.assert_close(diagonal, hessian.diagonal())


def test_an_offset_multiplies_the_odds_that_the_label_is_right():
    first, truth = outputs_and_truth(3)
    adjustments = torch.randn(30, 3).double()
    expected = [
        first.log_beliefs(adjustments, offset)[range(30), truth] for offset in beliefs.OFFSETS
    ]
    found = first.offset_log_likelihoods(adjustments, truth)
    torch.testing.assert_close(found, torch.stack(expected, 1))


def test_the_best_condition_is_the_one_with_more_mistakes_and_enough_rows():
    is_right = torch.arange(100) >= 30
    holds = torch.stack([torch.arange(100) < 9, torch.arange(100) >= 40, torch.ones(100)], 1)
    sums = holds.double().T @ conditions.score_terms(torch.full((100,), 0.75), is_right)
    best = conditions.best_condition([Condition(0), Condition(1)], sums)
    assert best == Condition(1, is_true=False)
    assert conditions.best_condition([Condition(0)], sums[[0, 2]]) is None


@pytest.mark.parametrize("classes", [2, 3])
def test_the_loss_on_weighted_beliefs_is_cross_entropy(classes):
    target, torch_loss = BelievedClasses(classes), torch.nn.functional.cross_entropy
    raw = torch.randn(target.outputs, 1, 8, requires_grad=True)
    weighted = torch.randn(8, classes).softmax(1) * torch.rand(8, 1)
    losses = torch_loss(target.network_outputs(raw[:, 0].T), weighted, reduction="none")
    derivatives = target.derivatives(raw.detach(), weighted)
    torch.testing.assert_close(derivatives.loss[0], losses)
    torch.testing.assert_close(derivatives.gradient, torch.autograd.grad(losses.sum(), raw)[0])
