"""The server, as a stage sees it during one round: it sends tasks and returns the totals."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.checks import ReplySpec
from fedbeat.federation.aggregation.frozen import changed_names, frozen_names
from fedbeat.federation.aggregation.merging import Median, WeightedMean, clip_change, create_merger
from fedbeat.federation.aggregation.totals import Totals, add_up
from fedbeat.federation.aggregation.updates import WeightAggregator
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import is_additive
from fedbeat.federation.exchanges import Exchanges, Federation
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.protocol import (
    FAILURE,
    METRICS,
    TEST_SHARD_SIZE,
    THAWED,
    Call,
    TooFewReplies,
    Visit,
)
from fedbeat.federation.traffic import Traffic
from fedbeat.runs.metrics import TRAFFIC, Metrics
from fedbeat.seeding import generator

# A method of a stage that runs on a client.
Task = Callable[[Client, Message], Message | None]

# Keys of the server's memory: the state of `Traffic`, and the names of the frozen weights.
TRAFFIC_MEMORY, FROZEN_MEMORY = "(held)", "(frozen)"


class Server:
    """Sends messages to clients and takes in the replies. Each round has a new server.

    Args:
        memory: What must outlast the round besides the stage's state, such as the server
            optimiser's momentum. The loop checkpoints it.

    Attributes:
        round: Counted from 1. It is 0 in `Stage.start`, and one past the last in `Stage.finish`.
        description: What everyone knows about the data: `num_classes`, `classes`, `shape`,
            `target`, and each client's number of samples in `sizes`.
        clients: The names of all clients.
        random: A generator that depends on the seed, the stage and the round alone.
    """

    def __init__(
        self, federation: Federation, stage: str, round: int, memory: dict[str, Any] | None = None
    ) -> None:
        self.round = round
        self.description = federation.description
        self.clients = list(federation.description.sizes)
        self.seed = federation.seed
        self.random = generator(federation.seed, "server", stage, round)
        self._federation = federation
        self._stage = stage
        self._memory = {} if memory is None else memory
        traffic = Traffic(self._memory.setdefault(TRAFFIC_MEMORY, {}), self.clients)
        self._exchanges = Exchanges(federation, traffic)
        self._num_calls = 0
        self._logged: dict[str, float] = {}

    @property
    def absent_clients(self) -> list[str]:
        """The real sites that cannot be reached for the rest of this round."""
        return self._federation.attendance.absent_clients()

    def choose(self, share: float = 1.0, among: Sequence[str] | None = None) -> list[str]:
        """Sample a share of the clients that are present in this round, and at least one.

        The list is empty if the simulated availability leaves no client present.
        """
        wanted = self.clients if among is None else among
        absent = [] if self._federation.needs_every_client else self.absent_clients
        reachable = [name for name in wanted if name not in absent]
        if wanted and not reachable:
            raise TooFewReplies(f"{self._stage} needs one of {', '.join(wanted)}. All are away.")
        is_present = self._federation.availability.is_present
        present = [
            name for name in reachable if is_present(name, self.seed, self._stage, self.round)
        ]
        count = max(1, round(share * len(present)))
        shuffled = torch.randperm(len(present), generator=self.random)
        return [present[index] for index in sorted(shuffled[:count].tolist())]

    def aggregate(
        self,
        task: Task,
        message: Message | None = None,
        clients: Iterable[str] | None = None,
        *,
        weights: Tensors | None = None,
        like: Tensors | None = None,
        numbers: Sequence[str] = (),
        with_variance: bool = False,
        before: Task | None = None,
        average_by: Mapping[str, float] | None = None,
    ) -> Totals:
        """Have clients run a task, and return the totals of their replies.

        A reply that failed, is not finite or is misshapen is left out with a warning. In a stage
        that `needs_every_client`, and in a private run, it fails the round.

        Args:
            task: A method of the running stage.
            message: What every client is sent.
            clients: The clients to ask. By default all.
            weights: Weights to send along. The task returns them trained, under the same names.
                A reply weighs as much in their mean as its scalar `count`, times its scalar
                `worth`, from 0 to 1, if `numbers` names that. The trainer's steps apply to them.
            like: Tensors to sum, with the names, shapes and dtypes that each reply must have. One
                named `counts` is scaled down if it adds up to more than the client's samples.
                The sums are unweighted, and take neither the trainer's steps nor compression.
            numbers: The names of the scalars to sum.
            with_variance: Also return the variance of each weight among the clients.
            before: A task to run first in the same visit, on the same weights. Its scalars are
                added to the reply.
            average_by: By client, a further factor for its weight in a mean. If given, the tensors
                of `like` are merged as the trainer merges weights, and not summed. If no reply
                counts, the totals then hold no tensors.
        """
        weights, like, message = weights or {}, like or {}, message or Message()
        call = self._next_call(task, weights=len(weights), before=before.__name__ if before else "")
        message = Message({**weights, **message.tensors}, message.scalars)
        clients = list(self.clients if clients is None else clients)

        def ask(frozen: set[str]) -> tuple[WeightAggregator, Totals]:
            options = self._federation.aggregation
            aggregator = WeightAggregator(weights, options, with_variance, frozen)
            flags = "".join("01"[name in frozen] for name in weights) if frozen else ""
            asked = ReplySpec(like, [*numbers, THAWED] if frozen else numbers)
            return aggregator, self._total(
                task, replace(call, frozen=flags), message, clients, aggregator, asked, average_by
            )

        frozen = weights.keys() & self._memory.get(FROZEN_MEMORY, ())
        earlier_tally = deepcopy(self._exchanges.tally) if frozen else self._exchanges.tally
        aggregator, totals = ask(frozen)
        if totals.scalars.get(THAWED):
            # The same call draws the same randomness, and clients read the same private state.
            self._exchanges.tally = earlier_tally
            aggregator, totals = ask(set())
            # A median or a compression may hide which weights changed. Then none counts as frozen.
            thawed = changed_names(frozen, weights, totals.weights) or frozen
            self._memory[FROZEN_MEMORY] = sorted(set(self._memory[FROZEN_MEMORY]) - set(thawed))
        step_memory = self._memory.setdefault(call.task, {})
        new_weights = aggregator.apply_server_steps(totals.weights, step_memory)
        scalars = {name: totals.scalars[name] for name in numbers}
        return replace(totals, weights=new_weights, scalars=scalars)

    def skip_frozen(self, module: nn.Module) -> None:
        """For the rest of the stage, let no client send back this module's frozen weights.

        Tasks and totals still have all weights. One that a client does change is averaged as usual.
        """
        self._memory[FROZEN_MEMORY] = frozen_names(module)

    def exchange(
        self,
        task: Task,
        message: Message | Mapping[str, Message] | None = None,
        clients: Iterable[str] | None = None,
        like: Tensors | None = None,
        numbers: Sequence[str] = (),
    ) -> dict[str, Message]:
        """Have clients run a task, and return their replies by name. See `stream`."""
        return dict(self.stream(task, message, clients, like, numbers))

    def stream(
        self,
        task: Task,
        message: Message | Mapping[str, Message] | None = None,
        clients: Iterable[str] | None = None,
        like: Tensors | None = None,
        numbers: Sequence[str] = (),
    ) -> Iterator[tuple[str, Message]]:
        """Yield `(client, reply)` one at a time, so that large replies can be merged and dropped.

        This is for methods that sums cannot serve. Of the trainer's options, only `merge` and
        `clip` can apply to single replies, through `merger` and `clipped`.

        The order is fixed, largest client first, wherever and whenever the clients ran. A reply
        that failed, is not finite or is misshapen is left out with a warning.

        Args:
            task: A method of the running stage.
            message: One message for all, or one for each client by name.
            clients: The clients to ask. By default all, or all that have a message.
            like: Tensors whose names, shapes and dtypes each reply must have.
            numbers: The scalars that each reply must have, as numbers.
        """
        if clients is None:
            clients = message if isinstance(message, Mapping) else self.clients
        has_frozen = any(name in (like or {}) for name in self._memory.get(FROZEN_MEMORY, ()))
        call = self._next_call(task, omits_unchanged=has_frozen)
        replies = self._exchanges.run(call, message or Message(), clients, ReplySpec(like, numbers))
        return ((client, reply) for (client,), reply in replies)

    def test(self, task: Task, message: Message) -> None:
        """Run a task on each shard of the test set, as `client.test`. Only its reports are kept.

        With personal weights there is no one model, so each client scores its own.
        """
        test_size = self._federation.test_size
        if self._federation.aggregation.personal and (test_size or self.description.client_tests):
            visits = [Visit(name, message, 1) for name in self.clients]
        else:
            num_shards = math.ceil(test_size / TEST_SHARD_SIZE)
            visits = [Visit(shard, message, 1) for shard in range(num_shards)]
        replies = self._exchanges.deliver(self._next_call(task, is_test=True), visits)
        for visit, reply in zip(visits, replies, strict=True):
            if FAILURE in reply.scalars:
                raise UserError(f"Scoring the test set failed:\n{reply.scalars[FAILURE]}")
            client = visit.recipient if isinstance(visit.recipient, str) else None
            counts = reply.scalars.get(METRICS, {})
            if self._exchanges.tally.can_add(counts):
                self._exchanges.tally.add(counts, client)

    def merger(self, with_variance: bool = False) -> WeightedMean | Median:
        """Return an empty mean or median, as the trainer's `merge` says, for single replies."""
        options = self._federation.aggregation
        flags = ", ".join(f"--trainer.{name}" for name in options.needing_aggregate)
        require(
            not flags,
            f"The stage {self._stage} merges single replies itself, so {flags} cannot apply. "
            "Leave that out, or let the stage call `server.aggregate`.",
        )
        return create_merger(options.merge, with_variance)

    def require_plain_sums(self) -> None:
        """Refuse the trainer's aggregation options, for a stage that averages no weights."""
        flags = ", ".join(f"--trainer.{name}" for name in self._federation.aggregation.in_use)
        require(
            not flags,
            f"The stage {self._stage} averages no weights, so {flags} cannot apply. Leave that "
            "out, or use a method that does, such as --method JointTransition.",
        )

    def clipped(self, weights: Tensors, sent: Tensors) -> Tensors:
        """Return a client's weights, at most the trainer's `clip` away from those it was sent."""
        return clip_change(weights, sent, self._federation.aggregation.clip)

    def first_weights(self, fresh: Tensors) -> Tensors:
        """Return a classifier's initial weights: `fresh`, or those of the run being updated."""
        earlier = self._federation.earlier
        return earlier.weights_for(fresh, self.description) if earlier else fresh

    def log(self, name: str, value: float) -> None:
        """Add a metric of the server's own to this round's logs."""
        self._logged[name] = value

    def result(self, stage: str) -> Any:
        """Return the final state of the finished stage of this name."""
        return self._federation.finished_state(stage)

    def _total(
        self,
        task: Task,
        call: Call,
        message: Message,
        clients: list[str],
        aggregator: WeightAggregator,
        asked: ReplySpec,
        average_by: Mapping[str, float] | None,
    ) -> Totals:
        """Ask the clients once. The weights of the totals are those that travelled, merged.

        Args:
            asked: What a reply holds besides its weights.
        """
        spec = ReplySpec({**aggregator.update.like, **(asked.like or {})}, asked.numbers)
        replies = self._exchanges.run(call, message, clients, spec, is_additive(task))
        return add_up(replies, aggregator, asked, self.description.sizes, average_by)

    def _collect_metrics(self) -> Metrics:
        traffic = self._exchanges.traffic
        byte_counts = dict[str, float](zip(TRAFFIC, (traffic.down, traffic.up), strict=True))
        return self._exchanges.tally.metrics().merge(Metrics(byte_counts | self._logged))

    def _next_call(self, task: Task, **options: Any) -> Call:
        self._num_calls += 1
        return Call(self._stage, task.__name__, self.round, self._num_calls, **options)


def collect_metrics(server: Server) -> Metrics:
    """Return the round's metrics. This is not a method, since a stage must not steer by them."""
    return server._collect_metrics()


def collect_faults(server: Server) -> dict[str, str]:
    """Return, by client, why one of its replies in the server's round did not count."""
    return server._exchanges.faults
