"""The transport that carries a stage's messages to real sites."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass

from fedbeat.federation.message import Message
from fedbeat.federation.worker import FAILURE, FIGURES, MISTAKE, REFUSAL, Call, Visit, Worker
from fedbeat.sites.link import Link, Refused, Silence
from fedbeat.sites.roster import Member, Roster, printable
from fedbeat.sites.wire import are_counts


@dataclass(frozen=True)
class Sites:
    """Replies come in the order of the visits, so merging is as in a simulation.

    Args:
        names: All of the run's sites.
        tester: Scores the coordinator's own test data, if it has any.
        seconds: The time limit of an exchange.
        min_replies: With fewer sites there, an exchange fails.
    """

    link: Link
    roster: Roster
    names: Sequence[str]
    tester: Worker | None
    seconds: float
    min_replies: int

    def is_connected(self, name: str) -> bool:
        """With too few sites left, all count as there: a round must fail, not pass empty."""
        return name in self.roster.present or len(self.roster.present) < self.min_replies

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        if visits and not isinstance(visits[0].recipient, str):
            assert self.tester is not None
            yield from self.tester.deliver(call, visits)
            return
        members = [self.roster.present.get(str(visit.recipient)) for visit in visits]
        orders = {id(visit.message): _order(call, visit.message) for visit in visits}
        asked = {m.node: orders[id(v.message)] for m, v in zip(members, visits, strict=True) if m}
        replies = self.link.ask(asked, self.seconds) if asked else {}
        for member in members:
            yield self._taken(member, replies.pop(member.node)) if member else _refusal("is away.")

    def _taken(self, member: Member, future: Future[Message]) -> Message:
        try:
            reply = future.result()
        except (Silence, Refused) as reason:
            if isinstance(reason, Silence):
                self.roster.drop(member)
            return _refusal(str(reason))
        if "unready" in reply.scalars:  # With its key, a restarted site is the same node as before.
            self.roster.drop(member)
            return _refusal("has just restarted.")
        for name in (FAILURE, MISTAKE, REFUSAL, "mistake"):  # One site never stops the run.
            if name in reply.scalars:
                return _refusal(f"failed: {printable(reply.scalars[name])}")
        if not are_counts(reply.scalars.get(FIGURES)):
            return _refusal("sent figures that are not finite or cannot be read.")
        return reply


def _order(call: Call, message: Message) -> Message:
    return Message(message.tensors, {"verb": "task", "call": astuple(call), "own": message.scalars})


def _refusal(reason: str) -> Message:
    return Message(scalars={REFUSAL: reason})
