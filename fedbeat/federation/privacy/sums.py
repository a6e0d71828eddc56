"""The coordinator's end of a private run: questions to all, and totals back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from fedbeat.errors import UserError
from fedbeat.federation.aggregation.checks import Expected
from fedbeat.federation.aggregation.some_rows import add_onto
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.privacy import sparse
from fedbeat.federation.privacy.secure_sum import NoSum, secure_sum
from fedbeat.federation.privacy.terms import Terms
from fedbeat.federation.protocol import MISTAKE, ORDER, Call, TooFewReplies, Transport, Visit

MOST_CELLS = 2**22


@dataclass
class Sums:
    """Asks the sites' guards.

    Args:
        on_message: Is told of each call, client, message and reply.

    Attributes:
        faults: Why clients were left out of the last total.
    """

    terms: Terms
    transport: Transport
    on_message: Callable[[Call, str, Message, Message], None] = lambda *_: None
    faults: dict[str, str] = field(default_factory=dict)

    def total(
        self, call: Call, message: Message, names: Sequence[str], like: Tensors
    ) -> tuple[Tensors, list[str]]:
        """The sum of tensors such as `like`, and the clients that are in it."""
        self.faults, ask = {}, partial(self._ask, call)
        if not (self.terms.privacy.secure and like and names):
            total: Tensors = {n: torch.zeros(t.shape, dtype=t.dtype) for n, t in like.items()}
            counted = []
            for name, reply in ask("", dict.fromkeys(names, message), like):
                add_onto(total, reply.tensors)
                counted.append(name)
            return total, counted
        try:
            return secure_sum(ask, self.terms.rules_for(call), names, message, like)
        except NoSum as reason:
            raise TooFewReplies.of(f"{reason} That is in {call.moment}.", self.faults) from None
        except (LookupError, TypeError, ValueError) as error:
            raise TooFewReplies(f"A site's keys or shares cannot be read: {error!r}") from error

    def sparse_total(
        self, call: Call, message: Message, names: Sequence[str], **order: Any
    ) -> dict[str, Any]:
        """The sum of nested dicts. Its parts share one call, so the sites allow only one cohort."""

        def total(part: str, like: torch.Tensor, **more: Any) -> torch.Tensor:
            scalars = {**message.scalars, ORDER: {"sparse": part, **order, **more}}
            sums, counted = self.total(call, replace(message, scalars=scalars), names, {part: like})
            if len(counted) < len(names):
                raise TooFewReplies.of(f"A client is missing from {call.moment}.", self.faults)
            return sums[part]

        if not (pieces := int(total("size", torch.tensor(0)))):
            return {}
        cells, keys = 8 + pieces // len(names), None
        while keys is None:
            if cells > MOST_CELLS:
                raise UserError("The clients have too many columns or categories for a secure sum.")
            like = torch.empty(sparse.PARTS, cells, sparse.WIDTH, dtype=torch.int64, device="meta")
            keys, cells = sparse.keys_in(total("table", like, cells=cells)), 2 * cells
        return sparse.nested(keys, total("values", sparse.values_of({}, keys), keys=keys))

    def _ask(
        self, call: Call, step: str, messages: Mapping[str, Message], like: Tensors
    ) -> Iterator[tuple[str, Message]]:
        if not messages:
            return
        call, homes = replace(call, step=step), {n: at for at, n in enumerate(self.terms.sites)}
        visits = [Visit(name, message, 1, homes[name]) for name, message in messages.items()]
        mistake, expected = None, Expected(like, ())
        for name, reply in zip(messages, self.transport.deliver(call, visits), strict=True):
            self.on_message(call, name, messages[name], reply)
            mistake = mistake or reply.scalars.get(MISTAKE)
            if fault := expected.fault(reply, 0, 0):
                self.faults[name] = fault
            elif not mistake:
                yield name, reply
        if mistake:
            raise UserError(mistake)
