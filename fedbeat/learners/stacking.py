"""Stacking: weighing and calibrating the learners on their out-of-fold predictions.

The logits are the learners' logits times their weights, plus a bias. A label is drawn from those,
or from those through T. A *stack* is a dict of these few parameters:

weights        [learners].
bias           [C].
noise, spread  If labels go wrong. See `noise/by_client.py`.
own_shares     If each client has class shares of its own: how far they apply, [1].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Message, Tensors
from fedbeat.learners import lbfgs
from fedbeat.learners.exact import round_total
from fedbeat.learners.learner import Fitter, Query
from fedbeat.noise import by_client
from fedbeat.noise.by_client import ClientLabels

# The pull of the learners' weights towards each other.
WEIGHT_PULL = 10.0
# Each row of T is fitted as if it had so many more labels, of which this share are drawn at random.
PRIOR_LABELS, PRIOR_RANDOM_SHARE = 5.0, 0.25
# With more parameters, clients send only the diagonal of the Fisher information.
MAX_FULL_FISHER = 150
# A fit ends once a step would gain less than so many nats, or less than this a row.
TOLERANCE, TOLERANCE_PER_ROW = 0.02, 2e-6


def equal_weights(learners: int, classes: int) -> dict[str, Tensor]:
    return {"weights": torch.full((learners,), 1 / learners), "bias": torch.zeros(classes)}


@dataclass(frozen=True)
class StackFit:
    """The search for the likeliest stack.

    Args:
        stack: The best so far, whose `loss` is the negative log-likelihood of all labels.
        search: The fields of the L-BFGS search, on all parameters as one vector.
    """

    stack: Tensors
    loss: float = math.inf
    search: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stacking(Fitter[StackFit]):
    """Fits a stack of any form by L-BFGS, with the Fisher information as its first Hessian."""

    rows: int

    def query(self, state: StackFit, is_first: bool) -> Query | None:
        search = self._search(state)
        if search.expected_gain < TOLERANCE + TOLERANCE_PER_ROW * self.rows:
            return None
        size = len(search.trial)
        shapes = {
            "loss": (),
            "gradient": (size,),
            "fisher": (size,) * (1 + (size <= MAX_FULL_FISHER)),
        }
        like = {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}
        return Query(Message(_unflatten(search.trial, state.stack)), like)

    def update(self, state: StackFit, totals: Tensors) -> StackFit:
        loss, gradient, fisher = (
            round_total(totals[name]) for name in ("loss", "gradient", "fisher")
        )
        search = self._search(state)
        with torch.enable_grad():
            trial = search.trial.clone().requires_grad_()
            prior = _prior_cost(_unflatten(trial, state.stack))
            gradient += torch.autograd.grad(prior, trial)[0]
        search, is_better = lbfgs.record_trial(
            search, float(loss + prior.detach()), gradient, _no_penalty
        )
        if is_better:
            state = replace(state, stack=_unflatten(search.trial, state.stack), loss=float(loss))
            search = lbfgs.plan_step(search, _no_penalty, partial(_solve, fisher), max_step=2.0)
        return replace(state, search=vars(search))

    @staticmethod
    def _search(state: StackFit) -> lbfgs.Search:
        start = torch.cat([part.flatten() for part in state.stack.values()]).double()
        return lbfgs.Search(**state.search) if state.search else lbfgs.Search(start)


@dataclass(frozen=True)
class Predictions:
    """What clients stack: their rows' out-of-fold logits, [N, learners, C], and their labels.

    All sums are in float64, and the server rounds them.
    """

    out_of_fold: Tensor
    labelled: ClientLabels

    def logits(self, stack: Tensors) -> Tensor:
        """Return the stack's logits, [N, C]."""
        weighted = (self.out_of_fold * stack["weights"][:, None]).sum(1) + stack["bias"]
        return weighted + stack["own_shares"] * self._shifts if "own_shares" in stack else weighted

    @torch.enable_grad()
    def statistics(self, stack: Tensors) -> Tensors:
        """Return the loss of all counted labels, its gradient, and the Fisher information."""
        stack = {name: part.double().clone().requires_grad_() for name, part in stack.items()}
        logits, labelled = self.logits(stack), self.labelled
        log_probabilities = logits.log_softmax(1)
        is_exact = labelled.is_counted & (labelled.is_checked if "noise" in stack else True)
        loss = -(log_probabilities.gather(1, labelled.labels[:, None])[:, 0] * is_exact).sum()
        if "noise" in stack:
            noise = stack["noise"], stack.get("spread", torch.zeros(1))
            loss -= (
                by_client.log_likelihoods(log_probabilities.exp(), *noise, labelled)
                .logsumexp(1)
                .sum()
            )
        errors, *gradients = torch.autograd.grad(loss, [logits, *stack.values()])
        with torch.no_grad():
            fisher = self._fisher(stack, errors, log_probabilities.exp() - errors)
        gradient = torch.cat([part.flatten() for part in gradients])
        return {"loss": loss.detach(), "gradient": gradient, "fisher": fisher}

    def transitions(self, stack: Tensors) -> Iterator[Tensor]:
        """Yield each client's T under a stack that has noise."""
        noise = stack["noise"].double(), stack.get("spread", torch.zeros(1)).double()
        return by_client.client_transitions(self.logits(stack).softmax(1), *noise, self.labelled)

    def _fisher(self, stack: Tensors, errors: Tensor, posterior: Tensor) -> Tensor:
        """Sum the outer products of the rows' gradients, or only their squares if they are long.

        Args:
            errors: The gradient by the logits, [N, C].
            posterior: P(true class | input, label), [N, C].
        """
        labelled, classes = self.labelled, errors.shape[1]
        is_full = sum(part.numel() for part in stack.values()) <= MAX_FULL_FISHER
        by_row = {"weights": (self.out_of_fold * errors[:, None]).sum(2), "bias": errors}
        if "own_shares" in stack:
            by_row["own_shares"] = (self._shifts * errors).sum(1, keepdim=True)
        if "spread" in stack:  # Rows say little of it. Each client is one draw.
            by_row["spread"] = errors.new_zeros(len(errors), 1)
        squares = {}
        if (noise := stack.get("noise")) is not None:
            is_noisy = (labelled.is_counted & ~labelled.is_checked)[:, None]
            if noise.ndim == 1:
                is_right = posterior.gather(1, labelled.labels[:, None])
                by_row["noise"] = (
                    by_client.chance_of_right_label(noise, classes) - is_right
                ) * is_noisy
            elif is_full:
                misses = noise.softmax(1) - nn.functional.one_hot(labelled.labels, classes)[:, None]
                by_row["noise"] = ((posterior * is_noisy)[:, :, None] * misses).flatten(1)
            else:
                transition, mass = noise.softmax(1), (posterior * is_noisy).square().sum(0)
                squares["noise"] = (mass[:, None] * transition * (1 - transition)).flatten()
        of_clients = torch.cat(
            [
                torch.full((part.numel(),), labelled.client_count * (name == "spread"))
                for name, part in stack.items()
            ]
        )
        if is_full:
            gradients = torch.cat([by_row[name] for name in stack], 1)
            return gradients.T @ gradients + of_clients.diag()
        squares |= {name: part.square().sum(0) for name, part in by_row.items()}
        return torch.cat([squares[name] for name in stack]) + of_clients

    @cached_property
    def _shifts(self) -> Tensor:
        """What to add to the logits, [N, C], for the beliefs to add up to each client's counts."""
        labelled, logits = self.labelled, self.out_of_fold.mean(1)
        counts = labelled.sum_by_client(
            nn.functional.one_hot(labelled.labels, logits.shape[1]).double()
        )
        steps = 2 * (2 + labelled.clients.bincount(minlength=labelled.client_count)).log2().ceil()
        shifts = torch.zeros_like(counts)
        for step in range(int(steps.max())):
            expected = labelled.sum_by_client((logits + shifts[labelled.clients]).softmax(1))
            shifts += ((counts + 1) / (expected + shifts.exp())).log() * (step < steps)[:, None]
        return shifts[labelled.clients]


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


def _prior_cost(stack: Tensors) -> Tensor:
    weights, bias = stack["weights"], stack["bias"]
    cost = WEIGHT_PULL * (weights - weights.mean()).square().sum() + bias.square().sum()
    cost = cost + weights.sum().clamp(min=0.01).log().square()
    if "noise" not in stack:
        return cost
    return cost + by_client.prior_cost(stack["noise"], len(bias), PRIOR_LABELS, PRIOR_RANDOM_SHARE)
