"""An exchange: the server sends a task to clients, and keeps the replies that pass its checks."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fedbeat.data.description import Description
from fedbeat.data.simulation.availability import Availability
from fedbeat.errors import UserError
from fedbeat.federation.aggregation.checks import ReplySpec
from fedbeat.federation.aggregation.frozen import with_unchanged
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.federation.aggregation.sparse_rows import restrict_to_rows, row_indices
from fedbeat.federation.client.batching import MAX_MEMBERS, batch_clients
from fedbeat.federation.client.vectorized import unstack_replies
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Tally
from fedbeat.federation.protocol import (
    AWAY,
    MEMBERS,
    METRICS,
    USER_ERROR,
    Attendance,
    Call,
    TooFewReplies,
    Transport,
    Visit,
)
from fedbeat.federation.traffic import Traffic
from fedbeat.federation.warm_start import WarmStart
from fedbeat.privacy.agreement import PrivacyAgreement

log = logging.getLogger(__name__)

# The names of the clients that answered together, what they were sent, and their reply.
Answer = tuple[list[str], Visit, Message]


@dataclass(frozen=True)
class Federation:
    """What the server knows for a whole run. Nothing here leads to a client's samples.

    Args:
        test_size: The number of samples in the shared test set.
        min_replies: The fewest valid replies with which an exchange counts.
        finished_state: Takes the name of a finished stage, and returns its state.
        on_message: Is called with the stage, the task, the client, the message and the reply.
        earlier: The run that this one updates, if any.
        terms: The privacy options and the sites of a private run.
        may_batch_clients: Whether several clients may answer an `additive` task with one sum. They
            may not at real sites, or while a callback wants to see every reply.
        vectorized_size: Takes a call, and returns how many clients can run it side by side.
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
    earlier: WarmStart | None = None
    terms: PrivacyAgreement | None = None
    may_batch_clients: bool = False
    vectorized_size: Callable[[Call], int] = lambda call: 1
    needs_every_client: bool = False


