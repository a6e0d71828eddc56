"""Logistic regression at its pooled optimum: what the server does, and what a client sums."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedbeat.federation.aggregation.some_rows import some_rows
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.methods.stages.blend.descent import minimise
from fedbeat.methods.stages.blend.rows import FOLDS, Rows, blocks_of
from fedbeat.methods.stages.blend.terms import Bags
from fedbeat.modules.beliefs import with_trust

STEPS, TOLERANCE = 40, 1e-5
NUMBERS = ("loss", "out_of_fold", "curvature", "rows")


@dataclass(frozen=True, kw_only=True)
class Regression:
    """The linear models, and what makes the next ones quick to find.

    Args:
        weights: [1 + D, folds + 1, C], with the bias first. The last model has all samples.
        penalty: Their λ in (λ/2)·‖W‖², beside a loss that is summed over samples.
        loss: Their mean out-of-fold loss.
        terms: For texts, what their D features are.
        axes: The eigenvectors of the inputs' second moments, or none for the features themselves.
        scales: The eigenvalues.
        curvature: The mean of p·(1 − p), by which the second moments stand in for the Hessian.
    """

    weights: Tensor
    penalty: float
    loss: float
    terms: Tensors
    axes: Tensor
    scales: Tensor
    curvature: float

    def message(self, weights: Tensor | None = None) -> Message:
        own = {"weights": self.weights if weights is None else weights}
        return Message(own | dict(Message.of_groups(terms=self.terms).tensors))

    def refitted(self, server: Server, task: Task, penalty: float) -> "Regression":
        """L-BFGS works in coordinates in which the Hessian is roughly the identity.

        The task returns what `slope` does.
        """
        size, axes, start = server.description.size, self.axes.cpu(), self.weights.cpu()
        stretch = ((self.curvature * self.scales.cpu() + penalty) / size).rsqrt()[:, None, None]
        penalties = torch.full((len(start), 1, 1), penalty).index_fill(0, torch.tensor(0), 1e-3)
        latest: dict[str, float] = {}

        def weights_at(point: Tensor) -> Tensor:
            step = stretch * point
            return start + (torch.tensordot(axes, step, 1) if len(axes) else step)

        def objective(point: Tensor) -> tuple[float, Tensor]:
            weights = weights_at(point)
            like, pull = {"weights": weights}, penalties * weights
            totals = server.aggregate(task, self.message(weights), like=like, numbers=NUMBERS)
            latest.update(totals.scalars)
            gradient = (totals.tensors["weights"] + pull) / size
            gradient = torch.tensordot(axes.T, gradient, 1) if len(axes) else gradient
            cost = float((pull * weights).sum(dtype=torch.float64)) / 2
            return (latest["loss"] + cost) / size, stretch * gradient

        weights = weights_at(minimise(objective, torch.zeros_like(start), STEPS, TOLERANCE))
        loss, curvature = (latest[name] / max(latest["rows"], 1) for name in NUMBERS[1:3])
        return replace(
            self, weights=weights, penalty=penalty, loss=loss, curvature=max(curvature, 1e-3)
        )


def slope(blocks: Iterable[Rows], weights: Tensor, transition: Tensor | None = None) -> Message:
    """The summed loss and gradient of every fold's model, on the samples that it may see.

    With a `transition`, the loss is that of the labels through it, but for trusted ones.
    """
    weights, blocks = weights.cpu(), list(blocks)
    # One block of texts is most clients' all. It has few of the terms, so it sends only those.
    bags = blocks[0].x if len(blocks) == 1 and isinstance(blocks[0].x, Bags) else None
    gradient = weights.new_zeros(1 + len(bags.used) if bags else len(weights), *weights.shape[1:])
    sums = torch.zeros(len(NUMBERS), dtype=torch.float64)
    for rows in blocks:
        # With the samples last, since softmax over a short last axis is slow.
        log_beliefs = _logits(rows, weights).permute(1, 2, 0).contiguous().log_softmax(1)
        errors = log_beliefs.exp()
        curvature = (errors[-1] * (1 - errors[-1])).mean(0).sum()
        if transition is None:
            labels = rows.labels.expand(FOLDS + 1, 1, -1)
            losses = -log_beliefs.gather(1, labels)[:, 0]
            errors.scatter_add_(1, labels, torch.full(labels.shape, -1.0))
        else:
            log_columns = with_trust(transition.T[rows.labels].log(), rows.labels, rows.is_trusted)
            joint = errors * log_columns.T.exp()
            likelihood = joint.sum(1).clamp(min=1e-30)
            losses, errors = -likelihood.log(), errors - joint / likelihood[:, None]
        is_seen = rows.folds != torch.arange(FOLDS + 1)[:, None]
        errors *= is_seen[:, None]
        gradient[0] += errors.sum(2)
        if bags:
            gradient[1:].flatten(1).copy_(bags.gradient(errors.flatten(0, 1)))
        else:
            rows.x.add_gradient(errors.flatten(0, 1), onto=gradient[1:].flatten(1))
        seen, unseen = ((losses * mask).sum(dtype=torch.float64) for mask in (is_seen, ~is_seen))
        sums += torch.stack([seen, unseen, curvature, torch.tensor(len(rows.labels))])
    tensors = some_rows("weights", bags.rows, gradient) if bags else {"weights": gradient}
    return Message(tensors, dict(zip(NUMBERS, sums.tolist(), strict=True)))


def out_of_fold_logits(client: Client, message: Message) -> Tensor:
    """[N, C], from a `Regression`'s message."""
    weights, blocks = message.tensors["weights"].cpu(), blocks_of(client, message.group("terms"))
    parts = (_logits(rows, weights)[torch.arange(len(rows.folds)), rows.folds] for rows in blocks)
    return torch.cat([torch.empty(0, weights.shape[2]), *parts])


def _logits(rows: Rows, weights: Tensor) -> Tensor:
    """[N, models, C]."""
    return weights[0] + rows.x.times(weights[1:].flatten(1)).view(-1, *weights.shape[1:])
