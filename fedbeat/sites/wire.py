"""A `Message` as safetensors, with its scalars as JSON in the header. Nothing is trusted."""

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch

import fedbeat
from fedbeat.federation.message import Message

# Raise it with any change to what coordinator and sites say to each other.
PROTOCOL = 3
DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class Garbled(ValueError):
    """The content is no message of ours."""


def version() -> str:
    return f"fedbeat {fedbeat.__version__} (protocol {PROTOCOL})"


def to_bytes(message: Message) -> bytes:
    tensors, seen = {}, set()
    for name, each in message.tensors.items():
        own = each.detach().cpu().contiguous()
        memory = own.untyped_storage().data_ptr()
        tensors[name] = own.clone() if memory in seen else own  # The format shares no memory.
        seen.add(memory)
    notes = {"order": list(tensors), "scalars": message.scalars}
    return safetensors.torch.save(tensors, {"notes": json.dumps(notes)})


def from_bytes(content: Any) -> Message:
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes = json.loads(header["__metadata__"]["notes"])
        message = Message({name: tensors[name] for name in notes["order"]}, notes["scalars"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise Garbled from error
    if not isinstance(message.scalars, dict) or any(
        t.dtype not in DTYPES for t in tensors.values()
    ):
        raise Garbled
    return message


def are_counts(metrics: Any) -> bool:
    """Whether this is what `Client.leave` gives: by name, a total and a count or None."""
    try:
        pairs = [
            [np.asarray(each) for each in pair if each is not None] for pair in metrics.values()
        ]
        return all(len(pair) == 2 and pair[0] is not None for pair in metrics.values()) and all(
            np.broadcast_shapes(*(each.shape for each in pair)) == pair[0].shape
            and all(each.dtype.kind in "if" and np.isfinite(each).all() for each in pair)
            for pair in pairs
        )
    except (AttributeError, TypeError, ValueError, IndexError, KeyError):
        return False
