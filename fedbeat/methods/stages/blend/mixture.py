"""How labels come about: candidates' logits are weighed, and a class is then labelled through T.

A mixture is a dict of few parameters:

shares  [candidates]: their weights.
bias    [C].
noise   If labels go wrong, T's logits, [C, C], or one number for those on its diagonal.
spread  If clients' T differ, the deviation among clients of the log-odds that a label is right.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.methods.stages.blend.descent import minimise

STEPS, TOLERANCE = 60, 1e-6
# The pull of the candidates' weights towards equal shares.
PULL = 10.0
# Each row of T is fitted as if it had so many more labels, of which this share are drawn at random.
PRIOR_LABELS, PRIOR_RANDOM = 5.0, 0.25
# A client's log-odds lie at one of these multiples of the spread, with normal probabilities.
GRID = torch.linspace(-3, 3, 13)


def plain_start(candidates: int, classes: int) -> Tensors:
    return {"shares": torch.full((candidates,), 1 / candidates), "bias": torch.zeros(classes)}


def with_even_noise(mixture: Tensors, rate: float) -> Tensors:
    odds = (1 - rate) / rate * (len(mixture["bias"]) - 1)
    return with_spread({**mixture, "noise": torch.tensor([math.log(odds)])})


def with_spread(mixture: Tensors) -> Tensors:
    return {**mixture, "spread": torch.tensor([0.5])}


def with_full_noise(mixture: Tensors) -> Tensors:
    """The same T, with each of its entries free."""
    return {**mixture, "noise": _noise_logits(mixture)}


def logits_of(mixture: Tensors, candidates: Tensor) -> Tensor:
    """[N, C], from [candidates, N, C]."""
    return torch.tensordot(mixture["shares"], candidates, 1) + mixture["bias"]


def loss_of(mixture: Tensors, logits: Tensor, labels: Tensor) -> Tensor:
    """−log P(all of one client's labels)."""
    if "noise" not in mixture:
        return nn.functional.cross_entropy(logits, labels, reduction="none").double().sum()
    return -_by_reliability(mixture, logits, labels).logsumexp(0)


def own_transition(mixture: Tensors, logits: Tensor, labels: Tensor) -> Tensor:
    """The T to expect of one client, given its labels."""
    chances = _by_reliability(mixture, logits, labels).softmax(0).float()
    common, odds, scales = _shifted(mixture)
    right = common.diagonal() * (chances @ (odds * scales))
    return (common * (chances @ scales)[:, None]).diagonal_scatter(right)


def fitted(
    server: Server, task: Task, start: Tensors, beside: Tensors | None = None
) -> tuple[Tensors, float]:
    """The likeliest mixture of the same form as `start`, and its loss over all samples.

    The task returns what `slope` does. It is also sent the tensors `beside`.
    """
    size, sizes = server.description.size, [each.numel() for each in start.values()]
    losses: dict[float, float] = {}

    def mixture_at(point: Tensor) -> Tensors:
        parts = zip(start.items(), point.split(sizes), strict=True)
        return {name: part.view_as(each).clone() for (name, each), part in parts}

    def objective(point: Tensor) -> tuple[float, Tensor]:
        mixture = mixture_at(point)
        message = Message({**mixture, **(beside or {})})
        totals = server.aggregate(task, message, like=mixture, numbers=["loss"])
        prior = slope(mixture, _prior)
        losses[total := totals.scalars["loss"] + prior.scalars["loss"]] = totals.scalars["loss"]
        return total / size, (_flat(totals.tensors) + _flat(prior.tensors)) / size

    return mixture_at(minimise(objective, _flat(start), STEPS, TOLERANCE)), losses[min(losses)]


@torch.enable_grad()
def slope(mixture: Tensors, loss: Callable[[Tensors], Tensor]) -> Message:
    """The loss, and its gradient under the parameters' names."""
    own = {name: each.detach().cpu().requires_grad_() for name, each in mixture.items()}
    value = loss(own)
    gradients = torch.autograd.grad(value, list(own.values()), materialize_grads=True)
    return Message(dict(zip(own, gradients, strict=True)), {"loss": value.item()})


def _prior(mixture: Tensors) -> Tensor:
    shares, classes = mixture["shares"], len(mixture["bias"])
    cost = PULL * (shares - shares.mean()).square().sum() + mixture["bias"].square().sum()
    cost = cost + shares.sum().clamp(min=0.01).log().square()
    if "noise" not in mixture:
        return cost
    expected = (1 - PRIOR_RANDOM) * torch.eye(classes) + PRIOR_RANDOM / classes
    labels = PRIOR_LABELS if mixture["noise"].ndim == 2 else PRIOR_LABELS / classes
    return cost - labels * (expected * _noise_logits(mixture).log_softmax(1)).sum()


def _by_reliability(mixture: Tensors, logits: Tensor, labels: Tensor) -> Tensor:
    """log P(the client lies at a point of the grid, and gives these labels), [grid]."""
    common, odds, scales = _shifted(mixture)
    terms = (logits.T.log_softmax(0).exp() * common[:, labels]).float()
    right, wrong = terms.gather(0, labels[None]), terms.scatter(0, labels[None], 0)
    likelihood = scales @ wrong + (odds * scales)[:, labels] * right
    return likelihood.clamp(min=1e-30).log().double().sum(1) + (-GRID.square() / 2).log_softmax(0)


def _shifted(mixture: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    """The common T, and for each point of the grid the factors on its diagonal and on its rows."""
    common = _noise_logits(mixture).softmax(1)
    odds = (mixture.get("spread", 0) * GRID).clamp(-12, 12).exp()[:, None]
    wrong = common.diagonal_scatter(torch.zeros(len(common))).sum(1)
    return common, odds, 1 / (wrong + odds * common.diagonal())


def _noise_logits(mixture: Tensors) -> Tensor:
    noise = mixture["noise"]
    return noise if noise.ndim == 2 else noise * torch.eye(len(mixture["bias"]))


def _flat(tensors: Tensors) -> Tensor:
    return torch.cat([each.cpu().flatten() for each in tensors.values()])
