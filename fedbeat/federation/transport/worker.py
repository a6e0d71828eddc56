"""The clients' side of a run, in one process."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.client.outbox import released
from fedbeat.federation.client.stack import Stacking, stacking_of, unstacked, with_metrics
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.protocol import (
    FAILURE,
    MEMBERS,
    METRICS,
    MISTAKE,
    ROWS_APART,
    TEST_SHARD,
    Call,
    Recipient,
    Visit,
)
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
        described, is_plain = workplace.description, workplace.trains_plainly
        self._stackings = {s.name: stacking_of(s, described) for s in stages if is_plain}

    def stack_size(self, call: Call) -> int:
        """A stack leaves as it is, so with steps on the clients each of them goes alone."""
        stacking = self._stacking(call)
        return stacking.size if stacking and not self._workplace.aggregation.acts_on_clients else 1

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        return (self.answer(call, visit.recipient, visit.message) for visit in visits)

    def answer(self, call: Call, recipient: Recipient, message: Message) -> Message:
        """Run the task. An exception comes back as a message too."""
        if call.stage != self._current_stage:
            self._workplace.modules.clear()
            self._workplace.cache.clear()
            self._current_stage = call.stage
        try:
            if isinstance(recipient, list):
                return self._work_as_one(call, recipient, message)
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
        if stacking := self._stacking(call):
            (reply,) = unstacked(stacking.stack(call, Cohort([client]), message), 1)
            return released(reply, client, call, weights, self._workplace, order)
        with seeded(client.seed, call.stage, call.round, call.exchange, recipient):
            first = call.before and getattr(stage, call.before)(client, Message(weights))
            reply = getattr(stage, call.task)(client, message) or Message()
            if first:
                reply = Message(reply.tensors, {**first.scalars, **reply.scalars})
            return released(reply, client, call, weights, self._workplace, order)

    def _work_as_one(self, call: Call, names: list[str], message: Message) -> Message:
        stage, cohort = self._stages[call.stage], Cohort([self._client(call, n) for n in names])
        if stacking := self._stacking(call):
            return with_metrics(stacking.stack(call, cohort, message), cohort)
        reply = getattr(stage, call.task).for_cohort(stage, cohort, message) or Message()
        metrics = [{METRICS: member.leave()} for member in cohort.members]
        return Message(reply.tensors, {MEMBERS: metrics, ROWS_APART: cohort.rows_apart})

    def _stacking(self, call: Call) -> Stacking | None:
        own = self._stackings.get(call.stage)
        return own if own and own.covers(call) else None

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
