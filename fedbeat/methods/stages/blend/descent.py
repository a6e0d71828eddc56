"""L-BFGS on the server, where each evaluation is one exchange."""

from collections.abc import Callable

import torch
from torch import Tensor

# Its history is cut to hold about so many numbers.
MOST_REMEMBERED = 2**26


def minimise(
    loss_and_gradient: Callable[[Tensor], tuple[float, Tensor]],
    start: Tensor,
    steps: int,
    tolerance: float,
) -> Tensor:
    """Until a step gains less than `tolerance`."""
    point = start.detach().clone().contiguous()
    optimizer = torch.optim.LBFGS(
        [point],
        1,
        steps,
        tolerance_change=tolerance,
        history_size=max(3, min(20, MOST_REMEMBERED // (2 * point.numel()))),
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> float:
        loss, gradient = loss_and_gradient(point)
        point.grad = gradient.to(point).contiguous()
        return loss

    optimizer.step(evaluate)
    return point.detach()
