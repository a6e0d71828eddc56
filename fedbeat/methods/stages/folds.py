"""What the stages of `Auto` share: cross-validation in one go, and descent on summed gradients.

Every client gives each of its training samples to one fold. A model is fitted without each fold,
all in the same exchanges, so every sample has a prediction from a model that never saw it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.federation.client import Client

FOLDS = 5


@dataclass(frozen=True)
class Rows:
    """A client's training samples on the CPU: inputs as a network takes them, labels and folds."""

    x: Tensor
    labels: Tensor
    folds: Tensor

    @classmethod
    def of(cls, client: Client) -> "Rows":
        def make() -> "Rows":
            x = client.description.prepare(client.train.inputs.take(client.train.rows))
            return cls(x, client.train.labels, client.folds(FOLDS))

        return client.cached("rows", make)

    def out_of_fold(self, outputs: Tensor) -> Tensor:
        """[N, C], from each fold's model's outputs, [N, folds, C]."""
        return outputs[torch.arange(len(outputs)), self.folds]


def minimise(
    loss_and_gradient: Callable[[Tensor], tuple[float, Tensor]],
    start: Tensor,
    steps: int,
    tolerance: float,
) -> Tensor:
    """L-BFGS, until a step gains less than `tolerance`. Each evaluation is one exchange."""
    point = start.detach().clone().contiguous()
    optimizer = torch.optim.LBFGS(
        [point],
        1,
        steps,
        tolerance_change=tolerance,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> float:
        loss, gradient = loss_and_gradient(point)
        point.grad = gradient.to(point).contiguous()
        return loss

    optimizer.step(evaluate)
    return point.detach()
