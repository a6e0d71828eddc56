"""Weights that a site has just been sent, as for scoring, are not sent again for training."""

from torch import Tensor

from fedbeat.federation.message import Message, Tensors

# The scalar of an order without its weights that lists the names of all its tensors, in order.
TENSOR_NAMES = "names"


class WeightCache:
    """The weights of the last task that had any. A site and the coordinator each keep a cache."""

    def __init__(self) -> None:
        self._weights: Tensors = {}
        self._versions: list[int] = []  # torch counts a tensor's changes in place.

    def check_and_update(self, message: Message) -> bool:
        """At the coordinator, return whether the site has these weights, and note that it will."""
        if not message.weight_bytes:
            return False
        cached, cached_versions = self._weights, self._versions
        self._weights = message.weights
        self._versions = [tensor._version for tensor in self._weights.values()]
        return cached.keys() == self._weights.keys() and all(
            tensor._version == version and _are_equal(tensor, self._weights[name])
            for (name, tensor), version in zip(cached.items(), cached_versions, strict=True)
        )

    def restore(self, order: Message) -> Message:
        """At a site, return the order with its weights, and keep any new ones."""
        if TENSOR_NAMES in order.scalars:
            available = {**self._weights, **order.tensors}
            tensors = {name: available[name] for name in order.scalars[TENSOR_NAMES]}
            return Message(tensors, order.scalars)
        if order.weight_bytes:
            self._weights = order.weights
        return order


def without_weights(order: Message) -> Message:
    weights = order.weights
    others = {name: tensor for name, tensor in order.tensors.items() if name not in weights}
    return Message(others, {**order.scalars, TENSOR_NAMES: list(order.tensors)})


def _are_equal(first: Tensor, second: Tensor) -> bool:
    are_alike = (first.dtype, first.device) == (second.dtype, second.device)
    return first is second or (are_alike and first.equal(second))
