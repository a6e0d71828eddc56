"""The second model: what a row's true class is, given its label and a first model's opinion.

It is a multinomial logistic regression, fitted on checked rows alone. It starts from the posterior
of the first model and its T, and learns how far to rely on the label, on that model and on that T,
and which label stands for which class. Under each condition on the input it learns those again.
Its prediction for a row is called the row's *belief*.

Rows are drawn by their inputs and labels, which this model is given. So the fit needs no weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# Each weight has a standard normal prior, so these scales of its feature are the prior's deviation.
GENERAL_SCALES = torch.tensor([2.0, 0.5, 0.5, 2.0])
CONDITION_SCALES = torch.tensor([2.0, 1.0])
BIAS_SCALE, TABLE_SCALE, CONDITION_TABLE_SCALE = 0.4, 0.6, 1.5
# With up to 12 classes, each pair of label and class has a weight. With up to 100, each class has.
MAX_CLASSES_FOR_PAIRS, MAX_CLASSES_FOR_OWN_WEIGHTS = 12, 100
# The first model and its T rule nothing out.
MIN_LOG_PROBABILITY, MIN_LOG_COLUMN = -12.0, -8.0
MAX_FEATURE_VALUES = 2**22

# The *trust* is the factor on all that the second model adds to the first one's log posterior.
TRUSTS = torch.linspace(0, 1, 11, dtype=torch.float64)
# A client adds its own offset to the log-odds that a label is right. The offsets are normal with
# one of the `SPREADS` as their deviation, and are marginalised on a grid.
OFFSETS = torch.linspace(-8, 8, 33, dtype=torch.float64)
SPREADS = torch.tensor([0.01, 0.5, 1.0, 2.0, 4.0], dtype=torch.float64)


@dataclass(frozen=True)
class FirstModelOutputs:
    """What the second model is given of N rows.

    Args:
        logits: The first model's, which has not seen any of these rows' verdicts, [N, C].
        log_columns: log T[:, label], by the first model's T, [N, C].
        labels: As first given, [N].
    """

    logits: Tensor
    log_columns: Tensor
    labels: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "FirstModelOutputs":
        return FirstModelOutputs(self.logits[rows], self.log_columns[rows], self.labels[rows])

    @cached_property
    def log_probabilities(self) -> Tensor:
        return self.logits.double().log_softmax(1).clamp(min=MIN_LOG_PROBABILITY)

    @cached_property
    def log_prior(self) -> Tensor:
        """The logits of the first model's posterior, [N, C]."""
        return self.log_probabilities + self.log_columns.clamp(min=MIN_LOG_COLUMN)

    def features(self, holds: Tensor) -> Tensor:
        """Return the features of each row and class, [N, C, P], given which conditions hold."""
        classes = self.logits.shape[1]
        is_label, log_probabilities = one_hot(self.labels, classes).double(), self.log_probabilities
        parts = (
            is_label,
            log_probabilities,
            self.log_prior - log_probabilities,
            log_probabilities.exp(),
        )
        general = torch.stack(parts, 2)
        general -= general.mean(1, keepdim=True)
        bias = table = general[:, :, :0]
        if classes <= MAX_CLASSES_FOR_OWN_WEIGHTS:
            bias = torch.eye(classes).double().expand(len(is_label), -1, -1)
            table = bias * is_label[:, None]
        if classes <= MAX_CLASSES_FOR_PAIRS:
            table = torch.cat(
                [table, (bias[:, :, None] * is_label[:, None, :, None]).flatten(2)], 2
            )
        conditional = [general[:, :, :2] * CONDITION_SCALES, table * CONDITION_TABLE_SCALE]
        return torch.cat(
            [
                general * GENERAL_SCALES,
                bias * BIAS_SCALE,
                table * TABLE_SCALE,
                *(part * held[:, None, None] for held in holds.T for part in conditional),
            ],
            2,
        )

    def adjustments(self, holds: Tensor, weights: Tensor) -> Tensor:
        """Return what the second model adds to `log_prior`, [N, C]."""
        parts = (self[rows].features(holds[rows]) @ weights for rows in self._chunks(weights))
        return torch.cat([self.log_prior[:0], *parts])

    def statistics(
        self, holds: Tensor, truth: Tensor, weights: Tensor, is_full: bool
    ) -> dict[str, Tensor]:
        """Return the loss of the true classes, [N], its gradient, and its Hessian or diagonal."""
        loss, gradient = weights.new_zeros(()), torch.zeros_like(weights)
        hessian = weights.new_zeros(len(weights), len(weights)) if is_full else gradient.clone()
        for rows in self._chunks(weights):
            features = self[rows].features(holds[rows])
            log_beliefs = (self.log_prior[rows] + features @ weights).log_softmax(1)
            beliefs, true = log_beliefs.exp()[:, :, None], truth[rows]
            centred = features - (beliefs * features).sum(1, keepdim=True)
            loss -= log_beliefs[range(len(true)), true].sum()
            gradient -= centred[range(len(true)), true].sum(0)
            roots = (centred * beliefs.sqrt()).flatten(0, 1)
            hessian += roots.T @ roots if is_full else roots.square().sum(0)
        return {"loss": loss, "gradient": gradient, "fisher": hessian}

    def offset_log_likelihoods(self, adjustments: Tensor, truth: Tensor) -> Tensor:
        """Return the log-probability of each row's true class under each offset, [N, offsets]."""
        log_beliefs = (self.log_prior + adjustments).log_softmax(1)
        label_beliefs = log_beliefs.gather(1, self.labels[:, None]).exp()
        shifted = log_beliefs.gather(1, truth[:, None]) + (truth == self.labels)[:, None] * OFFSETS
        return shifted - (label_beliefs * OFFSETS.expm1()).log1p()

    def log_beliefs(self, adjustments: Tensor, offset: float) -> Tensor:
        """Return the logarithms of one client's beliefs, [N, C]."""
        is_label = one_hot(self.labels, self.logits.shape[1])
        return (self.log_prior + adjustments + offset * is_label).log_softmax(1)

    def _chunks(self, weights: Tensor) -> Iterator[slice]:
        size = max(MAX_FEATURE_VALUES // (self.logits.shape[1] * len(weights)), 1)
        return (slice(start, start + size) for start in range(0, len(self.labels), size))


def weight_count(classes: int, conditions: int) -> int:
    """Return the number of the second model's weights, P."""
    zeros = torch.zeros(1, classes)
    one_row = FirstModelOutputs(zeros, zeros, torch.zeros(1, dtype=torch.long))
    return one_row.features(torch.zeros(1, conditions)).shape[2]


def offset_log_prior(spreads: Tensor) -> Tensor:
    """Return the log-probability of each offset under each spread, [spreads, offsets]."""
    return (-(OFFSETS / spreads[:, None]).square() / 2).log_softmax(1)


def client_offset(log_likelihoods: Tensor, spread: float) -> float:
    """Return the posterior mean of a client's offset, from its `offset_log_likelihoods`."""
    log_prior = offset_log_prior(torch.tensor([spread]))[0]
    return float((log_likelihoods.sum(0) + log_prior).softmax(0) @ OFFSETS)


def apply_verdicts(beliefs: Tensor, labels: Tensor, is_checked: Tensor) -> Tensor:
    """Return the beliefs, [N, C], with certainty in each label that a person has checked."""
    certain = one_hot(labels, beliefs.shape[1]).to(beliefs)
    return torch.where(is_checked[:, None], certain, beliefs)


def training_weights(beliefs: Tensor, is_checked: Tensor) -> Tensor:
    """Return what each of a client's rows counts for in training, from 0 to 1, [N].

    A belief is partly the first model's own opinion, so the less sure it is, the less it teaches.
    The less sure all beliefs are, the more the checked rows count beside them.
    """
    agreement, chance = beliefs.square().sum(1), 1 / beliefs.shape[1]
    mean_certainty = (agreement.mean() - chance) / (1 - chance)
    return torch.where(is_checked, 1, agreement * mean_certainty)
