"""The plain functions of `fedbeat.noise`, and the faster forms that must agree with them."""

from math import log

import pytest
import torch
from torch.testing import assert_close

from fedbeat.learners import calibration
from fedbeat.noise import by_client
from fedbeat.noise.likelihood import (
    forward_corrected_gradient,
    forward_corrected_losses,
    posterior,
    select_log_columns,
    sharpened_loss,
    sharpened_posterior,
)
from fedbeat.noise.noisy_classes import NoisyClasses
from fedbeat.noise.private_counts import (
    count_by_class_and_confidence,
    has_evidence_of_noise,
    shrink_counts,
)
from fedbeat.noise.transition import confusion_counts
from fedbeat.targets.classes import Classes


def random_rows(classes, rows=40):
    """Logits, labels and a T."""
    random = torch.Generator().manual_seed(classes)
    logits = torch.randn(rows, classes, generator=random)
    transition = torch.randn(classes, classes, generator=random).softmax(1)
    return logits, torch.randint(classes, (rows,), generator=random), transition


def test_a_label_goes_through_t_unless_it_was_checked():
    transition, labels = torch.tensor([[0.7, 0.3], [0.1, 0.9]]), torch.tensor([1, 1])
    logits = torch.tensor([[0.8, 0.2]] * 2).log()
    log_columns = select_log_columns(transition, labels, torch.tensor([False, True]))
    losses = forward_corrected_losses(logits, log_columns)
    assert losses.tolist() == pytest.approx([-log(0.8 * 0.3 + 0.2 * 0.9), -log(0.2)])
    assert posterior(logits, log_columns)[:, 0].tolist() == pytest.approx([0.24 / 0.42, 0])


def test_the_gradient_through_t_is_that_of_the_loss():
    logits, labels, transition = random_rows(4)
    log_columns = select_log_columns(transition, labels)
    forward_corrected_losses(logits.requires_grad_(), log_columns).sum().backward()
    assert_close(forward_corrected_gradient(logits, log_columns), logits.grad)


def test_the_sharpened_loss_moves_each_row_towards_its_sharpened_posterior():
    logits, labels, transition = random_rows(4)
    log_columns = select_log_columns(transition, labels)
    sharpened_loss(logits.requires_grad_(), log_columns, 2.5).backward()
    target = sharpened_posterior(logits, log_columns, 2.5)
    assert_close(logits.grad * len(labels), logits.softmax(1) - target)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_a_target_gives_the_plain_loss_and_gradient(classes, is_noisy):
    logits, labels, transition = random_rows(classes)
    log_columns = select_log_columns(transition if is_noisy else torch.eye(classes), labels)
    target = NoisyClasses(classes) if is_noisy else Classes(classes)
    raw = logits.diff() if classes == 2 else logits
    loss, gradient, _ = target.derivatives(
        raw.T[:, None], log_columns.exp() if is_noisy else labels
    )
    assert_close(loss[0], forward_corrected_losses(logits, log_columns))
    expected = forward_corrected_gradient(logits, log_columns)[:, -target.outputs :]
    assert_close(gradient[:, 0].T, expected)


@pytest.mark.parametrize("is_full", [False, True])
def test_each_clients_likelihood_is_the_plain_loss_under_each_reliability(is_full):
    logits, labels, transition = random_rows(3)
    logits, clients, is_checked = logits.double(), torch.arange(40) % 2, torch.arange(40) < 7
    noise = (transition.log() if is_full else torch.tensor([1.5])).double()
    rows = by_client.ClientLabels(labels, clients, 2, torch.ones(40, dtype=torch.bool), is_checked)
    actual = by_client.log_likelihoods(logits.softmax(1), noise, torch.tensor([0.5]), rows)
    log_prior = (-(by_client.GRID**2) / 2).log_softmax(0)
    for index, reliability in enumerate(0.5 * by_client.GRID):
        shifted = by_client.shared_transition(noise, 3).log() + reliability * torch.eye(3)
        losses = forward_corrected_losses(logits, select_log_columns(shifted.softmax(1), labels))
        expected = log_prior[index] - clients.bincount(losses * ~is_checked)
        assert_close(actual[:, index], expected, rtol=1e-6, atol=1e-6)


def test_private_counts_begin_with_the_plain_ones_and_hold_each_row_twice():
    logits, labels, _ = random_rows(3)
    counts = count_by_class_and_confidence(logits, labels, torch.ones(40))
    assert_close(counts[:9].view(3, 3), confusion_counts(logits, labels))
    assert counts[9:].view(-1, 2).sum(0)[1] == (logits.argmax(1) == labels).sum()
    assert counts.sum() == 80


@pytest.mark.parametrize(("noise_std", "expected"), [(7, True), (8, False)])
def test_evidence_is_a_disputed_share_above_15_percent_by_two_deviations(noise_std, expected):
    by_confidence = torch.tensor([[0.0, 300.0], [30.0, 70.0]])
    assert has_evidence_of_noise(by_confidence, noise_std) == expected


def test_mistakes_are_evened_out_as_far_as_noise_explains_them():
    counts = torch.tensor([[50.0, 14, 6], [11, 50, 9], [0, 0, 50]])
    assert shrink_counts(counts, 2).tolist() == [[50, 13, 7], [10, 50, 10], [0, 0, 50]]


def test_calibration_finds_the_temperature_of_logits_that_are_twice_too_large():
    logits, labels = torch.tensor([[2 * log(3), 0]] * 400), (torch.arange(400) % 4 == 0).long()
    losses = calibration.calibration_losses(logits, labels, torch.full((400, 2), 0.5))
    assert calibration.choose_temperature_and_doubt(losses) == pytest.approx((2, 0))
    gap_sums = calibration.confidence_gaps(logits, labels).sum(1)
    assert calibration.choose_private_temperature(gap_sums, 1.0) == pytest.approx(2)
