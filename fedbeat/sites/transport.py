"""The transport that carries a stage's messages to real sites."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fedbeat.federation.message import Message
from fedbeat.federation.protocol import (
    AWAY,
    FAILURE,
    METRICS,
    REFUSAL,
    USER_ERROR,
    Attendance,
    Call,
    Visit,
)
from fedbeat.federation.transport.worker import Worker
from fedbeat.sites.connection.listener import NoReply, Refused, await_reply
from fedbeat.sites.roster import Member, Roster, send_orders
from fedbeat.sites.wire import sanitize


@dataclass
class SiteTransport(Attendance):
    """Yields replies in the order of the visits, so that they merge as in a simulation.

    Args:
        names: All of the run's sites.
        tester: Scores the coordinator's own test data, if it has any.
        seconds: The time limit of an exchange, and of a wait for a site.
    """

    roster: Roster
    names: Sequence[str]
    tester: Worker | None
    seconds: float
    _present_at_start: dict[str, Member] = field(default_factory=dict, init=False)

    def connections(self) -> object:
        return self._present_at_start

    def begin_round(self) -> None:
        self._present_at_start = dict(self.roster.present)

    def absent_clients(self) -> list[str]:
        return [name for name in self.names if self._find_member(name) is None]

    def wait_for(self, names: Sequence[str], count: int) -> bool:
        return self.roster.wait_for(names, count, self.seconds)

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        if visits and not isinstance(visits[0].recipient, str):  # They are shards of test data.
            assert self.tester is not None
            yield from self.tester.deliver(call, visits)
            return
        self.roster.board.activity.enter(call.stage, call.round)
        members = [self._find_member(str(visit.recipient)) for visit in visits]
        orders = {id(visit.message): task_order(call, visit.message) for visit in visits}
        replies = send_orders(
            {
                member: orders[id(visit.message)]
                for member, visit in zip(members, visits, strict=True)
                if member
            }
        )
        deadline = time.monotonic() + self.seconds
        for member in members:
            yield self._receive(member, replies.pop(member), deadline) if member else _refusal(AWAY)

    def _find_member(self, name: str) -> Member | None:
        """Return the site if it has stayed since the round began. A greeting makes a new member."""
        member = self._present_at_start.get(name)
        return member if member is self.roster.present.get(name) else None

    def _receive(self, member: Member, future: Future[bytes], deadline: float) -> Message:
        """Return the site's reply, or a refusal that says why there is none."""
        try:
            reply = await_reply(future, deadline - time.monotonic())
        except (NoReply, Refused) as error:
            member.weights.clear()  # The order may not have arrived.
            if isinstance(error, NoReply) or not member.connection.is_open:
                self.roster.drop(member)
            return _refusal(str(error))
        for name in (FAILURE, USER_ERROR, REFUSAL, "mistake"):
            if name in reply.scalars:
                return _refusal(f"failed: {sanitize(reply.scalars[name])}")
        if not are_valid_metrics(reply.scalars.get(METRICS)):
            return _refusal("sent metrics that are not finite or cannot be read.")
        return reply


def task_order(call: Call, message: Message) -> Message:
    """Wrap a stage's message and its call in one order."""
    scalars = {"verb": "task", "call": list(vars(call).values()), "own": message.scalars}
    return Message(message.tensors, scalars)


def unpack_task(order: Message) -> tuple[Call, Message]:
    """Undo `task_order`. Each of the call's values is forced to its field's type."""
    values = zip(fields(Call), order.scalars["call"], strict=True)
    call = Call(*(field.type(value) for field, value in values))  # type: ignore[operator]
    return call, Message(order.tensors, order.scalars["own"])


def are_valid_metrics(metrics: Any) -> bool:
    """Return whether each metric is a finite total, with None or a count that broadcasts to it."""
    try:
        for total, count in metrics.values():
            arrays = [np.asarray(total), np.asarray(1 if count is None else count)]
            if not all(array.dtype.kind in "if" and np.isfinite(array).all() for array in arrays):
                return False
            if np.broadcast(*arrays).shape != arrays[0].shape:
                return False
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
    return True


def _refusal(reason: str) -> Message:
    return Message(scalars={REFUSAL: reason})
