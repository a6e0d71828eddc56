"""How likely each of K clients' labels are under a `mixture`.

Here each parameter has a first axis of K copies, so that autograd gives every client's own
gradient. Sums run over a last axis or row by row, which rounds alike for one client and for many.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors

# A client's log-odds lie at one of these multiples of the spread, with normal probabilities.
GRID = torch.linspace(-3, 3, 13)


@dataclass(frozen=True)
class Labels:
    """Those of several clients, end to end.

    Args:
        sizes: How many each client has.
        is_counted: False for those of a client that is outvoted.
        is_trusted: True for those that a person has checked. They do not go through T.
    """

    values: Tensor
    sizes: Sequence[int]
    is_counted: Tensor
    is_trusted: Tensor

    @property
    def counted(self) -> Tensor:
        return self.values[self.is_counted]

    @cached_property
    def owners(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.sizes))

    def spread(self, by_client: Tensor) -> Tensor:
        """From [K, ...] to [N, ...]."""
        return by_client.index_select(0, self.owners)

    def summed(self, by_row: Tensor, is_wanted: Tensor) -> Tensor:
        """From [N, M] to [K, M], in float64."""
        terms = (by_row * (is_wanted & self.is_counted)[:, None]).double()
        return terms.new_zeros(len(self.sizes), terms.shape[1]).index_add(0, self.owners, terms)


def for_each(mixture: Tensors, labels: Labels) -> Tensors:
    count = len(labels.sizes)
    return {n: t.cpu().expand(count, *t.shape).contiguous() for n, t in mixture.items()}


def logits_of(mixture: Tensors, candidates: Tensor, labels: Labels) -> Tensor:
    """[N, C], from [N, candidates, C]."""
    weighed = labels.spread(mixture["shares"])[:, :, None] * candidates
    return sum(weighed.unbind(1), labels.spread(mixture["bias"]))


def losses_of(mixture: Tensors, logits: Tensor, labels: Labels) -> Tensor:
    """−log P(all of a client's labels), [K]."""
    log_beliefs = logits.log_softmax(1)
    plain = -log_beliefs.gather(1, labels.values[:, None])
    if "noise" not in mixture:
        return labels.summed(plain, labels.is_counted)[:, 0]
    through = _by_reliability(mixture, log_beliefs, labels).logsumexp(1)
    return labels.summed(plain, labels.is_trusted)[:, 0] - through


def transitions_of(mixture: Tensors, logits: Tensor, labels: Labels) -> Iterator[Tensor]:
    """The T to expect of each client, given its labels."""
    chances = _by_reliability(mixture, logits.log_softmax(1), labels).softmax(1).float()
    odds, scales = (each[0] for each in _factors(mixture))
    noise, classes = mixture["noise"][0], logits.shape[1]
    common = (noise if noise.ndim == 2 else noise * torch.eye(classes)).softmax(1)
    for own in chances[:, :, None]:
        right = common.diagonal() * (own * odds[:, None] * scales).sum(0)
        yield (common * (own * scales).sum(0)[:, None]).diagonal_scatter(right)


def _by_reliability(mixture: Tensors, log_beliefs: Tensor, labels: Labels) -> Tensor:
    """log P(a client lies at a point of the grid, and gives its unchecked labels), [K, grid]."""
    odds, scales = _factors(mixture)
    noise, given, classes = mixture["noise"], labels.values[:, None], log_beliefs.shape[1]
    if noise.ndim == 2:
        right, wrong = labels.spread(_right_and_wrong(noise, classes)).split(1, 1)
        hit = log_beliefs.gather(1, given).exp()
        miss = log_beliefs.exp().scatter(1, given, 0).sum(1, keepdim=True)
        terms = miss * wrong / (classes - 1) + labels.spread(odds) * (hit * right)
        likelihood = terms * labels.spread(scales[:, :, 0])
    else:
        places = labels.owners * classes + labels.values
        terms = log_beliefs.exp() * noise.softmax(2).mT.flatten(0, 1).index_select(0, places)
        wrong = _OwnProducts.apply(terms.scatter(1, given, 0), scales, list(labels.sizes))
        on_diagonal = (odds[:, :, None] * scales).mT.flatten(0, 1).index_select(0, places)
        likelihood = wrong + on_diagonal * terms.gather(1, given)
    log_likelihood = labels.summed(likelihood.clamp(min=1e-30).log(), ~labels.is_trusted)
    return log_likelihood + (-GRID.square() / 2).log_softmax(0)


def _factors(mixture: Tensors) -> tuple[Tensor, Tensor]:
    """For each point of the grid, those on T's diagonal, [K, grid], and rows, [K, grid, C or 1]."""
    noise, classes = mixture["noise"], mixture["bias"].shape[1]
    spread = mixture.get("spread", torch.zeros(len(noise), 1))
    odds = (spread * GRID).clamp(-12, 12).exp()
    if noise.ndim == 2:
        right, wrong = _right_and_wrong(noise, classes).split(1, 1)
    else:
        common, is_right = noise.softmax(2), torch.eye(classes)
        right, wrong = (common * is_right).sum(2), (common * (1 - is_right)).sum(2)
    return odds, 1 / (wrong[:, None] + odds[:, :, None] * right[:, None])


def _right_and_wrong(noise: Tensor, classes: int) -> Tensor:
    """[K, 2], where one number, [K, 1], is the logit of T's whole diagonal."""
    return nn.functional.pad(noise, (0, 1), value=math.log(classes - 1)).softmax(1)


class _OwnProducts(torch.autograd.Function):
    """Each client's rows of [N, C] times the transpose of its own of [K, G, C], as [N, G]."""

    @staticmethod
    def forward(context: Any, rows: Tensor, tables: Tensor, sizes: list[int]) -> Tensor:
        context.pairs = list(zip(_copies(rows.split(sizes)), _copies(tables), strict=True))
        return torch.cat([nn.functional.linear(own, table) for own, table in context.pairs])

    @staticmethod
    def backward(context: Any, *errors: Tensor) -> tuple[Tensor, Tensor, None]:
        parts = _copies(errors[0].split([own.shape[0] for own, _ in context.pairs]))
        both = [
            (e @ table, e.T @ own) for e, (own, table) in zip(parts, context.pairs, strict=True)
        ]
        of_rows, of_tables = zip(*both, strict=True)
        return torch.cat(of_rows), torch.stack(of_tables), None


def _copies(parts: Iterable[Tensor]) -> list[Tensor]:
    """A product's rounding depends on how its factors are aligned in memory."""
    return [each.clone(memory_format=torch.contiguous_format) for each in parts]
