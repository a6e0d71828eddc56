"""The coordinator's end of a private run: questions to all, and totals back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.checks import Expected
from fedbeat.federation.aggregation.some_rows import add_onto
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.protocol import MISTAKE, ORDER, Call, TooFewReplies, Transport, Visit
from fedbeat.privacy import sparse
from fedbeat.privacy.fixed_point import Words
from fedbeat.privacy.masks import AGREE, CHECK, MASKED, OFFER
from fedbeat.privacy.terms import Terms

MOST_CELLS = 2**22


@dataclass
class Sums:
    """Asks the sites' guards. Keys are agreed before its first secure sum, and after a failure.

    Args:
        on_message: Is told of each call, client, message and reply.

    Attributes:
        faults: By client, why its reply to the last question did not count.
    """

    terms: Terms
    transport: Transport
    on_message: Callable[[Call, str, Message, Message], None] = lambda *_: None
    faults: dict[str, str] = field(default_factory=dict)
    _has_keys: bool = field(default=False, init=False)

    def total(
        self, call: Call, message: Message, names: Sequence[str], like: Tensors
    ) -> tuple[Tensors, list[str]]:
        """Return the sum of tensors such as `like`, and the clients that are in it.

        Those are all of `names`, or else it raises `TooFewReplies`.
        """
        self._require_cohort(call, names)
        if self.terms.privacy.secure and like:
            return self._secure_total(call, message, like), list(names)
        total: Tensors = {n: torch.zeros(t.shape, dtype=t.dtype) for n, t in like.items()}
        for _, reply in self._ask(call, "", message, names, like):
            add_onto(total, reply.tensors)
        return total, list(names)

    def sparse_total(
        self, call: Call, message: Message, names: Sequence[str], **order: Any
    ) -> dict[str, Any]:
        """Return the sum of nested dicts, whose keys may differ between the clients."""
        return self._sum_values(call, message, self._find_keys(call, message, names, order), order)

    def common_total(
        self, call: Call, message: Message, **order: Any
    ) -> tuple[dict[str, Any], set[str]]:
        """Return the sum of nested dicts over the keys that every client has.

        Also returns the names, at the top level, of the rest. Their values are never asked for.
        """
        keys = self._find_keys(call, message, self.terms.sites, order)
        if not keys:
            return {}, set()
        like = torch.zeros(len(keys), dtype=torch.long)
        holders = self._sum_part(call, message, "holders", like, {**order, "keys": keys}).tolist()
        everyone = len(self.terms.sites)
        common = [key for key, count in zip(keys, holders, strict=True) if count == everyone]
        rest = {sparse.name_of(key) for key in set(keys) - set(common)}
        return self._sum_values(call, message, common, order), rest

    def _require_cohort(self, call: Call, names: Sequence[str]) -> None:
        sites = self.terms.sites
        require(
            not self.terms.privacy.secure or set(names) == set(sites),
            f"The stage {call.stage} asks {len(names)} of the {len(sites)} clients for "
            f"{call.task}. A secure sum holds every client, since two totals that differ by one "
            "would give that one away. Use another method, or leave out --trainer.privacy.secure.",
        )

    def _find_keys(
        self, call: Call, message: Message, names: Sequence[str], order: dict[str, Any]
    ) -> list[str]:
        self._require_cohort(call, names)
        if not (pieces := int(self._sum_part(call, message, "size", torch.tensor(0), order))):
            return []
        cells, keys = 8 + pieces // len(names), None
        while keys is None:
            if cells > MOST_CELLS:
                raise UserError("The clients have too many columns or categories for a secure sum.")
            like = torch.empty(sparse.PARTS, cells, sparse.WIDTH, dtype=torch.int64, device="meta")
            table = self._sum_part(call, message, "table", like, {**order, "cells": cells})
            keys, cells = sparse.keys_in(table), 2 * cells
        return keys

    def _sum_values(
        self, call: Call, message: Message, keys: list[str], order: dict[str, Any]
    ) -> dict[str, Any]:
        if not keys:
            return {}
        like = sparse.values_of({}, keys)
        values = self._sum_part(call, message, "values", like, {**order, "keys": keys})
        return sparse.nested(keys, values)

    def _sum_part(
        self, call: Call, message: Message, part: str, like: torch.Tensor, order: dict[str, Any]
    ) -> torch.Tensor:
        scalars = {**message.scalars, ORDER: {"sparse": part, **order}}
        question = replace(message, scalars=scalars)
        return self.total(call, question, self.terms.sites, {part: like})[0][part]

    def _secure_total(self, call: Call, message: Message, like: Tensors) -> Tensors:
        has_keys, self._has_keys = self._has_keys, False
        if not has_keys:
            self._agree_on_keys(call)
        like = {**like, CHECK: torch.tensor(0)}
        words = Words.zeros(like)
        for _, reply in self._ask(call, MASKED, message, self.terms.sites, vars(words)):
            words.add(reply.tensors)
        total = words.decoded(like)
        if total.pop(CHECK):
            raise TooFewReplies(
                f"The clients' masks do not cancel in {call.moment}, so there is no total. The "
                "same command resumes the run with new keys."
            )
        self._has_keys = True
        return total

    def _agree_on_keys(self, call: Call) -> None:
        replies = self._ask(call, OFFER, Message(), self.terms.sites, {})
        offers = {name: reply.scalars.get("content") for name, reply in replies}
        list(self._ask(call, AGREE, Message(scalars={"content": offers}), self.terms.sites, {}))

    def _ask(
        self, call: Call, step: str, message: Message, names: Sequence[str], like: Tensors
    ) -> Iterator[tuple[str, Message]]:
        """Yield each sound reply. After the last, raise if any client has given none."""
        call, homes = replace(call, step=step), {n: at for at, n in enumerate(self.terms.sites)}
        visits = [Visit(name, message, 1, homes[name]) for name in names]
        self.faults, mistake, expected = {}, None, Expected(like, ())
        for name, reply in zip(names, self.transport.deliver(call, visits), strict=True):
            self.on_message(call, name, message, reply)
            mistake = mistake or reply.scalars.get(MISTAKE)
            if fault := expected.fault(reply, 0, 0):
                self.faults[name] = fault
            elif not mistake:
                yield name, reply
        if mistake:
            raise UserError(mistake)
        if self.faults:
            finding = f"{len(self.faults)} of {len(names)} clients failed in {call.moment}"
            raise TooFewReplies.of(f"{finding}, which needs all.", self.faults)
