"""The coordinator's end of a private run: questions to all, and totals back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.checks import ReplySpec
from fedbeat.federation.aggregation.sparse_rows import add_in_place
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.protocol import (
    SUM_REQUEST,
    USER_ERROR,
    Attendance,
    Call,
    TooFewReplies,
    Transport,
    Visit,
)
from fedbeat.privacy import sparse
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.fixed_point import FixedPoint
from fedbeat.privacy.masks import AGREE, CHECK, MASKED, OFFER

# The cells of a sparse sum's first table. Most descriptions and metrics fit, and need no second.
FIRST_TABLE_CELLS, FIRST_METRICS_CELLS = 128, 24
MAX_TABLE_CELLS = 2**22


@dataclass
class Sums:
    """Asks the sites' guards. Keys are agreed before a secure sum only if the sites have none.

    Args:
        on_message: Is called with the call, the client, the message and the reply of each visit.
        attendance: Remembers from round to round whether the sites have keys.

    Attributes:
        faults: By client, why its reply to the last question did not count.
    """

    terms: PrivacyAgreement
    transport: Transport
    on_message: Callable[[Call, str, Message, Message], None] = lambda *_: None
    attendance: Attendance = field(default_factory=Attendance)
    faults: dict[str, str] = field(default_factory=dict)

    def total(self, call: Call, message: Message, names: Sequence[str], like: Tensors) -> Tensors:
        """Return the sum of tensors such as `like` over all `names`, or raise `TooFewReplies`."""
        self._require_every_site(call, names)
        if self.terms.privacy.secure and like:
            return self._secure_total(call, message, like)
        total = {name: torch.zeros(like[name].shape, dtype=like[name].dtype) for name in like}
        for _, reply in self._ask(call, "", message, names, like):
            add_in_place(total, reply.tensors)
        return total

    def sparse_total(self, call: Call, message: Message) -> dict[str, Any]:
        """Return the sum of nested dicts, whose keys may differ between the clients."""
        holders = self._count_holders(call, message, FIRST_TABLE_CELLS, {})
        return self._sum_values(call, message, list(holders), {})

    def common_total(
        self, call: Call, message: Message, **order: Any
    ) -> tuple[dict[str, Any], set[str]]:
        """Return the sum of nested dicts over the keys that every client has.

        Also return the top-level names of the other keys, whose values are never asked for.
        """
        holders = self._count_holders(call, message, FIRST_METRICS_CELLS, order)
        common = [key for key, count in holders.items() if count == len(self.terms.sites)]
        left_out = {sparse.top_level_name(key) for key in holders.keys() - common}
        return self._sum_values(call, message, common, order), left_out

    def _require_every_site(self, call: Call, names: Sequence[str]) -> None:
        sites = self.terms.sites
        require(
            not self.terms.privacy.secure or set(names) == set(sites),
            f"The stage {call.stage} asks {len(names)} of the {len(sites)} clients for "
            f"{call.task}. A secure sum holds every client, since two totals that differ by one "
            "would give that one away. Use another method, or give --trainer.privacy.secure false.",
        )

    def _count_holders(
        self, call: Call, message: Message, num_cells: int, order: dict[str, Any]
    ) -> dict[str, int]:
        """Return how many clients have each key, from ever larger sums of their lookup tables."""
        is_repeat = False
        while num_cells <= MAX_TABLE_CELLS:
            shape = sparse.SUBTABLES, num_cells, sparse.CELL_WIDTH
            like = torch.empty(shape, dtype=torch.int64, device="meta")
            table_order = {**order, "cells": num_cells, "is_repeat": is_repeat}
            table = self._sum_part(call, message, "table", like, table_order)
            if (holders := sparse.recover_keys(table)) is not None:
                return holders
            chunks_per_site = sparse.count_chunks(table) // len(self.terms.sites)
            num_cells = max(2 * num_cells, chunks_per_site)
            is_repeat = True
        raise UserError("The clients have too many columns or categories for a secure sum.")

    def _sum_values(
        self, call: Call, message: Message, keys: list[str], order: dict[str, Any]
    ) -> dict[str, Any]:
        if not keys:
            return {}
        like = sparse.to_vector({}, keys)
        values_order = {**order, "keys": keys, "is_repeat": True}
        values = self._sum_part(call, message, "values", like, values_order)
        return sparse.from_vector(keys, values)

    def _sum_part(
        self, call: Call, message: Message, part: str, like: torch.Tensor, order: dict[str, Any]
    ) -> torch.Tensor:
        """Ask every site one question of a sparse sum, and return the total of the answers."""
        scalars = {**message.scalars, SUM_REQUEST: {"sparse": part, **order}}
        question = replace(message, scalars=scalars)
        return self.total(call, question, self.terms.sites, {part: like})[part]

    def _secure_total(self, call: Call, message: Message, like: Tensors) -> Tensors:
        """Return the sum of all sites' masked replies, in which the masks cancel."""
        connections = self.attendance.connections()
        had_keys = self.attendance.keyed_connections == connections
        self.attendance.keyed_connections = None  # Any failure of this sum voids the keys.
        if not had_keys:
            self._agree_on_keys(call)
        like = {**like, CHECK: torch.tensor(0)}
        masked_total = FixedPoint.zeros(like)
        for _, reply in self._ask(call, MASKED, message, self.terms.sites, vars(masked_total)):
            masked_total.add(reply.tensors)
        total = masked_total.decode(like)
        if total.pop(CHECK):
            raise TooFewReplies(
                f"The clients' masks do not cancel in {call.moment}, so there is no total. The "
                "same command resumes the run with new keys."
            )
        self.attendance.keyed_connections = connections
        return total

    def _agree_on_keys(self, call: Call) -> None:
        """Collect every site's new public key, and send all of the keys to every site."""
        replies = self._ask(call, OFFER, Message(), self.terms.sites, {})
        offers = {name: reply.scalars.get("content") for name, reply in replies}
        list(self._ask(call, AGREE, Message(scalars={"content": offers}), self.terms.sites, {}))

    def _ask(
        self, call: Call, step: str, message: Message, names: Sequence[str], like: Tensors
    ) -> Iterator[tuple[str, Message]]:
        """Yield each valid reply with its client. After the last, raise if any client gave none."""
        call = replace(call, step=step)
        homes = {name: index for index, name in enumerate(self.terms.sites)}
        visits = [Visit(name, message, 1, homes[name]) for name in names]
        spec = ReplySpec(like, ())
        self.faults = {}
        mistake = None
        for name, reply in zip(names, self.transport.deliver(call, visits), strict=True):
            self.on_message(call, name, message, reply)
            mistake = mistake or reply.scalars.get(USER_ERROR)
            if fault := spec.find_fault(reply, num_samples=0, held_out=0):
                self.faults[name] = fault
            elif not mistake:
                yield name, reply
        if mistake:
            raise UserError(mistake)
        if self.faults:
            raise TooFewReplies.from_faults(call, self.faults, len(names), needs_all=True)
