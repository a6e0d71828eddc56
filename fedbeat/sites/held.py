"""Weights that a site has just been sent do not travel again, as after scoring they would."""

from torch import Tensor

from fedbeat.federation.message import Message, Tensors

# In an order without its weights: the names of all of its tensors, in order.
NAMES = "names"


class LastWeights:
    """Those of the last task that had any. A site and the coordinator each keep them."""

    def __init__(self) -> None:
        self._weights: Tensors = {}
        self._versions: list[int] = []

    def has(self, message: Message) -> bool:
        """At the coordinator: whether the site holds these. From now on it does."""
        if not message.weight_bytes:
            return False
        before, versions = self._weights, self._versions
        self._weights = weights = message.weights
        self._versions = [each._version for each in weights.values()]
        return before.keys() == weights.keys() and all(
            old._version == version and (old is weights[name] or _are_equal(old, weights[name]))
            for (name, old), version in zip(before.items(), versions, strict=True)
        )

    def restored(self, order: Message) -> Message:
        """At a site: the order with its weights."""
        if NAMES in order.scalars:
            known = {**self._weights, **order.tensors}
            return Message({name: known[name] for name in order.scalars[NAMES]}, order.scalars)
        if order.weight_bytes:
            self._weights = order.weights
        return order


def without_weights(order: Message) -> Message:
    weights = order.weights
    rest = {name: each for name, each in order.tensors.items() if name not in weights}
    return Message(rest, {**order.scalars, NAMES: list(order.tensors)})


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and first.equal(second)
