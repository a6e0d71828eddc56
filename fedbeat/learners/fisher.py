"""Fitting a few parameters from sums: L-BFGS, with the Fisher information as its first Hessian."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedbeat.federation.message import Message, Tensors
from fedbeat.learners import lbfgs
from fedbeat.learners.exact import round_total
from fedbeat.learners.learner import Fitter, Query

# Above this number of parameters, clients send only the diagonal of the Fisher information.
MAX_FULL_FISHER = 150
# A fit ends when the expected gain, in nats, is below TOLERANCE + TOLERANCE_PER_ROW × rows.
TOLERANCE, TOLERANCE_PER_ROW = 0.02, 2e-6


@dataclass(frozen=True)
class FisherFit:
    """The search for the likeliest parameters.

    Args:
        parameters: The best so far, whose `loss` is the negative log-likelihood of all rows.
        search: The fields of the L-BFGS search, on all parameters as one vector.
    """

    parameters: Tensors
    loss: float = math.inf
    search: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FisherScoring(Fitter[FisherFit]):
    """Sends parameters, and asks for the sums `loss`, `gradient` and `fisher`, in float64."""

    row_count: int
    negative_log_prior: Callable[[Tensors], Tensor]

    def query(self, state: FisherFit, is_first_of_round: bool) -> Query | None:
        search = self._search(state)
        if search.expected_gain < TOLERANCE + TOLERANCE_PER_ROW * self.row_count:
            return None
        size = len(search.trial)
        fisher_shape = (size, size) if size <= MAX_FULL_FISHER else (size,)
        shapes = {"loss": (), "gradient": (size,), "fisher": fisher_shape}
        like = {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}
        return Query(Message(_unflatten(search.trial, state.parameters)), like)

    def update(self, state: FisherFit, totals: Tensors) -> FisherFit:
        loss, gradient, fisher = (
            round_total(totals[name]) for name in ("loss", "gradient", "fisher")
        )
        search = self._search(state)
        with torch.enable_grad():
            trial = search.trial.clone().requires_grad_()
            prior = self.negative_log_prior(_unflatten(trial, state.parameters))
            gradient += torch.autograd.grad(prior, trial)[0]
        search, is_better = lbfgs.record_trial(
            search, float(loss + prior.detach()), gradient, _no_penalty
        )
        if is_better:
            state = FisherFit(_unflatten(search.trial, state.parameters), float(loss))
            search = lbfgs.plan_step(search, _no_penalty, partial(_solve, fisher), max_step=2.0)
        return replace(state, search=vars(search))

    @staticmethod
    def _search(state: FisherFit) -> lbfgs.Search:
        start = torch.cat([part.flatten() for part in state.parameters.values()]).double()
        return lbfgs.Search(**state.search) if state.search else lbfgs.Search(start)


def _unflatten(point: Tensor, like: Tensors) -> dict[str, Tensor]:
    parts = point.split([part.numel() for part in like.values()])
    return {name: part.view_as(like[name]).clone() for name, part in zip(like, parts, strict=True)}


def _solve(fisher: Tensor, gradient: Tensor) -> Tensor:
    """Divide by the Fisher information, with 1 added for the prior."""
    if fisher.ndim == 1:
        return gradient / (fisher + 1)
    return torch.linalg.solve(fisher + torch.eye(len(fisher)), gradient)


def _no_penalty(point: Tensor) -> tuple[float, Tensor]:
    return 0.0, torch.zeros_like(point)
