"""The message, which is all that passes between the server and a client."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

# A row-sparse tensor `name` travels with its row indices, under `name + ROWS`.
ROWS = "/(rows)"
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


@dataclass(frozen=True)
class Message:
    """Named tensors, and scalars that JSON can hold. Neither side changes a message once sent."""

    tensors: Tensors = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_groups(cls, **groups: Tensors) -> "Message":
        """Return a message with several sets of tensors, under the names `<group>/<name>`."""
        tensors = {
            f"{key}/{name}": tensor
            for key, group in groups.items()
            for name, tensor in group.items()
        }
        return cls(tensors)

    def group(self, key: str) -> dict[str, Tensor]:
        """Return the tensors of one group, without the group's prefix in their names."""
        prefix = f"{key}/"
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }

    @property
    def weights(self) -> dict[str, Tensor]:
        """The tensors outside any group, which by convention are a model's weights."""
        return {name: tensor for name, tensor in self.tensors.items() if "/" not in name}

    @cached_property
    def is_finite(self) -> bool:
        """Whether no tensor, and no scalar at the top level, is NaN or infinite."""
        numbers = [value for value in self.scalars.values() if isinstance(value, float)]
        # A sum is finite only if all of its terms are, and is far cheaper than testing every term.
        floats = [tensor for tensor in self.tensors.values() if tensor.is_floating_point()]
        return all(map(math.isfinite, [*numbers, *_sum_each(floats)]))

    @cached_property
    def nbytes(self) -> int:
        """The size in bytes of the tensors' values and of the scalars as JSON."""
        tensor_bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        return tensor_bytes + len(json.dumps(self.scalars))

    @cached_property
    def may_be_cached(self) -> bool:
        """Whether a client keeps the weights, so that they need not be sent again.

        A client keeps nothing of a message with row-sparse tensors.
        """
        return bool(self.tensors) and not any(name.endswith(ROWS) for name in self.tensors)


def without_group(name: str) -> str:
    """Return a tensor's name without the prefixes that `Message.of_groups` adds."""
    return name.rpartition("/")[2]


def _sum_each(tensors: Sequence[Tensor]) -> list[float]:
    """Return the sum of each tensor. Tensors on one GPU take a single synchronisation."""
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors]
    if len({total.device for total in sums}) > 1:
        sums = [total.cpu() for total in sums]
    return torch.stack(sums).tolist() if sums else []


def pack(message: Message, allocate: Callable[[int], Tensor] | None = None) -> tuple[bytes, Tensor]:
    """Return a JSON header, and a body with the tensors' bytes end to end. Nothing is pickled.

    Args:
        allocate: Takes a size in bytes, and returns the uint8 tensor to write the body to.
    """
    layout = [[name, str(tensor.dtype), tensor.shape] for name, tensor in message.tensors.items()]
    header = json.dumps([layout, message.scalars]).encode()
    non_empty = (tensor for tensor in message.tensors.values() if tensor.numel())
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in non_empty]
    if not parts:
        return header, torch.empty(0, dtype=torch.uint8)
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    buffer = allocate(sum(map(len, parts))) if allocate else None
    return header, torch.cat(parts, out=buffer).cpu()


def unpack(header: bytes, body: Tensor) -> Message:
    """Return the message that `pack` turned into this header and body."""
    layout, scalars = json.loads(header)
    sizes = [torch.Size(shape).numel() * DTYPES[dtype].itemsize for _, dtype, shape in layout]
    # Each tensor is a copy, since `torch.save` refuses views of one buffer in two dtypes.
    tensors = {
        name: part.clone().view(DTYPES[dtype]).view(shape)
        for (name, dtype, shape), part in zip(layout, body.split(sizes), strict=True)
    }
    return Message(tensors, scalars)
