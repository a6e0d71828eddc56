"""`Inputs`, the interface that batches come from, and its forms for arrays, files and tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

Kind = Literal["image", "vector", "text"]

PADDING = 0
BAG_WIDTH = 1024
MAX_BYTES_IN_MEMORY = 2**30


class Inputs(Protocol):
    """The inputs of a source, addressed by row id: a sample's position in the source."""

    @property
    def kind(self) -> Kind: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """One input as a network sees it: (channels, height, width), (features,) or () for text."""

    def __len__(self) -> int: ...

    def take(self, rows: Tensor) -> Tensor:
        """Return unscaled images [N, H, W, C], vectors [N, D] or padded token ids [N, L]."""


@dataclass(frozen=True)
class Arrays:
    """Images (uint8, channels last) or float vectors, in memory."""

    values: Tensor

    @property
    def kind(self) -> Kind:
        return "image" if self.values.ndim == 4 else "vector"

    @property
    def shape(self) -> tuple[int, ...]:
        *space, channels = self.values.shape[1:]
        return (channels, *space)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Tensor) -> Tensor:
        return self.values.index_select(0, rows)


@dataclass(frozen=True)
class LazyInputs:
    """Inputs that are too large for memory. `fetch(row)` reads one whenever it is needed."""

    fetch: Callable[[int], np.ndarray]
    count: int
    kind: Kind
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.count

    def take(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(np.stack([self.fetch(row) for row in rows.tolist()]))


@dataclass(frozen=True)
class Tokens:
    """Token ids of all texts end to end. Text `i` is `ids[starts[i]:starts[i + 1]]`."""

    ids: Tensor
    starts: Tensor
    texts: Collection[str] = field(default=(), repr=False)
    kind: Kind = "text"
    shape: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, rows: Tensor) -> Tensor:
        first, end = self.starts[rows, None], self.starts[rows + 1, None]
        positions = first + torch.arange(int((end - first).max()))
        ids = self.ids[positions.clamp(max=len(self.ids) - 1)]
        return ids.masked_fill(positions >= end, PADDING).long()


def fits_in_memory(num_bytes: int) -> bool:
    """Return whether decoded images of this size are kept, or read again when they are needed."""
    return num_bytes <= MAX_BYTES_IN_MEMORY


def flat_features(inputs: Inputs, rows: Tensor) -> Tensor:
    """Return one vector per sample, [N, D]: raw pixels, the features, or a bag of words."""
    raw = inputs.take(rows)
    if inputs.kind != "text":
        return raw.flatten(1).float().nan_to_num()
    bag = torch.zeros(len(rows), BAG_WIDTH)
    return bag.scatter_add_(1, raw % BAG_WIDTH, (raw != PADDING).float())
