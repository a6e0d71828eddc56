"""Sending a round's messages, and sorting the replies into sound ones and faults."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fedbeat.data.description import Description
from fedbeat.data.simulation.availability import Availability
from fedbeat.errors import UserError
from fedbeat.federation.aggregation.checks import Expected
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.federation.aggregation.some_rows import cut_to, rows_in
from fedbeat.federation.client.cohort import MOST_MEMBERS, in_cohorts
from fedbeat.federation.client.stack import unstacked
from fedbeat.federation.earlier import Earlier
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Tally
from fedbeat.federation.protocol import (
    AWAY,
    MEMBERS,
    METRICS,
    MISTAKE,
    Attendance,
    Call,
    TooFewReplies,
    Transport,
    Visit,
)
from fedbeat.federation.traffic import Traffic
from fedbeat.privacy.terms import Terms

log = logging.getLogger(__name__)

# The clients that answered as one, what they were sent, and their reply.
Answer = tuple[list[str], Visit, Message]


@dataclass(frozen=True)
class Federation:
    """What the server has for a whole run. None of it leads to a client's samples.

    Args:
        has_cohorts: Whether clients may answer an `additive` task together. They cannot at real
            sites, or while a callback wants each one's reply.
        stack_size: How many clients work side by side on a call.
        needs_every_client: Whether, in the running stage, one missing reply fails the round.
    """

    description: Description
    seed: int
    device: torch.device
    transport: Transport
    availability: Availability
    test_size: int
    min_replies: int
    finished_state: Callable[[str], Any]
    on_message: Callable[..., None]
    aggregation: Aggregation = field(default_factory=Aggregation)
    attendance: Attendance = field(default_factory=Attendance)
    earlier: Earlier | None = None
    terms: Terms | None = None
    has_cohorts: bool = False
    stack_size: Callable[[Call], int] = lambda call: 1
    needs_every_client: bool = False


class Exchanges:
    """Those of one round. Clients' metrics are taken off their replies, and go to the `tally`.

    Attributes:
        faults: By client, why its reply to an exchange did not count.
    """

    def __init__(self, federation: Federation, traffic: Traffic) -> None:
        self.tally, self.traffic = Tally(), traffic
        self.faults: dict[str, str] = {}
        self._federation = federation
        self._rows: dict[tuple[str, ...], Tensors] = {}

    def replies(
        self,
        call: Call,
        message: Message | Mapping[str, Message],
        clients: Iterable[str],
        expected: Expected,
        is_additive: bool = False,
    ) -> Iterator[tuple[list[str], Message]]:
        """Each sound reply and whose it is: one client's, or a cohort's. The largest come first."""
        federation, described = self._federation, self._federation.description
        self.require_attendance(call)
        names = sorted(clients, key=lambda name: (-described.sizes[name], name))
        is_summed = is_additive and federation.has_cohorts
        most = MOST_MEMBERS if is_summed else federation.stack_size(call)
        parties = in_cohorts(names, described, most if isinstance(message, Message) else 1)
        visits = [self._visit(party, message) for party in parties]
        faults: dict[str, str] = {}
        answers = zip(parties, visits, self.deliver(call, visits), strict=True)
        for party, visit, reply in answers if is_summed else self._one_by_one(answers):
            if len(party) == 1:
                self.note(call, party[0], visit.message, reply)
            else:
                self.traffic.add_apart(party, visit.message, reply)
            fault = expected.fault(reply, visit.size, described.held_out)
            if fault := fault or self._tallied(party, reply):
                faults |= dict.fromkeys(party, fault)
                continue
            if is_additive and (rows := rows_in(reply.tensors)):
                self._rows[tuple(party)] = rows
            scalars = {name: each for name, each in reply.scalars.items() if name != METRICS}
            try:
                yield party, Message(reply.tensors, scalars)
            except GeneratorExit:
                # The stage stopped reading. The next exchange must not see these.
                deque(answers, maxlen=0)
                raise
        self.judge(call, faults, len(names))

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        for reply in self._federation.transport.deliver(call, visits):
            if MISTAKE in reply.scalars:
                raise UserError(reply.scalars[MISTAKE])
            yield reply

    def note(self, call: Call, client: str, sent: Message, reply: Message) -> None:
        travelled = self.traffic.add(client, sent, reply)
        self._federation.on_message(call.stage, call.task, client, travelled, reply)

    def require_attendance(self, call: Call) -> None:
        """Fail the round if too many clients are away, so that the others are not asked alone."""
        federation = self._federation
        absent = federation.attendance.absent_clients()
        present = len(federation.description.sizes) - len(absent)
        if absent and (federation.needs_every_client or present < federation.min_replies):
            raise TooFewReplies(f"{' and '.join(absent)} cannot be reached in {call.moment}.")

    def judge(self, call: Call, faults: Mapping[str, str], asked: int) -> None:
        """Fail the round, or else warn of the clients that the exchange goes on without."""
        if not faults:
            return
        federation = self._federation
        self.faults = {**faults, **self.faults}
        if federation.needs_every_client:
            finding = f"{len(faults)} of {asked} clients failed in {call.moment}, which needs all."
            raise TooFewReplies.of(finding, faults)
        self.require_attendance(call)
        reachable = asked - len(faults.keys() & federation.attendance.absent_clients())
        if asked - len(faults) < min(federation.min_replies, reachable):
            finding = f"{len(faults)} of {asked} clients failed in {call.moment}."
            raise TooFewReplies.of(finding, faults)
        for name, fault in faults.items():
            if fault != AWAY:  # Its leaving has been warned of.
                log.warning("Client %s is left out of %s: it %s", name, call.moment, fault)

    def _visit(self, party: list[str], message: Message | Mapping[str, Message]) -> Visit:
        own = message if isinstance(message, Message) else message[party[0]]
        if self._rows and (rows := self._rows.get(tuple(party))):
            own = cut_to(own, rows)
        size = sum(map(self._federation.description.sizes.__getitem__, party))
        return Visit(party if len(party) > 1 else party[0], own, size)

    def _one_by_one(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        sizes = self._federation.description.sizes
        for party, visit, stack in answers:
            if len(party) == 1:
                yield party, visit, stack
                continue
            for name, reply in zip(party, unstacked(stack, len(party)), strict=True):
                yield [name], Visit(name, visit.message, sizes[name]), reply

    def _tallied(self, party: list[str], reply: Message) -> str | None:
        """Add the reply's metrics to the tally, or return its fault."""
        members = reply.scalars[MEMBERS] if len(party) > 1 else [reply.scalars]
        for name, scalars in zip(party, members, strict=True):
            if own := scalars[METRICS]:
                if not self.tally.fits(own):
                    return "sent metrics of another shape than the others'."
                self.tally.add(own, name)
        return None
