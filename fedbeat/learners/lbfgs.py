"""L-BFGS, one evaluation at a time, since each evaluation is an exchange with the clients.

The objective is a loss that clients sum, plus a penalty that the server knows. The search remembers
the loss alone, so that all it has learnt of the curvature still holds under another penalty.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

# The history is cut to about so many numbers, but keeps from 3 to 20 steps.
MAX_REMEMBERED = 2**24
# A step is taken if it gains this share of what its slope promised.
SUFFICIENT_DECREASE = 1e-4


class Penalty(Protocol):
    def __call__(self, point: Tensor) -> tuple[float, Tensor]:
        """Return the penalty at a point, and its gradient."""


@dataclass(frozen=True)
class Search:
    """The state of a minimisation. All tensors have the shape of the point.

    Args:
        trial: The point to evaluate next.
        point: The best point so far, with its `loss` and `gradient`. None before the first.
        steps: The recent changes of the point, and `gradient_changes` those of the gradient.
        expected_gain: By how much the step to `trial` should lower the objective.
    """

    trial: Tensor
    point: Tensor | None = None
    loss: float = 0.0
    gradient: Tensor | None = None
    steps: list[Tensor] = field(default_factory=list)
    gradient_changes: list[Tensor] = field(default_factory=list)
    expected_gain: float = float("inf")


def record_trial(
    search: Search, loss: float, gradient: Tensor, penalty: Penalty
) -> tuple[Search, bool]:
    """Take in the loss and its gradient at the trial point, and tell whether that is the new best.

    If it is not, the next trial is a shorter step in the same direction. If it is, `plan_step`
    must choose the next trial.
    """
    if search.point is None or search.gradient is None:
        return replace(search, point=search.trial, loss=loss, gradient=gradient), True
    step, slope = search.trial - search.point, -2 * search.expected_gain
    rise = loss + penalty(search.trial)[0] - search.loss - penalty(search.point)[0]
    if not rise <= SUFFICIENT_DECREASE * slope:
        to_minimum = -slope / (2 * (rise - slope))  # Of the parabola through what is known.
        share = min(max(to_minimum, 0.1), 0.5) if rise < float("inf") else 0.1
        trial = search.point + share * step
        return replace(search, trial=trial, expected_gain=share * search.expected_gain), False
    kept = max(3, min(20, MAX_REMEMBERED // (2 * step.numel())))
    steps = [*search.steps, step][-kept:]
    changes = [*search.gradient_changes, gradient - search.gradient][-kept:]
    return Search(search.trial, search.trial, loss, gradient, steps, changes), True


def plan_step(
    search: Search, penalty: Penalty, precondition: Callable[[Tensor], Tensor], max_step: float
) -> Search:
    """Choose the next trial point by the two-loop recursion.

    Args:
        precondition: Multiplies by a guess at the inverse Hessian of loss and penalty together.
        max_step: The most that any coordinate may move.
    """
    assert search.point is not None and search.gradient is not None
    pull = penalty(search.point)[1]
    gradient, history = search.gradient + pull, []
    for step, change in zip(search.steps, search.gradient_changes, strict=True):
        change = change + pull - penalty(search.point - step)[1]
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))

    direction, shares = gradient.clone(), []
    for step, change, curvature in reversed(history):
        shares.append(_dot(step, direction) / curvature)
        direction.sub_(change, alpha=shares[-1])
    direction = precondition(direction)
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / _dot(change, precondition(change))
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - _dot(change, direction) / curvature)

    direction *= min(1, max_step / max(float(direction.abs().max()), 1e-30))
    gain = _dot(gradient, direction) / 2
    return replace(search, trial=search.point - direction, expected_gain=gain)


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.flatten(), second.flatten()))
