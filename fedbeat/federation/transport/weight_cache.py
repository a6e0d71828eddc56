"""A weight that the receiver holds is not sent again: one that is frozen, or was just scored."""

import json
import zlib
from base64 import b64decode, b64encode
from functools import lru_cache

from torch import Tensor

from fedbeat.federation.message import Message, without_group

# The scalar of a message whose weights the receiver is to keep. If tensors were left out, it lists
# the names of all tensors in order. Those of a large network can outweigh its trained weights, so
# the list is compressed.
TENSOR_NAMES = "_names"
MAX_NAMES_BYTES = 2**24


class WeightCache:
    """The last weight of each name that crossed a link. The sender and the receiver each keep one.

    A tensor in a group is never kept, but is left out if it equals the weight of its name.
    """

    def __init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        self._versions: dict[str, int] = {}  # torch counts a tensor's changes in place.

    def omit_held(self, message: Message) -> Message:
        """At the sender, return the message without what the receiver holds. It must be sent."""
        if not message.may_be_cached:
            return message
        held = set()
        for name, tensor in message.weights.items():
            if self._holds(name, tensor):
                held.add(name)
            self._weights[name], self._versions[name] = tensor, tensor._version
        for name, tensor in message.tensors.items():
            if "/" in name and self._holds(without_group(name), tensor):
                held.add(name)
        tensors = {name: tensor for name, tensor in message.tensors.items() if name not in held}
        names = _compress(tuple(message.tensors)) if held else ""
        return Message(tensors, {**message.scalars, TENSOR_NAMES: names})

    def restore(self, message: Message) -> Message:
        """At the receiver, undo `omit_held`, and keep the message's weights."""
        if TENSOR_NAMES not in message.scalars:
            return message
        scalars, arrived = dict(message.scalars), message.tensors
        names = scalars.pop(TENSOR_NAMES)
        self._weights |= message.weights
        tensors = {
            name: arrived[name] if name in arrived else self._weights[without_group(name)]
            for name in (_decompress(names) if names else arrived)
        }
        return Message(tensors, scalars)

    def clear(self) -> None:
        """At the sender, assume that the receiver holds nothing."""
        self._weights.clear()

    def _holds(self, name: str, tensor: Tensor) -> bool:
        held = self._weights.get(name)
        if held is None or held._version != self._versions[name]:
            return False
        are_alike = (held.dtype, held.device) == (tensor.dtype, tensor.device)
        return held is tensor or (are_alike and held.equal(tensor))


@lru_cache(maxsize=8)
def _compress(names: tuple[str, ...]) -> str:
    return b64encode(zlib.compress(json.dumps(names).encode())).decode()


def _decompress(text: str) -> list[str]:
    try:
        return json.loads(zlib.decompressobj().decompress(b64decode(text), MAX_NAMES_BYTES))
    except (zlib.error, RecursionError) as error:
        raise ValueError("The names of the tensors cannot be read.") from error
