"""The way of trained weights.

client:  keep the personal ones → change → `on_client` steps → compress, with error feedback
server:  decompress → clip → merge → `on_server` steps → the server's optimiser
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedbeat.errors import require
from fedbeat.federation.aggregation.compression import Codec
from fedbeat.federation.aggregation.merging import WeightedMean, clipped, merger
from fedbeat.federation.aggregation.options import Aggregation, personal_names
from fedbeat.federation.message import Message, Tensors

# Statistics are averaged as they are: a step or an error could make a variance negative.
STATISTICS = ("running_mean", "running_var")


class Update:
    """How the weights that were sent out travel back. Both ends work that out alike.

    Attributes:
        personal: The names of the weights that stay with each client.
        shared: The other weights, as they were sent.
    """

    def __init__(self, sent: Tensors, options: Aggregation) -> None:
        self.options = options
        self.personal = personal_names(sent, options.personal) if options.personal else []
        self.shared = {name: each for name, each in sent.items() if name not in self.personal}

    def encoded(self, trained: Tensors, memory: dict[str, Any]) -> Tensors:
        """What a client sends. What the compression loses is added to its next change."""
        if (codec := self._codec) is None:
            return {name: trained[name] for name in self.shared}
        change = self.change(trained)
        for index, step in enumerate(self.options.steps_with("on_client")):
            change = step.on_client(change, memory.setdefault(str(index), {}))
        if self.options.compress:
            feedback = memory.setdefault("feedback", {})
            change = change + feedback.get("residue", 0)
        parts = codec.encode(change)
        if self.options.compress:
            feedback["residue"] = change - codec.decode(parts, len(change))
        return self._with_statistics(parts, trained)

    @property
    def like(self) -> Tensors:
        """Tensors with the names, shapes and types of what a client sends."""
        if (codec := self._codec) is None:
            return self.shared
        return self._with_statistics(codec.encode(torch.zeros(self.size)), self.shared)

    def decoded(self, reply: Message) -> Tensors:
        """One client's shared weights."""
        if (codec := self._codec) is None:
            return {name: reply.tensors[name] for name in self.shared}
        return self.moved(codec.decode(reply.group("change"), self.size), reply.tensors)

    def change(self, weights: Tensors) -> Tensor:
        """From the weights that were sent to these, as one float32 vector."""
        pairs = ((weights[name], sent) for name, sent in self._learnt.items())
        return torch.cat([(new - old.to(new.device)).float().flatten() for new, old in pairs])

    def moved(self, change: Tensor, statistics: Tensors) -> Tensors:
        """The shared weights after a change, with the tensors that no change covers."""
        learnt = {
            name: self.shared[name].to(part.device) + part.to(self.shared[name].dtype)
            for name, part in self.by_name(change).items()
        }
        return {name: learnt[name] if name in learnt else statistics[name] for name in self.shared}

    def by_name(self, change: Tensor) -> Tensors:
        parts = change.split([each.numel() for each in self._learnt.values()])
        pairs = zip(self._learnt.items(), parts, strict=True)
        return {name: part.view(sent.shape) for (name, sent), part in pairs}

    @cached_property
    def statistics(self) -> Tensors:
        """The shared tensors that no change covers."""
        return {name: each for name, each in self.shared.items() if name not in self._learnt}

    @cached_property
    def _codec(self) -> Codec | None:
        """None also where no weight is learnt, since there is then no change to encode."""
        return self.options.codec if self.options.codec and self._learnt else None

    @cached_property
    def _learnt(self) -> Tensors:
        return {
            name: each
            for name, each in self.shared.items()
            if each.is_floating_point() and not name.endswith(STATISTICS)
        }

    @cached_property
    def size(self) -> int:
        """That of a change."""
        return sum(each.numel() for each in self._learnt.values())

    def _with_statistics(self, parts: Tensors, weights: Tensors) -> Tensors:
        statistics = {name: weights[name] for name in self.statistics}
        return {**Message.of_groups(change=parts).tensors, **statistics}


class NewWeights:
    """The server's end: takes in one update after another, and gives the next weights."""

    def __init__(self, sent: Tensors, options: Aggregation, with_variance: bool) -> None:
        self.update, self._sent, self._options = Update(sent, options), sent, options
        for pattern in (options.personal or ()) if sent else ():
            require(
                personal_names(sent, [pattern]),
                f"trainer.personal: '{pattern}' matches no weight. They are: {', '.join(sent)}.",
            )
        require(self.update.shared or not sent, "trainer.personal leaves no weight to share.")
        self._rule = next(iter(options.steps_with("merge")), None)
        self._merged = (WeightedMean if self._rule else merger(options.merge))(with_variance)
        self._changes: list[Tensor] = []
        self._shares: list[float] = []

    def add(self, reply: Message, share: float) -> None:
        if not (share and self._sent):
            return
        weights = clipped(self.update.decoded(reply), self.update.shared, self._options.clip)
        self._merged.add(weights, share)
        if self._rule:
            self._changes.append(self.update.change(weights))
            self._shares.append(share)

    def weights(self, memory: dict[str, Any]) -> Tensors:
        return self.stepped(self._merged.mean() if self._merged.total else {}, memory)

    def stepped(self, weights: Tensors, memory: dict[str, Any]) -> Tensors:
        """From the clients' mean, which is empty if none trained. Personal weights never change."""
        if not weights:
            return self._sent
        if (steps := self._options.steps_with("on_server")) or self._rule:
            change = self.update.change(weights)
            if self._rule:
                shares = change.new_tensor(self._shares)
                change = self._rule.merge(torch.stack(self._changes), shares / shares.sum())
            for index, step in enumerate(steps):
                change = step.on_server(change, memory.setdefault(str(index), {}))
            weights = self.update.moved(change, weights)
            require(
                Message(weights).is_finite,
                "The server's step gave weights that are not finite. Check --trainer.steps, or "
                "lower --trainer.server_lr.",
            )
        return {**self._sent, **weights}

    def variance(self) -> Tensors:
        return self._merged.variance()
