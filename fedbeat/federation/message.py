"""All that passes between the server and a client."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]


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

    @cached_property
    def nbytes(self) -> int:
        """The size of the tensors' values and of the scalars as JSON."""
        return sum(each.nbytes for each in self.tensors.values()) + len(json.dumps(self.scalars))


def pack(message: Message, room: Callable[[int], Tensor] | None = None) -> tuple[bytes, Tensor]:
    """A JSON header, and the tensors' bytes end to end. Nothing is pickled.

    `room(size)` gives the memory for those bytes.
    """
    tensors = message.tensors
    layout = [[name, str(each.dtype), each.shape] for name, each in tensors.items()]
    header = json.dumps([layout, message.scalars]).encode()
    # Widest elements first, so that each tensor starts at a multiple of its element size.
    ordered = sorted(tensors.values(), key=lambda each: -each.itemsize)
    parts = [each.contiguous().view(-1).view(torch.uint8) for each in ordered if each.numel()]
    if not parts:
        return header, torch.empty(0, dtype=torch.uint8)
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    return header, torch.cat(parts, out=room(sum(map(len, parts))) if room else None).cpu()


def unpack(header: bytes, body: Tensor) -> Message:
    layout, scalars = json.loads(header)
    tensors, start = {}, 0
    for name, dtype, shape in sorted(layout, key=lambda entry: -_DTYPES[entry[1]].itemsize):
        end = start + torch.Size(shape).numel() * _DTYPES[dtype].itemsize
        values = body[start:end] if end > start else torch.empty(0, dtype=_DTYPES[dtype])
        tensors[name], start = values.view(_DTYPES[dtype]).view(shape), end
    return Message({name: tensors[name] for name, *_ in layout}, scalars)


_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
