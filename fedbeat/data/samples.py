"""A selection of rows with their targets, batched by indexing."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.data.inputs import Inputs


@dataclass(frozen=True)
class Samples:
    """Some rows of a source. A batch is the tuple `(inputs, *targets)`.

    Args:
        inputs: The inputs of the whole source. They are shared, never copied.
        rows: Row ids, [N].
        targets: Tensors with one entry per row. The first holds the labels, if there are any.
    """

    inputs: Inputs
    rows: Tensor
    targets: tuple[Tensor, ...] = ()

    @property
    def labels(self) -> Tensor:
        return self.targets[0]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Samples":
        return Samples(self.inputs, self.rows[index], tuple(each[index] for each in self.targets))

    def with_targets(self, *targets: Tensor) -> "Samples":
        return Samples(self.inputs, self.rows, targets)

    def batches(self, size: int) -> Iterator[tuple[Tensor, ...]]:
        """Every sample once, in order."""
        for start in range(0, len(self), size):
            yield self[start : start + size]._batch()

    def shuffled_batches(self, size: int, random: torch.Generator) -> Iterator[tuple[Tensor, ...]]:
        """Every sample once, in random order, and never one alone: batch norm cannot train on one.

        A last single sample joins the batch before it. An only sample is shown twice, which
        leaves its mean loss as it is.
        """
        if len(self) == 0:
            return
        order = torch.randperm(len(self), generator=random).repeat(2 if len(self) == 1 else 1)
        cuts = list(range(size, len(order) - 1, size))
        for index in order.tensor_split(cuts):
            yield self[index]._batch()

    def _batch(self) -> tuple[Tensor, ...]:
        return (self.inputs.take(self.rows), *self.targets)
