"""Classes as a `Target` whose labels may be wrong."""

from dataclasses import dataclass

from torch import Tensor

from fedbeat.targets.classes import Classes, sum_over_classes
from fedbeat.targets.target import Derivatives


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
