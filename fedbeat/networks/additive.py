"""An additive model: a linear model, plus a piecewise linear curve for each of some inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# A curve bends at so many knots, which lie evenly around zero. Beyond them it is flat.
KNOTS, KNOT_SPACING = 33, 0.5


class Additive(nn.Module):
    """A linear model, plus a curve for each of a table's numbers.

    Args:
        input_shape: It is taken from the data.
        num_classes: It is taken from the data.
        slots: The positions of the F inputs that have a curve.

    Attributes:
        curves: What each knot adds to the logits, one curve after another, [F · KNOTS, C].
    """

    slots: Tensor

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, slots: Sequence[int] = (0,)
    ) -> None:
        super().__init__()
        self.curves = nn.Parameter(torch.zeros(len(slots) * KNOTS, num_classes))
        self.linear = nn.Linear(input_shape[0], num_classes)
        self.register_buffer("slots", torch.tensor(slots), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        knots, weights = interpolation_weights(x.index_select(1, self.slots))
        return self.linear(x) + (self.curves[knots] * weights[:, :, None]).sum(1)


def interpolation_weights(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the knots below and above each value, [N, F], and their weights. Both are [N, 2F].

    Knots are counted through all curves. The two weights of a value sum to 1.
    """
    positions = (values.float() / KNOT_SPACING + KNOTS // 2).clamp(0, KNOTS - 1)
    below = positions.long().clamp(0, KNOTS - 2)
    fractions = positions - below
    knots = below + KNOTS * torch.arange(values.shape[1], device=values.device)
    return torch.cat([knots, knots + 1], 1), torch.cat([1 - fractions, fractions], 1)
