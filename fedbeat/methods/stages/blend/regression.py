"""Logistic regression at its pooled optimum: what the server does, and what a client sums."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedbeat.federation.aggregation.some_rows import rows_of, up_to_last_row
from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.methods.stages.blend import exact
from fedbeat.methods.stages.blend.descent import minimise
from fedbeat.methods.stages.blend.rows import Rows, blocks_of
from fedbeat.methods.stages.blend.terms import Bags

STEPS, TOLERANCE = 40, 1e-5
# What the tensor `sums` of a reply holds.
SUMS = ("loss", "out_of_fold", "curvature", "rows")
# For two classes one output serves: the logits are it times these, which keeps its norm.
BOTH = torch.tensor([-1.0, 1.0]) / 2**0.5


@dataclass(frozen=True, kw_only=True)
class Regression:
    """The linear models, and what makes the next ones quick to find.

    Args:
        weights: [1 + D, folds + 1, outputs], with the bias first. The last model has all samples.
        penalty: Their λ in (λ/2)·‖W‖², beside a loss that is summed over samples.
        loss: Their mean out-of-fold loss.
        terms: For texts, what their D features are.
        axes: The eigenvectors of the inputs' second moments, or none for the features themselves.
        scales: The eigenvalues.
        means: Without `axes`, the features' means, [D], about which `scales` are then taken.
        curvature: The mean of p·(1 − p), by which the second moments stand in for the Hessian.
    """

    weights: Tensor
    penalty: float
    loss: float
    terms: Tensors
    axes: Tensor
    scales: Tensor
    means: Tensor
    curvature: float

    @property
    def table(self) -> Tensor:
        """The model of all samples, [1 + D, C]."""
        own = self.weights[:, -1].cpu()
        return own * BOTH if own.shape[1] == 1 else own

    def message(self, weights: Tensor | None = None, with_terms: bool = True) -> Message:
        own = {"weights": self.weights if weights is None else weights}
        return Message({**own, **Message.of_groups(terms=self.terms if with_terms else {}).tensors})

    def refitted(self, server: Server, task: Task, penalty: float) -> "Regression":
        """L-BFGS works in coordinates in which the Hessian is roughly the identity.

        The task returns what `slope` does.
        """
        size = server.description.size
        start, axes, means = self.weights.cpu(), self.axes.cpu(), self.means.cpu()
        stretch = ((self.curvature * self.scales.cpu() + penalty) / size).rsqrt()[:, None, None]
        penalties = torch.full((len(start), 1, 1), penalty).index_fill(0, torch.tensor(0), 1e-3)
        like = {"weights": start.long(), "sums": torch.zeros(len(SUMS), dtype=torch.long)}
        latest: dict[str, float] = {}

        def weights_at(point: Tensor) -> Tensor:
            step = stretch * point
            if len(axes):
                return start + torch.tensordot(axes, step, 1)
            step[0] -= torch.tensordot(means, step[1:], 1)
            return step.add_(start)

        def objective(point: Tensor) -> tuple[float, Tensor]:
            weights = weights_at(point)
            message, pull = self.message(weights, with_terms=not latest), penalties * weights
            totals = server.aggregate(task, message, like=like).tensors
            latest.update(zip(SUMS, (totals["sums"].double() * exact.UNIT).tolist(), strict=True))
            cost = float((pull * weights).sum((1, 2)).sum(dtype=torch.float64)) / 2
            gradient = pull.add_(totals["weights"].float(), alpha=exact.UNIT)
            if len(axes):
                gradient = torch.tensordot(axes.T, gradient, 1)
            else:
                gradient[1:].flatten(1).addr_(means, gradient[0].flatten(), alpha=-1)
            return (latest["loss"] + cost) / size, gradient.mul_(stretch / size)

        weights = weights_at(minimise(objective, torch.zeros_like(start), STEPS, TOLERANCE))
        loss, curvature = (latest[name] / max(latest["rows"], 1) for name in SUMS[1:3])
        return replace(
            self, weights=weights, penalty=penalty, loss=loss, curvature=max(curvature, 1e-3)
        )


def slope(
    cohort: Cohort, message: Message, is_counted: Tensor, columns: Tensor | None = None
) -> Message:
    """The summed loss and gradient of every fold's model, on the samples that it may see.

    Args:
        message: A `Regression`'s.
        is_counted: [N]. False for the samples of a client that sits out.
        columns: T[:, label] for each sample, [C, N], if the loss is to go through T.
    """
    weights, blocks = _weights_in(message), blocks_of(cohort, message.group("terms"))
    sums, start = torch.zeros(len(SUMS), dtype=torch.long), 0
    whole: Tensor | None = None
    for rows in blocks:
        own = slice(start, start := start + len(rows.labels))
        errors, losses = exact.beliefs_and_losses(_logits(rows, weights), rows.labels)
        curvature = exact.class_sum(errors[:, -2:] * (1 - errors[:, -2:]))[-1] / len(errors)
        if columns is None:
            errors -= (rows.labels == torch.arange(len(errors))[:, None]).float()[:, None]
        else:
            joint = errors * columns[:, None, own]
            likelihood = exact.class_sum(joint).clamp_(min=1e-30)
            losses, errors = -likelihood.log(), errors - joint.div_(likelihood)
        counted = is_counted[own].float()
        seen = rows.is_seen * counted
        errors = (errors[1:] - errors[:1]) * BOTH[1] if weights.shape[2] == 1 else errors
        errors = (errors * seen).transpose(0, 1).flatten(0, 1)
        gradient = rows.x.exact_gradient(errors)
        whole = gradient if whole is None else whole.add_(gradient)
        parts = losses * seen, losses * (counted - seen), curvature * counted, counted
        sums += torch.stack([exact.total(each.flatten()) for each in parts])
    if whole is None:
        return Message({"weights": torch.zeros_like(weights, dtype=torch.long), "sums": sums})
    whole = whole.view(-1, *weights.shape[1:])
    return Message({**_where_touched(cohort, blocks, whole), "sums": sums})


def out_of_fold_logits(cohort: Cohort, message: Message) -> Tensor:
    """[N, C], from a `Regression`'s message."""
    weights, classes = _weights_in(message), cohort.description.num_classes
    parts = (
        _logits(rows, weights).gather(1, rows.folds.expand(classes, 1, -1))[:, 0].T
        for rows in blocks_of(cohort, message.group("terms"))
    )
    return torch.cat([torch.empty(0, classes), *parts])


def _weights_in(message: Message) -> Tensor:
    return up_to_last_row(message.tensors, "weights").cpu()


def _logits(rows: Rows, weights: Tensor) -> Tensor:
    """[C, models, N]."""
    scores = rows.x.times(weights.flatten(1)).view(-1, *weights.shape[1:])
    scores = scores.permute(2, 1, 0).contiguous()
    return scores * BOTH[:, None, None] if len(scores) == 1 else scores


def _where_touched(cohort: Cohort, blocks: list[Rows], gradient: Tensor) -> Tensors:
    """A client's texts have few of the terms, so it sends only their rows, and that of the bias."""
    bags = [rows.x for rows in blocks if isinstance(rows.x, Bags)]
    if not bags:
        return {"weights": gradient}

    def touched() -> Tensor:
        is_used = torch.stack([each.is_used for each in bags]).any(0)
        return is_used.index_fill(0, torch.tensor(0), True).nonzero()[:, 0]

    return rows_of("weights", cohort.cached("touched", touched), gradient)
