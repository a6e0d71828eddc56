"""All that passes between the server and a client."""

import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

# Ends the name of the numbers of the rows that a tensor is cut to. See `some_rows`.
ROWS = "/(rows)"
DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


@dataclass(frozen=True)
class Message:
    """Named tensors, and scalars that JSON can hold. Neither side changes one once it is sent."""

    tensors: Tensors = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_groups(cls, **groups: Tensors) -> "Message":
        """A message with several sets of tensors, each under the names `<group>/<name>`."""
        return cls({f"{key}/{name}": t for key, own in groups.items() for name, t in own.items()})

    def group(self, key: str) -> dict[str, Tensor]:
        prefix = f"{key}/"
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}

    @property
    def weights(self) -> dict[str, Tensor]:
        """The tensors outside any group."""
        return {name: each for name, each in self.tensors.items() if "/" not in name}

    @cached_property
    def is_finite(self) -> bool:
        numbers = [each for each in self.scalars.values() if isinstance(each, float)]
        # A sum is finite only if all of its terms are, and is far cheaper than testing each.
        floats = [each for each in self.tensors.values() if each.is_floating_point()]
        return all(map(math.isfinite, [*numbers, *_sums(floats)]))

    @cached_property
    def nbytes(self) -> int:
        """The size of the tensors' values and of the scalars as JSON."""
        return sum(each.nbytes for each in self.tensors.values()) + len(json.dumps(self.scalars))

    @cached_property
    def weight_bytes(self) -> int:
        """Of weights that a client may keep, and so be spared the next time. Cut ones are not."""
        is_cut = any(name.endswith(ROWS) for name in self.tensors)
        return 0 if is_cut else sum(each.nbytes for each in self.weights.values())

    @cached_property
    def mark(self) -> str:
        """What tells these weights from others, well enough to count bytes by."""
        weights = self.weights
        return f"{zlib.crc32(repr([*weights, *_sums(list(weights.values()))]).encode()):x}"


def _sums(tensors: Sequence[Tensor]) -> list[float]:
    """Each one's sum. If all are on one device, that takes one wait for it."""
    sums = [each.sum(dtype=torch.float32) for each in tensors]
    if len({each.device for each in sums}) > 1:
        sums = [each.cpu() for each in sums]
    return torch.stack(sums).tolist() if sums else []


def pack(message: Message, room: Callable[[int], Tensor] | None = None) -> tuple[bytes, Tensor]:
    """A JSON header, and the tensors' bytes end to end. Nothing is pickled.

    `room(size)` gives the memory for those bytes.
    """
    tensors = message.tensors
    layout = [[name, str(each.dtype), each.shape] for name, each in tensors.items()]
    header = json.dumps([layout, message.scalars]).encode()
    filled = (each for each in tensors.values() if each.numel())
    parts = [each.contiguous().view(-1).view(torch.uint8) for each in filled]
    if not parts:
        return header, torch.empty(0, dtype=torch.uint8)
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    return header, torch.cat(parts, out=room(sum(map(len, parts))) if room else None).cpu()


def unpack(header: bytes, body: Tensor) -> Message:
    """Each tensor gets memory of its own: `torch.save` refuses views of one buffer in two types."""
    layout, scalars = json.loads(header)
    sizes = [torch.Size(shape).numel() * DTYPES[dtype].itemsize for _, dtype, shape in layout]
    tensors = {
        name: part.clone().view(DTYPES[dtype]).view(shape)
        for (name, dtype, shape), part in zip(layout, body.split(sizes), strict=True)
    }
    return Message(tensors, scalars)
