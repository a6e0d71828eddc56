"""The transport that carries a stage's messages to real sites."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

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
from fedbeat.sites.held import without_weights
from fedbeat.sites.link import Refused, Silence, awaited
from fedbeat.sites.roster import Member, Roster, printable
from fedbeat.sites.wire import are_counts, to_bytes


@dataclass
class Sites(Attendance):
    """Replies come in the order of the visits, so merging is as in a simulation.

    Args:
        names: All of the run's sites.
        tester: Scores the coordinator's own test data, if it has any.
        seconds: The time limit of an exchange, and of a wait for a site.
    """

    roster: Roster
    names: Sequence[str]
    tester: Worker | None
    seconds: float
    _admitted: dict[str, Member] = field(default_factory=dict, init=False)

    def begin_round(self) -> None:
        self._admitted = dict(self.roster.present)

    def absent_clients(self) -> list[str]:
        return [name for name in self.names if self._member(name) is None]

    def wait_for(self, names: Sequence[str], count: int) -> bool:
        notice = to_bytes(Message(scalars={"verb": "wait", "sites": list(names)}))
        for member in filter(None, map(self._member, self.names)):
            member.node.ask(notice)
        return self.roster.wait_for(names, count, self.seconds)

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        if visits and not isinstance(visits[0].recipient, str):
            assert self.tester is not None
            yield from self.tester.deliver(call, visits)
            return
        members = [self._member(str(visit.recipient)) for visit in visits]
        orders: dict[tuple[int, bool], bytes] = {}
        asked = {}
        for member, visit in zip(members, visits, strict=True):
            if member:
                key = id(visit.message), (is_held := member.weights.has(visit.message))
                orders[key] = orders.get(key) or to_bytes(order_of(call, visit.message, is_held))
                asked[member] = member.node.ask(orders[key])
        deadline = time.monotonic() + self.seconds
        for member in members:
            yield self._taken(member, asked.pop(member), deadline) if member else _refusal(AWAY)

    def _member(self, name: str) -> Member | None:
        """Return the site if it has stayed since the round began. A greeting makes a new member."""
        member = self._admitted.get(name)
        return member if member is self.roster.present.get(name) else None

    def _taken(self, member: Member, future: Future[bytes], deadline: float) -> Message:
        try:
            reply = awaited(future, deadline - time.monotonic())
        except (Silence, Refused) as reason:
            if isinstance(reason, Silence) or not member.node.is_open:
                self.roster.drop(member)
            return _refusal(str(reason))
        for name in (FAILURE, USER_ERROR, REFUSAL, "mistake"):
            if name in reply.scalars:
                return _refusal(f"failed: {printable(reply.scalars[name])}")
        if not are_counts(reply.scalars.get(METRICS)):
            return _refusal("sent metrics that are not finite or cannot be read.")
        return reply


def order_of(call: Call, message: Message, is_held: bool = False) -> Message:
    scalars = {"verb": "task", "call": list(vars(call).values()), "own": message.scalars}
    order = Message(message.tensors, scalars)
    return without_weights(order) if is_held else order


def _refusal(reason: str) -> Message:
    return Message(scalars={REFUSAL: reason})
