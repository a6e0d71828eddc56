"""Each module's loss, against values worked out by hand."""

from math import log

import pytest
import torch
from torch import nn

import fedbeat as fb
from fedbeat.noise.likelihood import forward_corrected_losses

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to `self.log")

T = torch.tensor([[0.6, 0.3, 0.1], [0.0, 0.8, 0.2], [0.5, 0.0, 0.5]])


class KnownHead(nn.Module):
    """Gives T for every input, once the estimator has added its prior of 18 to 1 to 1."""

    def forward(self, features):
        return (T.log() - log(18) * torch.eye(3)).expand(len(features), 3, 3)


def estimator():
    return fb.TransitionEstimator(nn.Identity(), 3, head=KnownHead)


def test_equation_5_reads_the_noisy_label_in_the_row_of_the_pseudo_label():
    noisy, pseudo = torch.tensor([1, 0], dtype=torch.uint8), torch.tensor([0, 2], dtype=torch.uint8)
    loss = estimator().training_step((torch.zeros(2, 3), noisy, pseudo), 0)
    assert loss == pytest.approx(-(log(0.3) + log(0.5)) / 2)


def test_equation_7_applies_t_to_probabilities_the_right_way_round():
    logits = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]).log() + 7
    module = fb.CorrectedClassifier(nn.Identity(), estimator=estimator())
    first, second = 0.5 * 0.3 + 0.25 * 0.8, 0.1 * 0.6 + 0.8 * 0.5
    expected = pytest.approx(-(log(first) + log(second)) / 2, rel=1e-5)
    noisy = torch.tensor([1, 0], dtype=torch.uint8)
    assert module.training_step((logits, noisy), 0) == expected
    assert module.training_step((logits, noisy, T.T[[1, 0]].log()), 0) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_correction_stays_finite_where_half_precision_probabilities_are_zero(dtype):
    logits = torch.tensor([[200.0, 0.0]], dtype=dtype, requires_grad=True)
    loss = forward_corrected_losses(logits, torch.tensor([[0.0, 1.0]]).log())
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (200, [[1, -1]])


def test_fedprox_adds_half_mu_times_the_squared_distance():
    module = fb.NoisyClassifier(nn.Linear(1, 2, bias=False), proximal=0.1)
    module.on_train_start()
    module.network.weight.data += torch.tensor([[3.0], [4.0]])
    loss = module.training_step((torch.zeros(1, 1), torch.tensor([1], dtype=torch.uint8)), 0)
    assert loss.item() == pytest.approx(log(2) + 0.05 * 25)


def test_the_digest_is_the_absolute_error_of_the_logits():
    batch = torch.tensor([[1.0, -2.0]]), torch.tensor([[0.0, 2.0]])
    assert fb.DistillStudent(nn.Identity()).training_step(batch, 0) == 2.5


def test_the_digest_by_kl_softens_both_sides_by_the_temperature():
    student = fb.DistillStudent(nn.Identity(), criterion="kl", temperature=2)
    loss = student.training_step((torch.zeros(1, 2), torch.tensor([[log(9), 0]])), 0)
    assert loss == pytest.approx(4 * (0.75 * log(0.75 / 0.5) + 0.25 * log(0.25 / 0.5)), rel=1e-5)


@pytest.mark.parametrize("head", [fb.DenseHead, fb.LowRankHead])
def test_rows_and_columns_are_those_of_the_whole_matrix(head):
    module = fb.TransitionEstimator(fb.MLP([5], 4), 4, head=head)
    x, label = torch.randn(6, 5), torch.arange(6) % 4
    torch.testing.assert_close(module(x)[0].diag(), torch.full((4,), 0.9))
    for parameter in module.head.parameters():
        nn.init.normal_(parameter, std=0.3)
    matrices = module(x)
    torch.testing.assert_close(matrices.sum(2), torch.ones(6, 4))
    torch.testing.assert_close(module.log_rows(x, label).exp(), matrices[range(6), label])
    torch.testing.assert_close(module.log_columns(x, label).exp(), matrices[range(6), :, label])


def test_the_low_rank_head_for_1000_classes_is_a_500th_of_a_dense_one():
    assert sum(each.numel() for each in fb.LowRankHead(512, 1000).parameters()) < 1.1e6


def test_logit_adjustment_leaves_the_class_shares_unlearnt():
    logits, labels = torch.zeros(4, 2, requires_grad=True), torch.tensor([0, 0, 0, 1])
    fb.LogitAdjustedCrossEntropy([3, 1])(logits, labels).backward()
    assert logits.grad.sum(0).tolist() == pytest.approx([0, 0], abs=0.005)
    wider = torch.randn(4, 3)  # With equal shares, and an output that only public data has.
    even = fb.LogitAdjustedCrossEntropy([2, 2])(wider, labels)
    torch.testing.assert_close(even, torch.nn.functional.cross_entropy(wider, labels))
