"""The clients' side of a run, in one process."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.client.outbox import released
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message
from fedbeat.federation.privacy.guard import Guard
from fedbeat.federation.protocol import FAILURE, MISTAKE, TEST_SHARD, Call, Visit
from fedbeat.federation.stage import Stage
from fedbeat.seeding import seeded


class Worker:
    """Runs tasks as any of the clients. On its own, it is the transport of a single process."""

    def __init__(
        self,
        workplace: Workplace,
        stages: Sequence[Stage[Any]],
        guard_of: Callable[[str], Guard] | None = None,
    ) -> None:
        self._workplace, self._guard_of = workplace, guard_of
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
        try:
            if self._guard_of and isinstance(recipient, str):
                work = partial(self._work, call, recipient)
                return self._guard_of(recipient).answer(call, message, work)
            return self._work(call, recipient, message, {})
        except UserError as error:
            return Message(scalars={MISTAKE: str(error)})
        except Exception:
            self._workplace.modules.clear()  # A working copy may hold half-made gradients.
            return Message(scalars={FAILURE: traceback.format_exc()})

    def _work(
        self, call: Call, recipient: str | int, message: Message, order: Mapping[str, Any]
    ) -> Message:
        stage, client = self._stages[call.stage], self._client(call, recipient)
        weights = dict(islice(message.tensors.items(), call.weights))
        with seeded(client.seed, call.stage, call.round, call.exchange, recipient):
            first = call.before and getattr(stage, call.before)(client, Message(weights))
            reply = getattr(stage, call.task)(client, message) or Message()
            if first:
                reply = Message(reply.tensors, {**first.scalars, **reply.scalars})
            return released(reply, client, call, weights, self._workplace, order)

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
