"""The clients' side of a run, in one process."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fedbeat.errors import UserError
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message
from fedbeat.federation.stage import Stage
from fedbeat.seeding import seeded

# Test rows are scored in shards of a fixed size, so that any number of workers gives one result.
TEST_SHARD = 1024

# Scalars that the loop adds to a reply and takes off again.
FIGURES, FAILURE, MISTAKE = "_figures", "_failure", "_mistake"
# Why a transport has no reply to give, as the rest of a sentence about the client.
REFUSAL = "_refusal"


@dataclass(frozen=True)
class Call:
    """Which task to run, and at which moment of which stage."""

    stage: str
    task: str
    round: int
    exchange: int


@dataclass(frozen=True)
class Visit:
    """A message for a client, by name, or for a shard of the test set, by number."""

    recipient: str | int
    message: Message
    size: int


class Transport(Protocol):
    """Carries messages to clients, wherever they are."""

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        """One reply per visit, in the order of the visits."""


class Worker:
    """Runs tasks as any of the clients. On its own, it is the transport of a single process."""

    def __init__(self, workplace: Workplace, stages: Sequence[Stage[Any]]) -> None:
        self._workplace = workplace
        self._stages = {stage.name: stage for stage in stages}
        self._current_stage = ""

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        return (self.answer(call, visit.recipient, visit.message) for visit in visits)

    def answer(self, call: Call, recipient: str | int, message: Message) -> Message:
        """Run the task. An exception comes back as a message too."""
        if call.stage != self._current_stage:
            self._workplace.modules.clear()
            self._current_stage = call.stage
        task = getattr(self._stages[call.stage], call.task)
        client = self._client(call, recipient)
        try:
            with seeded(client.seed, call.stage, call.round, call.exchange, recipient):
                reply = task(client, message) or Message()
            return Message(reply.tensors, {**reply.scalars, FIGURES: client.leave()})
        except UserError as error:
            return Message(scalars={MISTAKE: str(error)})
        except Exception:
            self._workplace.modules.clear()  # A working copy may hold half-made gradients.
            return Message(scalars={FAILURE: traceback.format_exc()})

    def _client(self, call: Call, recipient: str | int) -> Client:
        population = self._workplace.population
        if isinstance(recipient, str):
            holdings = population.clients[recipient]
            samples = holdings.train, holdings.holdout, holdings.test
        else:
            assert population.test is not None
            shard = population.test[recipient * TEST_SHARD : (recipient + 1) * TEST_SHARD]
            samples = shard[:0], shard[:0], shard
        moment = call.round, call.exchange
        return Client(self._workplace, str(recipient), samples, call.stage, moment)
