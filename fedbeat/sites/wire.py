"""A `Message` as safetensors, with its scalars as JSON in the header. Nothing is trusted."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

import fedbeat
from fedbeat.federation.message import Message

# Raise it with any change to what coordinator and sites say to each other.
PROTOCOL = 4
DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class Garbled(ValueError):
    """The content is no message of ours."""


def version() -> str:
    return f"fedbeat {fedbeat.__version__} (protocol {PROTOCOL})"


def to_bytes(message: Message) -> bytes:
    """By way of NumPy: safetensors' own way for torch costs more than a small message's journey."""
    arrays = {name: _as_array(each) for name, each in message.tensors.items()}
    notes = {"order": list(arrays), "scalars": message.scalars}
    return safetensors.numpy.save(arrays, {"notes": json.dumps(notes)})


def from_bytes(content: Any) -> Message:
    try:
        arrays = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes = json.loads(header["__metadata__"]["notes"])
        tensors = {name: _as_tensor(arrays[name]) for name in notes["order"]}
        message = Message(tensors, notes["scalars"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise Garbled from error
    if not isinstance(message.scalars, dict) or {t.dtype for t in tensors.values()} - DTYPES:
        raise Garbled
    return message


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so its bits travel as uint16."""
    own = tensor.detach().cpu().contiguous()
    return (own.view(torch.uint16) if own.dtype == torch.bfloat16 else own).numpy()


def _as_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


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
