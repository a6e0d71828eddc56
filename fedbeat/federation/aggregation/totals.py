"""The totals of an exchange, and how replies that the server can read add up to them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fedbeat.federation.aggregation.checks import ReplySpec, select_summed_tensors
from fedbeat.federation.aggregation.merging import create_merger
from fedbeat.federation.aggregation.sparse_rows import add_in_place, densify
from fedbeat.federation.aggregation.updates import WeightAggregator
from fedbeat.federation.message import Message, Tensors


@dataclass(frozen=True)
class Totals:
    """All that a stage learns from `Server.aggregate`.

    Args:
        weights: The averaged weights, after the trainer's aggregation steps.
        variance: Each trained weight's variance among the clients, if `with_variance` was set.
        tensors: The sums of the tensors that `like` names, on the CPU.
        scalars: The sums of the scalars that `numbers` names.
        clients: The names of the clients whose replies counted.
    """

    weights: Tensors
    variance: Tensors
    tensors: Tensors
    scalars: Mapping[str, Any]
    clients: list[str]

    def group(self, key: str) -> Tensors:
        """Return the summed tensors of one group of `Message.of_groups`."""
        return Message(self.tensors).group(key)


def add_up(
    replies: Iterable[tuple[list[str], Message]],
    aggregator: WeightAggregator,
    asked: ReplySpec,
    sizes: Mapping[str, int],
    average_by: Mapping[str, float] | None,
) -> Totals:
    """Return the totals of checked `(senders, reply)` pairs, before the server's steps.

    Args:
        asked: What a reply holds besides its weights.
        sizes: Each client's number of training samples.
        average_by: As for `Server.aggregate`.
    """
    like = asked.like or {}
    tensor_totals = {name: torch.zeros_like(like[name], device="cpu") for name in like}
    tensor_merger = create_merger(aggregator.update.options.merge)
    scalar_totals = dict.fromkeys(asked.numbers, 0)
    counted: list[str] = []
    for senders, reply in replies:
        reply_weight = asked.averaging_weight(reply)
        aggregator.add(reply, reply_weight)
        num_samples = sum(sizes[name] for name in senders)
        tensors = select_summed_tensors(reply.tensors, like, num_samples) if like else {}
        if average_by is None:
            add_in_place(tensor_totals, tensors)
        else:
            tensor_merger.add(densify(tensors, like), reply_weight * average_by[senders[0]])
        for name in scalar_totals:
            scalar_totals[name] += reply.scalars[name]
        counted += senders

    if average_by is not None:
        tensor_totals = tensor_merger.mean() if tensor_merger.total else {}
    return Totals(aggregator.merged(), aggregator.variance(), tensor_totals, scalar_totals, counted)
