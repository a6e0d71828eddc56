"""A task's reply as terms of a sum, and their totals as what `Server.aggregate` gives."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.aggregation.checks import Expected, plausible
from fedbeat.federation.aggregation.merging import clipped
from fedbeat.federation.aggregation.some_rows import filled
from fedbeat.federation.aggregation.updates import Update
from fedbeat.federation.message import DTYPES, Message, Tensors
from fedbeat.privacy.fixed_point import NARROW, NARROW_RANGE
from fedbeat.privacy.options import Withheld

log = logging.getLogger(__name__)

# A weight's variance is small, and is sent this many times as large to keep its digits.
SQUARES_FACTOR = 2.0**16


@dataclass(frozen=True)
class Request:
    """The arguments of `Server.aggregate` as they travel. `like` has types and shapes."""

    like: Mapping[str, tuple[str, Sequence[int]]]
    numbers: Sequence[str]
    with_variance: bool
    average_by: Mapping[str, float] | None

    @property
    def tensors(self) -> Tensors:
        return {name: _blank(shape, DTYPES[dtype]) for name, (dtype, shape) in self.like.items()}


@dataclass(frozen=True)
class Summands:
    """Both ends make this alike. A client weighs its own terms, and checks them itself."""

    request: Request
    update: Update
    description: Description

    @property
    def like(self) -> Tensors:
        """The names, shapes and types of the terms."""
        is_mean, size = self.request.average_by is not None, self.update.size
        asked = self.request.tensors
        terms = Message.of_groups(
            statistics={name: _blank(each.shape) for name, each in self.update.statistics.items()},
            asked={name: _blank(each.shape) if is_mean else each for name, each in asked.items()},
        )
        vectors = [NARROW, *["squares"] * self.request.with_variance] if size else []
        return {
            **terms.tensors,
            **dict.fromkeys(vectors, _blank([size], torch.float32)),
            "numbers": _blank([2 + len(self.request.numbers)]),
        }

    def of(self, reply: Message, client: str, size: int) -> Tensors:
        """On a client, which has `size` training samples."""
        request, update, described = self.request, self.update, self.description
        expected = Expected({**update.like, **request.tensors}, request.numbers)
        if fault := expected.fault(reply, size, described.held_out):
            log.warning("The reply of client %s is withheld: it would have %s", client, fault)
            raise Withheld("has a reply that is not finite or is misshapen. Its output says more.")
        # All clients' shares add up to at most 1, so the sum of the changes stays within the range.
        whole = described.size if "count" in reply.scalars else len(described.sizes)
        share = expected.share(reply) / whole
        own, factor = filled(plausible(reply.tensors, request.tensors, size), request.tensors), 0.0
        if request.average_by is not None:
            factor = expected.share(reply) * request.average_by[client]
            own = {name: factor * each.cpu().double() for name, each in own.items()}
        if (update.shared and not share) or (request.average_by is not None and not factor):
            raise Withheld(
                "has no samples or no weight in this round, so the secure sum would be of the "
                "others alone. Choose options that give every client something to train on, such "
                "as FedBeat without --method.threshold, or start a new run without this client."
            )
        numbers = [share, factor, *(reply.scalars[name] for name in request.numbers)]
        weights = clipped(update.decoded(reply), update.shared, update.options.clip)
        statistics = {name: share * weights[name].cpu().double() for name in update.statistics}
        return {
            **Message.of_groups(statistics=statistics, asked=own).tensors,
            **(self._changes(update.change(weights), share) if update.size else {}),
            "numbers": torch.tensor(numbers, dtype=torch.float64),
        }

    def mean_weights(self, total: Tensors) -> Tensors:
        """Empty if no client trained."""
        if not ((share := float(total["numbers"][0])) and self.update.shared):
            return {}
        statistics = {}
        for name, sent in self.update.statistics.items():
            mean = total[f"statistics/{name}"] / share
            statistics[name] = (mean if sent.is_floating_point() else mean.round()).to(sent.dtype)
        return self.update.moved(total.get(NARROW, torch.empty(0)) / share, statistics)

    def variance(self, total: Tensors) -> Tensors:
        """Of the learnt weights."""
        if not ((share := float(total["numbers"][0])) and "squares" in total):
            return {}
        squares = total["squares"] / (SQUARES_FACTOR * share)
        return self.update.by_name((squares - (total[NARROW] / share).square()).clamp(min=0))

    def tensors(self, total: Tensors) -> Tensors:
        own, factor = Message(total).group("asked"), float(total["numbers"][1])
        if self.request.average_by is None:
            return own
        like = self.request.tensors
        return {name: (each / factor).to(like[name].dtype) for name, each in own.items() if factor}

    def scalars(self, total: Tensors) -> dict[str, Any]:
        pairs = zip(self.request.numbers, total["numbers"][2:].tolist(), strict=True)
        return {name: int(each) if each.is_integer() else each for name, each in pairs}

    def _changes(self, change: Tensor, share: float) -> Tensors:
        if max(map(abs, change.aminmax())) > NARROW_RANGE:
            raise Withheld(
                f"changed a weight by more than {NARROW_RANGE:g}, which a secure sum cannot hold. "
                "Try a lower lr, or --trainer.clip."
            )
        if self.request.with_variance:
            return {NARROW: share * change, "squares": SQUARES_FACTOR * share * change.square()}
        return {NARROW: change.mul_(share)}


def _blank(shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")
