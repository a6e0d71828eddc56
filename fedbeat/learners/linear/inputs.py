"""A client's inputs as matrices: dense vectors, or texts as sparse bags of terms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from fedbeat.federation.message import Tensors
from fedbeat.learners.exact import in_units, sum_in_units
from fedbeat.learners.linear.terms import Bags
from fedbeat.learners.rows import Rows


@dataclass(frozen=True)
class Vectors:
    """A matrix of rows by inputs, in parts.

    Each client's part is multiplied on its own, since a product's rounding depends on its shape.
    """

    parts: Sequence[Tensor]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @cached_property
    def squared_lengths(self) -> Tensor:
        return torch.cat([part.square().sum(1) for part in self.parts])

    def times(self, weights: Tensor) -> Tensor:
        """Return the scores, [N, M], of M models, [1 + D, M] with the bias first."""
        table = weights[1:].clone()  # Aligned in memory, wherever the message came from.
        return torch.cat([part @ table for part in self.parts]).add_(weights[0])

    def gradient(self, errors: Tensor) -> Tensor:
        """Return the gradient by the weights, [1 + D, M], from that by the scores, [M, N]."""
        return torch.cat([errors.sum(1)[None], reduce(torch.add, self._gradients(errors)).T])

    def gradient_in_units(self, errors: Tensor) -> Tensor:
        """Return `gradient` in whole units, as int64."""
        total = torch.zeros(len(errors), self.parts[0].shape[1], dtype=torch.float64)
        for gradient in self._gradients(errors):
            total += in_units(gradient)
        return torch.cat([sum_in_units(errors)[None], total.T.long()])

    def _gradients(self, errors: Tensor) -> Iterator[Tensor]:
        by_part = errors.split([len(part) for part in self.parts], 1)
        return (
            part_errors.contiguous() @ part
            for part_errors, part in zip(by_part, self.parts, strict=True)
        )


def input_blocks(rows: Rows, terms: Tensors) -> list[tuple[slice, Vectors | Bags]]:
    """Return the inputs in blocks whose scores fit in memory, each with the rows that it holds.

    Texts need their `terms` the first time. Several small clients share one block.
    """

    def make_blocks() -> list[tuple[slice, Vectors | Bags]]:
        batches, blocks, start = rows.batches(), [], 0
        for group in [list(batches)] if len(rows.samples) > 1 else ([batch] for batch in batches):
            inputs = Bags.of(group, terms) if rows.description.kind == "text" else Vectors(group)
            blocks.append((slice(start, start + len(inputs)), inputs))
            start += len(inputs)
        return blocks

    return rows.remember("input blocks", make_blocks)


def inputs_by_client(rows: Rows, terms: Tensors) -> list[list[np.ndarray | csr_array]]:
    """Return each client's matrices of rows by inputs, as they would be if it were alone."""
    blocks = [inputs for _, inputs in input_blocks(rows, terms)]
    matrices: list[np.ndarray | csr_array] = []
    for block in blocks:
        matrices += [block.by_text] if isinstance(block, Bags) else map(Tensor.numpy, block.parts)
    if len(rows.samples) == 1:
        return [matrices]
    whole = matrices[0] if isinstance(blocks[0], Bags) else np.concatenate(matrices)
    return [[whole[start:end]] for start, end in pairwise(accumulate(rows.sizes, initial=0))]
