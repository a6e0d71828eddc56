"""The clients' side of a run, in one process."""

import traceback
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.client.outbox import released
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import FAILURE, MISTAKE, TEST_SHARD, Call, Visit
from fedbeat.federation.stage import Stage
from fedbeat.seeding import seeded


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
            self._workplace.cache.clear()
            self._current_stage = call.stage
        stage, client = self._stages[call.stage], self._client(call, recipient)
        weights = dict(islice(message.tensors.items(), call.weights))
        keys = client.seed, call.stage, call.round, call.exchange, recipient
        try:
            with seeded(*keys):
                first = call.before and getattr(stage, call.before)(client, Message(weights))
                reply = getattr(stage, call.task)(client, message) or Message()
                if first:
                    reply = Message(reply.tensors, {**first.scalars, **reply.scalars})
                return released(reply, client, call, weights, self._workplace)
        except UserError as error:
            return Message(scalars={MISTAKE: str(error)})
        except Exception:
            self._workplace.modules.clear()  # A working copy may hold half-made gradients.
            return Message(scalars={FAILURE: traceback.format_exc()})

    def _client(self, call: Call, recipient: str | int) -> Client:
        population = self._workplace.population
        if isinstance(recipient, str):
            own = population.clients[recipient]
            samples = own.train, own.holdout, (call.is_test and population.test) or own.test
        else:
            assert population.test is not None
            shard = population.test[recipient * TEST_SHARD : (recipient + 1) * TEST_SHARD]
            samples = shard[:0], shard[:0], shard
        moment = call.round, call.exchange
        return Client(self._workplace, str(recipient), samples, call.stage, moment)