class Exchanges:
    """The exchanges of one round.

    Attributes:
        tally: The metrics that clients reported. They are taken off the replies.
        traffic: The bytes that travelled.
        faults: By client, why one of its replies did not count.
    """

    def __init__(self, federation: Federation, traffic: Traffic) -> None:
        self.tally = Tally(federation.description.target)
        self.traffic = traffic
        self.faults: dict[str, str] = {}
        self._federation = federation
        # By batch of clients, the row indices of the row-sparse tensors in its last reply.
        self._rows_in_use: dict[tuple[str, ...], Tensors] = {}

    def run(
        self,
        call: Call,
        message: Message | Mapping[str, Message],
        clients: Iterable[str],
        spec: ReplySpec,
        is_additive: bool = False,
    ) -> Iterator[tuple[list[str], Message]]:
        """Yield `(senders, reply)` for each valid reply, largest client first.

        A reply has several senders only if the task is additive. After the last reply, this raises
        `TooFewReplies` if too many clients have failed.
        """
        federation, description = self._federation, self._federation.description
        self.require_attendance(call)
        names = sorted(clients, key=lambda name: (-description.sizes[name], name))
        is_summed = is_additive and federation.may_batch_clients
        batch_size = MAX_MEMBERS if is_summed else federation.vectorized_size(call)
        if not isinstance(message, Message):  # Each client has a message of its own.
            batch_size = 1
        batches = batch_clients(names, description, batch_size)
        visits = [self._prepare_visit(batch, message) for batch in batches]
        answers = zip(batches, visits, self.deliver(call, visits), strict=True)

        faults: dict[str, str] = {}
        for senders, visit, reply in answers if is_summed else self._split_by_client(answers):
            if len(senders) == 1:
                self.record(call, senders[0], visit.message, reply)
            else:
                self.traffic.add_batch(senders, visit.message, reply)
            if call.omits_unchanged:
                reply = with_unchanged(reply, visit.message.weights, spec.like or {})
            fault = spec.find_fault(reply, visit.size, description.held_out)
            fault = fault or self._tally_metrics(senders, reply)
            if fault:
                faults |= dict.fromkeys(senders, fault)
                continue
            if is_additive and (rows := row_indices(reply.tensors)):
                self._rows_in_use[tuple(senders)] = rows
            scalars = {name: value for name, value in reply.scalars.items() if name != METRICS}
            try:
                yield senders, Message(reply.tensors, scalars)
            except GeneratorExit:
                # The stage stopped reading. Drain the replies, or the next exchange would get them.
                deque(answers, maxlen=0)
                raise
        self._require_enough_replies(call, faults, len(names))

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        """Yield the unchecked reply to each visit. A `UserError` on a client is raised here."""
        for reply in self._federation.transport.deliver(call, visits):
            if USER_ERROR in reply.scalars:
                raise UserError(reply.scalars[USER_ERROR])
            yield reply

    def record(self, call: Call, client: str, sent: Message, reply: Message) -> None:
        """Count the bytes of one client's visit, and tell the callbacks."""
        on_wire = self.traffic.add(client, sent, reply)
        self._federation.on_message(call.stage, call.task, client, on_wire, reply)

    def require_attendance(self, call: Call) -> None:
        """Fail the round if too many clients are away, so that the others are not asked alone."""
        federation = self._federation
        absent = federation.attendance.absent_clients()
        num_present = len(federation.description.sizes) - len(absent)
        if absent and (federation.needs_every_client or num_present < federation.min_replies):
            raise TooFewReplies(f"{' and '.join(absent)} cannot be reached in {call.moment}.")

    def _require_enough_replies(self, call: Call, faults: Mapping[str, str], asked: int) -> None:
        """Fail the round, or else warn of the clients that the exchange goes on without."""
        if not faults:
            return
        federation = self._federation
        self.faults = {**faults, **self.faults}
        if federation.needs_every_client:
            raise TooFewReplies.from_faults(call, faults, asked, needs_all=True)
        self.require_attendance(call)
        reachable = asked - len(faults.keys() & federation.attendance.absent_clients())
        if asked - len(faults) < min(federation.min_replies, reachable):
            raise TooFewReplies.from_faults(call, faults, asked, needs_all=False)
        for name, fault in faults.items():
            if fault != AWAY:  # The transport has warned of a site that left.
                log.warning("Client %s is left out of %s: it %s", name, call.moment, fault)

    def _prepare_visit(self, batch: list[str], message: Message | Mapping[str, Message]) -> Visit:
        """Address the message to a batch of clients, with only the rows that the batch uses."""
        if not isinstance(message, Message):
            message = message[batch[0]]
        if self._rows_in_use and (rows := self._rows_in_use.get(tuple(batch))):
            message = restrict_to_rows(message, rows)
        num_samples = sum(map(self._federation.description.sizes.__getitem__, batch))
        return Visit(batch if len(batch) > 1 else batch[0], message, num_samples)

    def _split_by_client(self, answers: Iterable[Answer]) -> Iterator[Answer]:
        """Yield one answer per client, also where clients ran a vectorised task together."""
        sizes = self._federation.description.sizes
        for batch, visit, reply in answers:
            if len(batch) == 1:
                yield batch, visit, reply
                continue
            for name, client_reply in zip(batch, unstack_replies(reply, len(batch)), strict=True):
                yield [name], Visit(name, visit.message, sizes[name]), client_reply

    def _tally_metrics(self, senders: list[str], reply: Message) -> str | None:
        """Add the reply's metrics to the tally. Return a fault if they cannot be added."""
        scalars_by_sender = reply.scalars[MEMBERS] if len(senders) > 1 else [reply.scalars]
        for name, scalars in zip(senders, scalars_by_sender, strict=True):
            if counts := scalars[METRICS]:
                if not self.tally.can_add(counts):
                    return "sent metrics of another shape than the others'."
                self.tally.add(counts, name)
        return None
