"""A selection of rows with their targets, batched by indexing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fedbeat.data.inputs.batches import Inputs, Tokens

# Texts are sorted by length among this many batches' worth, which saves most of the padding.
BATCHES_PER_SORT = 16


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
        return self.rows.shape[0]

    def __getitem__(self, index: Tensor | slice) -> "Samples":
        return Samples(
            self.inputs, self.rows[index], tuple(target[index] for target in self.targets)
        )

    def with_targets(self, *targets: Tensor) -> "Samples":
        """Return the same rows with other targets, each [N, …], such as soft labels or weights."""
        return Samples(self.inputs, self.rows, targets)

    def batches(self, size: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield every sample once, in order."""
        for start in range(0, len(self), size):
            yield self[start : start + size]._batch()

    def batch_count(self, size: int) -> int:
        """Return the number of batches that `shuffled` yields."""
        return 1 + len(range(size, len(self) - 1, size)) if len(self) else 0

    def shuffled_batches(self, size: int, random: torch.Generator) -> Iterator[tuple[Tensor, ...]]:
        return (samples._batch() for samples in self.shuffled(size, random))

    def shuffled(self, size: int, random: torch.Generator) -> Iterator["Samples"]:
        """Yield batches in random order, never of one sample: batch norm cannot train on one.

        A last single sample joins the batch before it. An only sample is shown twice, which
        leaves its mean loss as it is.
        """
        if len(self) == 0:
            return
        order = torch.randperm(len(self), generator=random)
        shuffled = self[order.repeat(2) if len(self) == 1 else order]
        spans = list(pairwise([0, *range(size, len(shuffled) - 1, size), len(shuffled)]))
        if (by_length := shuffled.by_length(within=BATCHES_PER_SORT * size)) is not None:
            shuffled = shuffled[by_length]
            spans = [spans[index] for index in torch.randperm(len(spans), generator=random)]
        for start, end in spans:
            yield shuffled if len(spans) == 1 else shuffled[start:end]

    def by_length(self, within: int | None = None) -> Tensor | None:
        """Return the order that sorts texts by length, in blocks of `within`. None if no texts."""
        if not isinstance(self.inputs, Tokens):
            return None
        lengths = self.inputs.starts[self.rows + 1] - self.inputs.starts[self.rows]
        groups = torch.arange(len(self)) // (within or len(self))
        return (groups * (lengths.max() + 1) + lengths).argsort(stable=True)

    def _batch(self) -> tuple[Tensor, ...]:
        return (self.inputs.take(self.rows), *self.targets)
