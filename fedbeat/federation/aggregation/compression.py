"""Sending a change in fewer bytes. Each codec takes a vector, and gives it back roughly."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors

Compression = Literal["fp16", "int8", "topk"]

BLOCK = 256


class Codec(Protocol):
    def encode(self, vector: Tensor) -> Tensors: ...

    def decode(self, parts: Tensors, size: int) -> Tensor: ...


class Exact:
    def encode(self, vector: Tensor) -> Tensors:
        return {"values": vector}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        return parts["values"]


class Half:
    def encode(self, vector: Tensor) -> Tensors:
        return {"values": vector.half()}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        return parts["values"].float()


class Int8:
    """A byte for each value, and a scale for each block, so that one large value harms few."""

    def encode(self, vector: Tensor) -> Tensors:
        blocks = _in_blocks(vector)
        scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        values = (blocks / scales).round().to(torch.int8).flatten()[: len(vector)]
        return {"values": values, "scales": scales}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        return (_in_blocks(parts["values"]) * parts["scales"]).flatten()[:size]


@dataclass(frozen=True)
class TopK:
    """The share of the values that is largest in size, as fp16, with their positions."""

    share: float

    def encode(self, vector: Tensor) -> Tensors:
        positions = vector.abs().topk(math.ceil(self.share * len(vector)), sorted=False).indices
        return {"values": vector[positions].half(), "positions": positions.int()}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        values = parts["values"].float()
        positions = parts["positions"].long().clamp(0, size - 1)  # A site may send anything.
        return values.new_zeros(size).scatter_(0, positions, values)


def _in_blocks(vector: Tensor) -> Tensor:
    return nn.functional.pad(vector, (0, -len(vector) % BLOCK)).view(-1, BLOCK)
