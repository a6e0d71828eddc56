"""How the clients' trained weights become the server's next weights.

client:  keep personal and frozen weights → change → `on_client` steps → compress
server:  decompress → clip → merge → `on_server` steps → the server's optimiser

A change is the trained weights minus the sent ones, as one float32 vector of shape [size].
The error of its compression is added to the client's next change.

Batch norm's running statistics and integer tensors are averaged as they are, since a step or a
rounding could make a variance negative.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedbeat.errors import require
from fedbeat.federation.aggregation.compression import Codec
from fedbeat.federation.aggregation.merging import clip_change, create_merger
from fedbeat.federation.aggregation.options import Aggregation, personal_names
from fedbeat.federation.message import Message, Tensors

# Batch norm's statistics are averaged as they are: a step could make a variance negative.
RUNNING_STATISTICS = ("running_mean", "running_var")


class Update:
    """The form in which trained weights travel back. Both ends derive it from the sent weights.

    Args:
        frozen: The names of the weights that training leaves as they are, and that do not travel.

    Attributes:
        personal: The names of the weights that stay with each client.
        frozen: The names of the frozen weights that are not personal.
        shared: The other weights, as they were sent.
    """

    def __init__(self, sent: Tensors, options: Aggregation, frozen: Collection[str] = ()) -> None:
        self.options = options
        self.personal = personal_names(sent, options.personal) if options.personal else []
        self.frozen = set(frozen).difference(self.personal)
        kept = self.frozen.union(self.personal)
        self.shared = {name: tensor for name, tensor in sent.items() if name not in kept}

    def encode(self, trained: Tensors, memory: dict[str, Any]) -> Tensors:
        """Return the tensors that a client sends for its trained weights.

        Args:
            memory: The client's own, changed in place. It holds the steps' state, and the error of
                the compression, which is added to the next change.
        """
        if (codec := self._codec) is None:
            return {name: trained[name] for name in self.shared}
        change = self.change_to(trained)
        for index, step in enumerate(self.options.steps_with("on_client")):
            change = step.on_client(change, memory.setdefault(str(index), {}))
        if not self.options.compress:
            return self._name_tensors(codec.encode(change), trained)
        feedback = memory.setdefault("feedback", {})
        change = change + feedback.get("residue", 0)
        parts = codec.encode(change)
        feedback["residue"] = change - codec.decode(parts, len(change))
        return self._name_tensors(parts, trained)

    def decode(self, reply: Message) -> Tensors:
        """Return the shared weights of the client that sent this reply."""
        if (codec := self._codec) is None:
            return {name: reply.tensors[name] for name in self.shared}
        change = codec.decode(reply.group("change"), self.size)
        return self.apply_change(change, reply.tensors)

    @property
    def like(self) -> Tensors:
        """Tensors with the names, shapes and dtypes of what `encode` returns."""
        if (codec := self._codec) is None:
            return self.shared
        return self._name_tensors(codec.encode(torch.zeros(self.size)), self.shared)

    def change_to(self, weights: Tensors) -> Tensor:
        """Return the change from the sent weights to these, [size]."""
        pairs = ((weights[name], sent) for name, sent in self._learned.items())
        return torch.cat([(new - old.to(new.device)).float().flatten() for new, old in pairs])

    def apply_change(self, change: Tensor, statistics: Tensors) -> Tensors:
        """Return the shared weights after a change. `statistics` gives those that it leaves out."""
        changed = {
            name: self.shared[name].to(part.device) + part.to(self.shared[name].dtype)
            for name, part in self.unflatten(change).items()
        }
        return {
            name: changed[name] if name in changed else statistics[name] for name in self.shared
        }

    def unflatten(self, vector: Tensor) -> Tensors:
        """Split a vector of shape [size] into views with the weights' names and shapes."""
        parts = vector.split([tensor.numel() for tensor in self._learned.values()])
        pairs = zip(self._learned.items(), parts, strict=True)
        return {name: part.view(sent.shape) for (name, sent), part in pairs}

    @cached_property
    def size(self) -> int:
        """The length of a change."""
        return sum(tensor.numel() for tensor in self._learned.values())

    @cached_property
    def statistics(self) -> Tensors:
        """The shared tensors that a change leaves out: running statistics and integers."""
        return {name: tensor for name, tensor in self.shared.items() if name not in self._learned}

    @cached_property
    def _learned(self) -> Tensors:
        return {
            name: tensor
            for name, tensor in self.shared.items()
            if tensor.is_floating_point() and not name.endswith(RUNNING_STATISTICS)
        }

    @cached_property
    def _codec(self) -> Codec | None:
        """The options' codec, or None if no weight is learned and so there is no change."""
        return self.options.codec if self.options.codec and self._learned else None

    def _name_tensors(self, encoded_change: Tensors, weights: Tensors) -> Tensors:
        """Return the encoded change as the group `change`, beside the statistics in `weights`."""
        statistics = {name: weights[name] for name in self.statistics}
        return {**Message.of_groups(change=encoded_change).tensors, **statistics}


class WeightAggregator:
    """The server's end: it takes in one reply after another, and returns the next weights."""

    def __init__(
        self, sent: Tensors, options: Aggregation, with_variance: bool, frozen: Collection[str]
    ) -> None:
        self.update = Update(sent, options, frozen)
        self.with_variance = with_variance
        # The server's steps see frozen weights too, so that their memory still fits if one thaws.
        self._whole = Update(sent, options)
        self._sent = sent
        self._options = options
        if sent:
            for pattern in options.personal or ():
                require(
                    personal_names(sent, [pattern]),
                    f"trainer.personal: '{pattern}' matches no weight. "
                    f"They are: {', '.join(sent)}.",
                )
            require(self._whole.shared, "trainer.personal leaves no weight to share.")
        # A user's step that merges needs every client's change. The merger still gives statistics.
        self._merging_step = next(iter(options.steps_with("merge")), None)
        self._merger = create_merger(options.merge, with_variance)
        self._changes: list[Tensor] = []
        self._reply_weights: list[float] = []

    def add(self, reply: Message, reply_weight: float) -> None:
        if not (reply_weight and self.update.shared):
            return
        weights = clip_change(self.update.decode(reply), self.update.shared, self._options.clip)
        self._merger.add(weights, reply_weight)
        if self._merging_step:
            self._changes.append(self._whole.change_to({**self._sent, **weights}))
            self._reply_weights.append(reply_weight)

    def merged(self) -> Tensors:
        """Return the mean or median of the replies so far, which is empty if none trained."""
        return self._merger.mean() if self._merger.total else {}

    def apply_server_steps(self, merged: Tensors, memory: dict[str, Any]) -> Tensors:
        """Return the next weights, from the clients' merged ones, which are empty if none trained.

        Personal weights stay as they were sent. `memory` holds the steps' state.
        """
        if not merged:
            return self._sent
        merged = {**self._sent, **merged}
        steps = self._options.steps_with("on_server")
        if not (steps or self._merging_step):
            return merged
        change = self._whole.change_to(merged)
        if self._merging_step:
            shares = change.new_tensor(self._reply_weights)
            change = self._merging_step.merge(torch.stack(self._changes), shares / shares.sum())
        for index, step in enumerate(steps):
            change = step.on_server(change, memory.setdefault(str(index), {}))
        weights = self._whole.apply_change(change, merged)
        require(
            Message(weights).is_finite,
            "The server's step gave weights that are not finite. Check --trainer.steps, or "
            "lower --trainer.server_lr.",
        )
        return {**self._sent, **weights}

    def variance(self) -> Tensors:
        return self._merger.variance()
