"""Fitting how labels come about: candidates' logits are weighed, and a class is labelled through T.

A mixture is a dict of few parameters:

shares  [candidates]: their weights.
bias    [C].
noise   If labels go wrong, T's logits, [C, C], or one number for those on its diagonal.
spread  If clients' T differ, the deviation among clients of the log-odds that a label is right.
"""

import math

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.methods.stages.blend import exact
from fedbeat.methods.stages.blend.descent import minimise
from fedbeat.methods.stages.blend.likelihood import Labels, for_each, logits_of, losses_of

STEPS, TOLERANCE = 60, 1e-6
# The pull of the candidates' weights towards equal shares.
PULL = 10.0
# Each row of T is fitted as if it had so many more labels, of which this share are drawn at random.
PRIOR_LABELS, PRIOR_RANDOM = 5.0, 0.25


def plain_start(candidates: int, classes: int) -> Tensors:
    return {"shares": torch.full((candidates,), 1 / candidates), "bias": torch.zeros(classes)}


def with_even_noise(mixture: Tensors, rate: float) -> Tensors:
    odds = (1 - rate) / rate * (len(mixture["bias"]) - 1)
    return with_spread({**mixture, "noise": torch.tensor([math.log(odds)])})


def with_spread(mixture: Tensors) -> Tensors:
    return {**mixture, "spread": torch.tensor([0.5])}


def with_full_noise(mixture: Tensors) -> Tensors:
    """The same T, with each of its entries free."""
    return {**mixture, "noise": mixture["noise"] * torch.eye(len(mixture["bias"]))}


def fitted(
    server: Server, task: Task, start: Tensors, beside: Tensors | None = None
) -> tuple[Tensors, float]:
    """The likeliest mixture of the same form as `start`, and its loss over all samples.

    The task returns what `slope` does. It is also sent the tensors `beside`.
    """
    size, sizes = server.description.size, [each.numel() for each in start.values()]
    like = {"slope": torch.zeros(1 + sum(sizes), dtype=torch.long)}
    losses: dict[float, float] = {}

    def mixture_at(point: Tensor) -> Tensors:
        parts = zip(start.items(), point.split(sizes), strict=True)
        return {name: part.view_as(each).clone() for (name, each), part in parts}

    @torch.enable_grad()
    def objective(point: Tensor) -> tuple[float, Tensor]:
        message = Message({**mixture_at(point), **(beside or {})})
        totals = server.aggregate(task, message, like=like).tensors["slope"].double() * exact.UNIT
        prior = _prior(mixture_at(point := point.detach().requires_grad_()))
        losses[total := totals[0].item() + prior.item()] = totals[0].item()
        return total / size, (totals[1:] + torch.autograd.grad(prior, point)[0]) / size

    flat = torch.cat([each.cpu().flatten() for each in start.values()])
    return mixture_at(minimise(objective, flat, STEPS, TOLERANCE)), losses[min(losses)]


@torch.enable_grad()
def slope(mixture: Tensors, candidates: Tensor, labels: Labels, shifts: Tensor | None) -> Message:
    """The loss and then its gradient, as one vector. Each client's is rounded before they add up.

    Args:
        candidates: Their logits, [N, candidates, C].
        shifts: [N, C], which the parameter `own_shares` weighs.
    """
    own = {name: each.requires_grad_() for name, each in for_each(mixture, labels).items()}
    logits = logits_of(own, candidates, labels)
    if shifts is not None:
        logits = logits + labels.spread(own["own_shares"]) * shifts
    losses = losses_of(own, logits, labels)
    gradients = torch.autograd.grad(losses.sum(), list(own.values()), materialize_grads=True)
    parts = [losses.detach()[:, None], *(each.flatten(1) for each in gradients)]
    return Message({"slope": exact.total(torch.cat(parts, 1).T)})


def _prior(mixture: Tensors) -> Tensor:
    shares, classes = mixture["shares"], len(mixture["bias"])
    cost = PULL * (shares - shares.mean()).square().sum() + mixture["bias"].square().sum()
    cost = cost + shares.sum().clamp(min=0.01).log().square()
    if "noise" not in mixture:
        return cost
    right = 1 - PRIOR_RANDOM + (each_wrong := PRIOR_RANDOM / classes)
    if (noise := mixture["noise"]).ndim == 1:  # All rows are alike, and count as one.
        row = nn.functional.pad(noise, (0, classes - 1)).log_softmax(0)
        return cost - PRIOR_LABELS * (right * row[0] + each_wrong * row[1:].sum())
    expected = torch.full((classes, classes), each_wrong).fill_diagonal_(right)
    return cost - PRIOR_LABELS * (expected * noise.log_softmax(1)).sum()
