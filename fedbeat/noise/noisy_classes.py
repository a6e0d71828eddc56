"""Classes as a `Target` whose labels may be wrong, or are beliefs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.targets.classes import Classes, sum_over_classes
from fedbeat.targets.target import Derivatives

# Beliefs are summed as whole numbers, which add up to the same bits in any order.
UNITS_PER_ROW = 1024


@dataclass(frozen=True)
class NoisyClasses(Classes):
    """Classes whose `labels` are each row's column of T, [N, C], in place of a class number.

    It gives what `forward_corrected_losses` and `forward_corrected_gradient` do, but for many
    models at once, and with sums whose rounding does not depend on a row's place in the batch.
    """

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        probabilities = self.probabilities(raw)
        joint = probabilities * labels.T[:, None]
        likelihood = sum_over_classes(joint).clamp_(min=1e-30)
        predicted = probabilities[-self.outputs :]
        posterior = joint[-self.outputs :] / likelihood
        return Derivatives(-likelihood.log(), predicted - posterior, predicted * (1 - predicted))


@dataclass(frozen=True)
class BelievedClasses(Classes):
    """Classes whose `labels` are each row's belief times its weight, [N, C]."""

    def label_sums(self, labels: Tensor) -> Tensor:
        in_units = (labels.view(-1, self.count) * UNITS_PER_ROW).round()
        return in_units.sum(0, dtype=torch.float64).long()

    def baseline(self, label_sums: Tensor) -> Tensor:
        return super().baseline(label_sums / UNITS_PER_ROW)

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        probabilities, beliefs = self.probabilities(raw), labels.T[:, None].contiguous()
        loss = -sum_over_classes(beliefs * probabilities.clamp(min=1e-30).log())
        predicted = probabilities[-self.outputs :]
        weighted = sum_over_classes(beliefs) * predicted
        return Derivatives(loss, weighted - beliefs[-self.outputs :], weighted * (1 - predicted))
