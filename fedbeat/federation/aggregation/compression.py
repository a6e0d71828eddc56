"""Codecs that send the change of a client's weights in fewer bytes."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors

Compression = Literal["fp16", "int8", "topk"]

BLOCK_SIZE = 256


class Codec(Protocol):
    def encode(self, vector: Tensor) -> Tensors:
        """Return the tensors that travel for a float32 vector of shape [size]."""

    def decode(self, parts: Tensors, size: int) -> Tensor:
        """Return an approximation of the vector that was encoded, [size]."""


class Exact:
    """No compression."""

    def encode(self, vector: Tensor) -> Tensors:
        return {"values": vector}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        return parts["values"]


class Half:
    """Each value in half precision."""

    def encode(self, vector: Tensor) -> Tensors:
        return {"values": vector.half()}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        return parts["values"].float()


class Int8:
    """A byte for each value, and a scale for each block, so that one large value harms few."""

    def encode(self, vector: Tensor) -> Tensors:
        blocks = _split_into_blocks(vector)
        scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        values = (blocks / scales).round().to(torch.int8).flatten()[: len(vector)]
        return {"values": values, "scales": scales}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        return (_split_into_blocks(parts["values"]) * parts["scales"]).flatten()[:size]


@dataclass(frozen=True)
class TopK:
    """The given share of the values with the largest magnitudes, as fp16, with their positions."""

    share: float

    def encode(self, vector: Tensor) -> Tensors:
        count = math.ceil(self.share * len(vector))
        positions = vector.abs().topk(count, sorted=False).indices
        return {"values": vector[positions].half(), "positions": positions.int()}

    def decode(self, parts: Tensors, size: int) -> Tensor:
        values = parts["values"].float()
        positions = parts["positions"].long().clamp(0, size - 1)  # A site may send anything.
        return values.new_zeros(size).scatter_(0, positions, values)


def _split_into_blocks(vector: Tensor) -> Tensor:
    """Return the vector padded with zeros, as [blocks, BLOCK_SIZE]."""
    return nn.functional.pad(vector, (0, -len(vector) % BLOCK_SIZE)).view(-1, BLOCK_SIZE)
