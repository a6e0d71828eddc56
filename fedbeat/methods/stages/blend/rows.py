"""A cohort's training samples as matrices on the CPU, with their labels and folds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from typing import NoReturn

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import Cohort, most_rows
from fedbeat.federation.message import Tensors
from fedbeat.methods.stages.blend.exact import in_units, total
from fedbeat.methods.stages.blend.terms import Bags

FOLDS = 5
# No input is larger, so that its square is finite.
LARGEST = 1e15


@dataclass(frozen=True)
class Vectors:
    """Each client's are multiplied apart, since a product's rounding depends on its shape."""

    parts: Sequence[Tensor]

    @cached_property
    def squared_lengths(self) -> Tensor:
        return torch.cat([each.square().sum(1) for each in self.parts])

    def times(self, weights: Tensor) -> Tensor:
        """[N, M], from [1 + D, M] with the bias first."""
        table = weights[1:].clone()  # Aligned in memory, wherever the message came from.
        return torch.cat([each @ table for each in self.parts]).add_(weights[0])

    def gradient(self, errors: Tensor) -> Tensor:
        """[1 + D, M], from [M, N]."""
        return torch.cat([errors.sum(1)[None], reduce(torch.add, self._gradients(errors)).T])

    def exact_gradient(self, errors: Tensor) -> Tensor:
        """The same in units."""
        summed = torch.zeros(len(errors), self.parts[0].shape[1], dtype=torch.float64)
        for each in self._gradients(errors):
            summed += in_units(each)
        return torch.cat([total(errors)[None], summed.T.long()])

    def _gradients(self, errors: Tensor) -> Iterator[Tensor]:
        own = errors.split([len(x) for x in self.parts], 1)
        return (each.contiguous() @ x for each, x in zip(own, self.parts, strict=True))


@dataclass(frozen=True)
class Rows:
    """A block of training samples: all of several clients', or some of one's."""

    x: Vectors | Bags
    labels: Tensor
    folds: Tensor
    is_trusted: Tensor

    @cached_property
    def is_seen(self) -> Tensor:
        """[folds + 1, N]: whether each fold's model, and that of all samples, may see a sample."""
        return self.folds != torch.arange(FOLDS + 1)[:, None]


def blocks_of(cohort: Cohort, terms: Tensors) -> list[Rows]:
    """All training samples in order. Texts need their `terms` the first time."""
    described = cohort.description

    def make() -> list[Rows]:
        if described.kind == "text" and not terms:
            raise_cache_lost()
        pieces = chain.from_iterable(map(pieces_of, cohort.members))
        groups = [list(pieces)] if len(cohort.members) > 1 else ([piece] for piece in pieces)
        return [block(*zip(*group, strict=True)) for group in groups if group]

    def pieces_of(client: Client) -> Iterator[tuple[Tensor, ...]]:
        targets = client.train.labels, client.folds(FOLDS), client.trusted
        return client.train.with_targets(*targets).batches(most_rows(described))

    def block(inputs: Sequence[Tensor], *targets: Sequence[Tensor]) -> Rows:
        x = Bags.of(inputs, terms) if terms else Vectors([prepare(each) for each in inputs])
        return Rows(x, *(torch.cat(list(each)) for each in targets))

    def prepare(x: Tensor) -> Tensor:
        return described.prepare(x).nan_to_num_().clamp_(-LARGEST, LARGEST)

    blocks = cohort.cached("blocks", make)
    if blocks and isinstance(bags := blocks[0].x, Bags):
        cohort.rows_apart = len(cohort.members) + sum(bags.used_apart)  # Each has the bias too.
    return blocks


def raise_cache_lost() -> NoReturn:
    """Fail a task that lacks what an earlier exchange of its round left in memory.

    A restart does not lead here: the loop plays the round again from its first exchange.
    """
    raise RuntimeError("An earlier exchange of this round has not reached this process.")


def vectors_of(client: Client) -> Tensor:
    """[N, D], as a network takes them."""
    return client.description.prepare(client.train.inputs.take(client.train.rows))


def outputs_of(description: Description) -> int:
    """The scores that a model gives a sample. For two classes one is enough."""
    return 1 if description.num_classes == 2 else description.num_classes
