"""Label noise whose rate differs by client, as a likelihood with few parameters.

All clients share the pattern of mistakes. A client adds its own *reliability* to the log-odds that
a label is right. That is normal with standard deviation `spread`, and is marginalised on a grid.

`noise` holds the logits of T, [C, C], or one logit for T's whole diagonal, [1].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# A client's reliability is one of these multiples of the spread, with normal probabilities.
GRID = torch.linspace(-3, 3, 13, dtype=torch.float64)


@dataclass(frozen=True)
class ClientLabels:
    """The labels of K clients, concatenated.

    Args:
        labels: [N].
        clients: Each row's client, from 0 to K − 1, [N].
        client_count: K.
        is_counted: False for the rows of a client whose labels are left out, [N].
        is_checked: True for labels that a person has checked, which do not go through T, [N].
    """

    labels: Tensor
    clients: Tensor
    client_count: int
    is_counted: Tensor
    is_checked: Tensor

    def sum_by_client(self, values: Tensor) -> Tensor:
        """Sum [N, M] over each client's counted rows, to [K, M]."""
        totals = values.new_zeros(self.client_count, values.shape[1])
        return totals.index_add(0, self.clients, values * self.is_counted[:, None])


def shared_transition(noise: Tensor, classes: int) -> Tensor:
    """Return the T of a client of average reliability, [C, C]."""
    return (noise if noise.ndim == 2 else noise * torch.eye(classes)).softmax(1)


def chance_of_right_label(noise: Tensor, classes: int) -> Tensor:
    """Return the diagonal of `shared_transition`: [C], or [1] if all entries are equal."""
    if noise.ndim == 2:
        return noise.softmax(1).diagonal()
    return (noise - math.log(classes - 1)).sigmoid()


def log_likelihoods(
    probabilities: Tensor, noise: Tensor, spread: Tensor, rows: ClientLabels
) -> Tensor:
    """Return log P(a client has each reliability, and gives its unchecked labels), [K, grid].

    `probabilities` are those of the true classes, [N, C]. A row's term is the negative of
    `forward_corrected_losses` under the T of that reliability. It is written out here, because
    that function would need columns of [grid, N, C], and this form needs only [N, grid].
    """
    labels = rows.labels[:, None]
    classes = probabilities.shape[1]
    odds, row_sums = _odds_and_row_sums(noise, spread, classes)
    if noise.ndim == 2:
        joint = probabilities * noise.softmax(1).T[rows.labels]
        if_wrong = joint.scatter(1, labels, 0) @ (1 / row_sums).T
        if_right = joint.gather(1, labels) * (odds / row_sums).T[rows.labels]
        likelihood = if_wrong + if_right
    else:
        diagonal = chance_of_right_label(noise, classes)
        label_probability = probabilities.gather(1, labels)
        if_wrong = (1 - label_probability) * (1 - diagonal) / (classes - 1)
        if_right = label_probability * diagonal * odds.T
        likelihood = (if_wrong + if_right) / row_sums.T
    by_row = likelihood.clamp(min=1e-30).log() * ~rows.is_checked[:, None]
    log_prior = (-GRID.square() / 2).log_softmax(0)
    return rows.sum_by_client(by_row) + log_prior


def client_transitions(
    probabilities: Tensor, noise: Tensor, spread: Tensor, rows: ClientLabels
) -> Iterator[Tensor]:
    """Yield the posterior mean of each client's T, given its labels, [C, C] in float32."""
    classes = probabilities.shape[1]
    odds, row_sums = _odds_and_row_sums(noise, spread, classes)
    shared = shared_transition(noise, classes)
    grid_posteriors = log_likelihoods(probabilities, noise, spread, rows).softmax(1)
    for weights in grid_posteriors[:, :, None]:
        diagonal = shared.diagonal() * (weights * odds / row_sums).sum(0)
        mistakes = shared * (weights / row_sums).sum(0)[:, None]
        yield mistakes.diagonal_scatter(diagonal).float()


def negative_log_prior(
    noise: Tensor, classes: int, prior_labels: float, random_share: float
) -> Tensor:
    """Return the loss of `prior_labels` made-up labels in each row of T.

    A `random_share` of them are drawn at random, and the others are right.
    """
    off_diagonal = random_share / classes
    diagonal = 1 - random_share + off_diagonal
    if noise.ndim == 1:  # All rows are alike, and count as one.
        log_row = nn.functional.pad(noise, (0, classes - 1)).log_softmax(0)
        return -prior_labels * (diagonal * log_row[0] + off_diagonal * log_row[1:].sum())
    expected = torch.full((classes, classes), off_diagonal).fill_diagonal_(diagonal)
    return -prior_labels * (expected * noise.log_softmax(1)).sum()


def _odds_and_row_sums(noise: Tensor, spread: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return each reliability's factor on T's diagonal, and the row sums that T then has.

    Their shapes are [grid, 1] and [grid, C or 1].
    """
    odds = (spread * GRID).clamp(-12, 12).exp()[:, None]
    return odds, 1 + (odds - 1) * chance_of_right_label(noise, classes)
