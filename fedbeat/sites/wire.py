"""A `Message` as the content of one of Flower's. What arrives is not trusted."""

from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

import fedbeat
from fedbeat.federation.message import Message, pack, unpack

# Raise it with any change to what coordinator and sites say to each other.
PROTOCOL = 1
DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class Garbled(ValueError):
    """The content is no message of ours."""


def version() -> str:
    return f"fedbeat {fedbeat.__version__} (protocol {PROTOCOL})"


def to_records(message: Message) -> RecordDict:
    header, body = pack(message)
    joined = np.concatenate([body.numpy(), np.frombuffer(header, np.uint8)])
    sizes = ConfigRecord({"body": len(body)})
    return RecordDict({"sizes": sizes, "bytes": ArrayRecord({"all": Array(joined)})})


def from_records(content: RecordDict) -> Message:
    try:
        size: Any = content.config_records["sizes"]["body"]
        joined = content.array_records["bytes"]["all"].numpy()
        message = unpack(joined[size:].tobytes(), torch.from_numpy(joined[:size]))
    except (KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError) as error:
        raise Garbled from error
    is_plain = all(
        isinstance(n, str) and each.dtype in DTYPES for n, each in message.tensors.items()
    )
    if not (is_plain and isinstance(message.scalars, dict)):
        raise Garbled
    return message


def are_counts(figures: Any) -> bool:
    """Whether this is what `Client.leave` gives: by name, a total and a count or None."""
    try:
        pairs = [
            [np.asarray(each) for each in pair if each is not None] for pair in figures.values()
        ]
        return all(len(pair) == 2 and pair[0] is not None for pair in figures.values()) and all(
            np.broadcast_shapes(*(each.shape for each in pair)) == pair[0].shape
            and all(each.dtype.kind in "if" and np.isfinite(each).all() for each in pair)
            for pair in pairs
        )
    except (AttributeError, TypeError, ValueError, IndexError, KeyError):
        return False
