"""`Server.aggregate` as one plain sum, which is all that masks allow.

Each client checks, clips and weighs its own reply, and so turns it into summands. The server turns
the total of those back into means and sums. The summands are:

change        The client's share times the change of its weights, [size].
squares       With `with_variance`, its share times the squared change, [size].
statistics/*  Its share times each tensor that the change leaves out.
asked/*       The tensors of `like`, times the client's factor if they are to be averaged.
numbers       Its share, its factor, and the scalars that the request names.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.aggregation.checks import ReplySpec, select_summed_tensors
from fedbeat.federation.aggregation.merging import clip_change
from fedbeat.federation.aggregation.sparse_rows import densify
from fedbeat.federation.aggregation.updates import Update
from fedbeat.federation.message import DTYPES, Message, Tensors
from fedbeat.privacy.fixed_point import CHANGE, MAX_CHANGE
from fedbeat.privacy.options import Withheld

log = logging.getLogger(__name__)

# A squared change is small, so it is sent this many times as large to keep its digits.
SQUARES_FACTOR = 2.0**16
# Positions in the summand `numbers`.
SHARE, FACTOR, FIRST_SCALAR = range(3)


@dataclass(frozen=True)
class AggregateRequest:
    """The arguments of `Server.aggregate` as they travel. `like` holds dtypes and shapes."""

    like: Mapping[str, tuple[str, Sequence[int]]]
    numbers: Sequence[str]
    with_variance: bool
    average_by: Mapping[str, float] | None

    @property
    def templates(self) -> Tensors:
        """Tensors without data that have the names, shapes and dtypes of `like`."""
        return {name: _template(shape, DTYPES[dtype]) for name, (dtype, shape) in self.like.items()}


@dataclass(frozen=True)
class SumEncoding:
    """The encoding of one exchange. The server and each client build it from the same request."""

    request: AggregateRequest
    update: Update
    description: Description

    @property
    def like(self) -> Tensors:
        """Tensors with the names, shapes and dtypes of the summands."""
        asked = self.request.templates
        if self.request.average_by is not None:
            asked = {name: _template(tensor.shape) for name, tensor in asked.items()}
        statistics = {
            name: _template(tensor.shape) for name, tensor in self.update.statistics.items()
        }
        like = dict(Message.of_groups(statistics=statistics, asked=asked).tensors)
        if self.update.size:
            like[CHANGE] = _template([self.update.size], torch.float32)
            if self.request.with_variance:
                like["squares"] = like[CHANGE]
        like["numbers"] = _template([FIRST_SCALAR + len(self.request.numbers)])
        return like

    def encode(self, reply: Message, client: str, num_samples: int) -> Tensors:
        """Return a client's summands. Raise `Withheld` if its reply must not enter the sum."""
        request, update, description = self.request, self.update, self.description
        templates = request.templates
        spec = ReplySpec({**update.like, **templates}, request.numbers)
        if fault := spec.find_fault(reply, num_samples, description.held_out):
            log.warning("The reply of client %s is withheld: it would have %s", client, fault)
            raise Withheld("has a reply that is not finite or is misshapen. Its output says more.")
        # All clients' shares add up to at most 1, so the sum of the changes stays within its range.
        max_weight = description.size if "count" in reply.scalars else len(description.sizes)
        share = spec.averaging_weight(reply) / max_weight
        asked = densify(select_summed_tensors(reply.tensors, templates, num_samples), templates)
        factor = 0.0
        if request.average_by is not None:
            factor = spec.averaging_weight(reply) * request.average_by[client]
            asked = {name: factor * tensor.cpu().double() for name, tensor in asked.items()}
        if (update.shared and not share) or (request.average_by is not None and not factor):
            raise Withheld(
                "has no samples or no weight in this round, so the secure sum would be of the "
                "others alone. Choose options that give every client something to train on, such "
                "as FedBeat without --method.threshold, or start a new run without this client."
            )
        numbers = [share, factor, *(reply.scalars[name] for name in request.numbers)]
        weights = clip_change(update.decode(reply), update.shared, update.options.clip)
        statistics = {name: share * weights[name].cpu().double() for name in update.statistics}
        return {
            **Message.of_groups(statistics=statistics, asked=asked).tensors,
            **(self._encode_change(update.change_to(weights), share) if update.size else {}),
            "numbers": torch.tensor(numbers, dtype=torch.float64),
        }

    def decode_weights(self, total: Tensors) -> Tensors:
        """Return the mean of the clients' shared weights, or nothing if no client trained."""
        share = float(total["numbers"][SHARE])
        if not (share and self.update.shared):
            return {}
        statistics = {}
        for name, sent in self.update.statistics.items():
            mean = total[f"statistics/{name}"] / share
            statistics[name] = (mean if sent.is_floating_point() else mean.round()).to(sent.dtype)
        mean_change = total.get(CHANGE, torch.empty(0)) / share
        return self.update.apply_change(mean_change, statistics)

    def decode_variance(self, total: Tensors) -> Tensors:
        """Return the variance of each learned weight among the clients, if it was requested."""
        share = float(total["numbers"][SHARE])
        if not (share and "squares" in total):
            return {}
        mean_square = total["squares"] / (SQUARES_FACTOR * share)
        mean_change = total[CHANGE] / share
        return self.update.unflatten((mean_square - mean_change.square()).clamp(min=0))

    def decode_tensors(self, total: Tensors) -> Tensors:
        """Return the sums of the requested tensors or, with `average_by`, their means."""
        sums = Message(total).group("asked")
        if self.request.average_by is None:
            return sums
        factor = float(total["numbers"][FACTOR])
        if not factor:
            return {}
        templates = self.request.templates
        return {name: (tensor / factor).to(templates[name].dtype) for name, tensor in sums.items()}

    def decode_scalars(self, total: Tensors) -> dict[str, Any]:
        """Return the sums of the requested scalars. Whole numbers are ints."""
        pairs = zip(self.request.numbers, total["numbers"][FIRST_SCALAR:].tolist(), strict=True)
        return {name: int(value) if value.is_integer() else value for name, value in pairs}

    def _encode_change(self, change: Tensor, share: float) -> Tensors:
        if max(map(abs, change.aminmax())) > MAX_CHANGE:
            raise Withheld(
                f"changed a weight by more than {MAX_CHANGE:g}, which a secure sum cannot hold. "
                "Try a lower lr, or --trainer.clip."
            )
        if self.request.with_variance:
            return {CHANGE: share * change, "squares": SQUARES_FACTOR * share * change.square()}
        return {CHANGE: change.mul_(share)}


def _template(shape: Sequence[int], dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")
