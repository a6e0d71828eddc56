"""Classes as a `Target` whose labels may be wrong."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.targets.classes import Classes
from fedbeat.targets.target import Derivatives


@dataclass(frozen=True)
class NoisyClasses(Classes):
    """A row's label is its column of T: P(the label given | each true class), [N, C].

    The loss is that through T, and its gradient is the model's belief less the posterior.
    """

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        probabilities = self.probabilities(raw)
        joint = probabilities * labels.T[:, None]
        likelihood = torch.from_numpy(joint.numpy().sum(0)).clamp_(min=1e-30)
        modelled, posterior = probabilities[-self.outputs :], joint[-self.outputs :] / likelihood
        return Derivatives(-likelihood.log(), modelled - posterior, modelled * (1 - modelled))
