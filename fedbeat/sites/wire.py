"""A `Message` as safetensors, with its scalars as JSON in the header. Nothing is trusted."""

import json
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

import fedbeat
from fedbeat.federation.message import Message

# Raise this number with any change to what coordinator and sites say to each other.
PROTOCOL = 4
MAX_TEXT_LENGTH = 2000
# Deeper or larger values are valid JSON, but overflow Python's stack or a float when they are used.
MAX_DEPTH, MAX_INTEGER_BITS = 64, 512
# What Python raises when content lacks a key, or has another type or size than its reader expects.
MISFIT_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class MalformedMessage(ValueError):
    """The bytes are not a message that `to_bytes` could have written."""


def version() -> str:
    return f"fedbeat {fedbeat.__version__} (protocol {PROTOCOL})"


def to_bytes(message: Message) -> bytes:
    """Serialise through NumPy, since `safetensors.torch` is slow for small messages."""
    arrays = {name: _as_array(tensor) for name, tensor in message.tensors.items()}
    notes = {"order": list(arrays), "scalars": message.scalars}
    return safetensors.numpy.save(arrays, {"notes": json.dumps(notes)})


def from_bytes(content: Any) -> Message:
    try:
        arrays = safetensors.numpy.load(content)
        header_length = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + header_length])
        notes = json.loads(header["__metadata__"]["notes"])
        tensors = {name: _as_tensor(arrays[name]) for name in notes["order"]}
        message = Message(tensors, notes["scalars"])
    except (safetensors.SafetensorError, RuntimeError, *MISFIT_ERRORS) as error:
        raise MalformedMessage from error
    is_valid = (
        notes["order"] == list(tensors)
        and len(tensors) == len(arrays)
        and all(map(_is_valid_tensor, tensors.values()))
        and isinstance(message.scalars, dict)
        and _is_within_limits(message.scalars)
    )
    if not is_valid:
        raise MalformedMessage
    return message


def _is_valid_tensor(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool:  # Torch's behaviour is undefined for a byte other than 0 and 1.
        return bool((tensor.view(torch.uint8) <= 1).all())
    return tensor.dtype in DTYPES


def _is_within_limits(scalars: dict[str, Any]) -> bool:
    """Return whether parsed JSON keeps to `MAX_DEPTH` and `MAX_INTEGER_BITS`."""
    containers: list[Any] = [scalars]
    for _ in range(MAX_DEPTH):
        children = []
        for container in containers:
            for value in container.values() if type(container) is dict else container:
                kind = type(value)
                if kind is int and value.bit_length() > MAX_INTEGER_BITS:
                    return False
                if kind is list or kind is dict:
                    children.append(value)
        if not children:
            return True
        containers = children
    return False


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so its bits travel as uint16."""
    tensor = tensor.detach().cpu().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _as_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def sanitize_lines(text: Any) -> str:
    """Sanitize a message line by line, so that the lines of a mapping in it can be pasted."""
    return "\n".join(map(sanitize, str(text)[: 4 * MAX_TEXT_LENGTH].split("\n")))


def sanitize(text: Any) -> str:
    """Return another party's text, shortened, and without anything that could steer a terminal."""
    text = str(text)[:MAX_TEXT_LENGTH]
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)
