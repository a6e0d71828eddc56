"""Label noise whose rate differs by client, as a likelihood with few parameters.

All clients share the pattern of mistakes. A client adds its own *reliability* to the log-odds that
a label is right. That is normal with the deviation `spread`, and is summed out on a grid.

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
    """The labels of K clients, end to end.

    Args:
        labels: [N].
        clients: Each row's client, from 0 to K − 1, [N].
        client_count: K.
        is_counted: False for the rows of a client whose labels are left out, [N].
        is_trusted: True for labels that a person has checked, which do not go through T, [N].
    """

    labels: Tensor
    clients: Tensor
    client_count: int
    is_counted: Tensor
    is_trusted: Tensor

    def sum_by_client(self, values: Tensor) -> Tensor:
        """Sum [N, M] over each client's counted rows, to [K, M]."""
        totals = values.new_zeros(self.client_count, values.shape[1])
        return totals.index_add(0, self.clients, values * self.is_counted[:, None])


def shared_transition(noise: Tensor, classes: int) -> Tensor:
    """Return the T of a client of average reliability, [C, C]."""
    return (noise if noise.ndim == 2 else noise * torch.eye(classes)).softmax(1)


def chance_of_right_label(noise: Tensor, classes: int) -> Tensor:
    """Return the diagonal of `shared_transition`: [C], or [1] if it is all alike."""
    if noise.ndim == 2:
        return noise.softmax(1).diagonal()
    return (noise - math.log(classes - 1)).sigmoid()


def log_likelihoods(
    probabilities: Tensor, noise: Tensor, spread: Tensor, given: ClientLabels
) -> Tensor:
    """Return log P(a client has a reliability on the grid, and gives its unchecked labels), [K, grid].

    `probabilities` are those of the true classes, [N, C].
    """
    labels, classes = given.labels[:, None], probabilities.shape[1]
    odds, row_sums = _odds_and_row_sums(noise, spread, classes)
    if noise.ndim == 2:
        joint = probabilities * noise.softmax(1).T[given.labels]
        if_wrong = joint.scatter(1, labels, 0) @ (1 / row_sums).T
        likelihood = if_wrong + joint.gather(1, labels) * (odds / row_sums).T[given.labels]
    else:
        right, of_label = chance_of_right_label(noise, classes), probabilities.gather(1, labels)
        if_wrong = (1 - of_label) * (1 - right) / (classes - 1)
        likelihood = (if_wrong + of_label * right * odds.T) / row_sums.T
    by_row = likelihood.clamp(min=1e-30).log() * ~given.is_trusted[:, None]
    return given.sum_by_client(by_row) + (-GRID.square() / 2).log_softmax(0)


def client_transitions(
    probabilities: Tensor, noise: Tensor, spread: Tensor, given: ClientLabels
) -> Iterator[Tensor]:
    """Yield the T to expect of each client, given its labels, [C, C] in float32."""
    classes = probabilities.shape[1]
    odds, row_sums = _odds_and_row_sums(noise, spread, classes)
    shared = shared_transition(noise, classes)
    for chances in log_likelihoods(probabilities, noise, spread, given).softmax(1)[:, :, None]:
        right = shared.diagonal() * (chances * odds / row_sums).sum(0)
        yield (shared * (chances / row_sums).sum(0)[:, None]).diagonal_scatter(right).float()


def prior_cost(noise: Tensor, classes: int, labels: float, random_share: float) -> Tensor:
    """Return the loss of so many made-up labels in each row of T, of which a share are random."""
    each_wrong = random_share / classes
    right = 1 - random_share + each_wrong
    if noise.ndim == 1:  # All rows are alike, and count as one.
        row = nn.functional.pad(noise, (0, classes - 1)).log_softmax(0)
        return -labels * (right * row[0] + each_wrong * row[1:].sum())
    expected = torch.full((classes, classes), each_wrong).fill_diagonal_(right)
    return -labels * (expected * noise.log_softmax(1)).sum()


def _odds_and_row_sums(noise: Tensor, spread: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return for each reliability the factor on T's diagonal, [grid, 1], and then the sums of
    T's rows, [grid, C or 1].
    """
    odds = (spread * GRID).clamp(-12, 12).exp()[:, None]
    return odds, 1 + (odds - 1) * chance_of_right_label(noise, classes)
