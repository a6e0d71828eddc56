"""The clients' side of a run, in one process."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.aggregation.frozen import without_unchanged
from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.client.outbox import prepare_reply
from fedbeat.federation.client.vectorized import (
    VectorizedTasks,
    attach_metrics,
    unstack_replies,
    vectorized_tasks,
)
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.protocol import (
    FAILURE,
    MEMBER_ROW_COUNT,
    MEMBERS,
    METRICS,
    TEST_SHARD_SIZE,
    USER_ERROR,
    Call,
    Recipient,
    Visit,
)
from fedbeat.federation.stage import Stage
from fedbeat.seeding import seeded


class Worker:
    """Runs tasks as any of the clients. It is also the transport of a run in a single process.

    Args:
        guard_of: In a private run, takes a client's name and returns its guard.
    """

    def __init__(
        self,
        workplace: Workplace,
        stages: Sequence[Stage[Any]],
        guard_of: Callable[[str], Guard] | None = None,
    ) -> None:
        self._workplace, self._guard_of = workplace, guard_of
        self._stages = {stage.name: stage for stage in stages}
        self._current_stage = ""
        self._vectorized_by_stage: dict[str, VectorizedTasks | None] = {}
        if workplace.trains_plainly:
            for stage in stages:
                self._vectorized_by_stage[stage.name] = vectorized_tasks(
                    stage, workplace.description
                )

    def vectorized_size(self, call: Call) -> int:
        """Return how many clients can run the call side by side."""
        vectorized = self._find_vectorized(call)
        # A stacked reply leaves as it is, with no step or compression for each client.
        if vectorized is None or self._workplace.aggregation.acts_on_clients:
            return 1
        return vectorized.size

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        return (self.answer(call, visit.recipient, visit.message) for visit in visits)

    def answer(self, call: Call, recipient: Recipient, message: Message) -> Message:
        """Run the task, and return the reply. An exception comes back as a message too."""
        if call.stage != self._current_stage:
            self._workplace.modules.clear()
            self._workplace.cache.clear()
            self._current_stage = call.stage
        try:
            if isinstance(recipient, list):
                return self._run_batch(call, recipient, message)
            if self._guard_of and isinstance(recipient, str):
                run_task = partial(self._run_task, call, recipient)
                guard = self._guard_of(recipient)
                guard.target = self._workplace.description.target
                return guard.answer(call, message, run_task)
            return self._run_task(call, recipient, message, {})
        except UserError as error:
            return Message(scalars={USER_ERROR: str(error)})
        except Exception:
            self._workplace.modules.clear()  # A working copy may hold half-made gradients.
            return Message(scalars={FAILURE: traceback.format_exc()})

    def _run_task(
        self, call: Call, recipient: str | int, message: Message, request: Mapping[str, Any]
    ) -> Message:
        """Run the task as one client, or on one shard of the test set."""
        stage, client = self._stages[call.stage], self._create_client(call, recipient)
        weights = dict(islice(message.tensors.items(), call.weights))
        if vectorized := self._find_vectorized(call):
            # A client alone runs the same code as in a batch, and so gets the same bits.
            (reply,) = unstack_replies(vectorized.run(call, ClientBatch([client]), message), 1)
            return prepare_reply(reply, client, call, weights, self._workplace, request)
        with seeded(client.seed, call.stage, call.round, call.exchange, recipient):
            first_reply = call.before and getattr(stage, call.before)(client, Message(weights))
            reply = getattr(stage, call.task)(client, message) or Message()
            if call.omits_unchanged:
                reply = without_unchanged(reply, message.weights)
            if first_reply:
                reply = Message(reply.tensors, {**first_reply.scalars, **reply.scalars})
            return prepare_reply(reply, client, call, weights, self._workplace, request)

    def _run_batch(self, call: Call, names: list[str], message: Message) -> Message:
        """Run a vectorised or an additive task for a batch of clients."""
        stage = self._stages[call.stage]
        batch = ClientBatch([self._create_client(call, name) for name in names])
        if vectorized := self._find_vectorized(call):
            return attach_metrics(vectorized.run(call, batch, message), batch)
        reply = getattr(stage, call.task).run_batch(stage, batch, message) or Message()
        metrics = [{METRICS: member.end_visit()} for member in batch.members]
        return Message(reply.tensors, {MEMBERS: metrics, MEMBER_ROW_COUNT: batch.member_row_count})

    def _find_vectorized(self, call: Call) -> VectorizedTasks | None:
        vectorized = self._vectorized_by_stage.get(call.stage)
        return vectorized if vectorized and vectorized.covers(call) else None

    def _create_client(self, call: Call, recipient: str | int) -> Client:
        """Return the named client, or for a number, a client that has only that test shard."""
        population = self._workplace.population_in(call.stage)
        if isinstance(recipient, str):
            data = population.clients[recipient]
            test = population.test if call.is_test and population.test else data.test
            name, samples = recipient, (data.train, data.holdout, test)
        else:
            assert population.test is not None
            start = recipient * TEST_SHARD_SIZE
            shard = population.test[start : start + TEST_SHARD_SIZE]
            # Not the bare number, under which it would find a client's private state.
            name, samples = f"test shard {recipient}", (shard[:0], shard[:0], shard)
        moment = call.round, call.exchange
        return Client(self._workplace, name, samples, call.stage, moment)
