"""The server, as a stage sees it during one round."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.checks import Expected, plausible
from fedbeat.federation.aggregation.merging import Median, WeightedMean, clipped, merger
from fedbeat.federation.aggregation.some_rows import add_onto, filled
from fedbeat.federation.aggregation.updates import NewWeights
from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import is_additive
from fedbeat.federation.exchanges import Exchanges, Federation
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import TRAFFIC, Metrics
from fedbeat.federation.protocol import FAILURE, METRICS, TEST_SHARD, Call, TooFewReplies, Visit
from fedbeat.federation.traffic import Traffic
from fedbeat.seeding import generator

Task = Callable[[Client, Message], Message | None]

# Where a stage's memory keeps that of its `Traffic`.
SENT = "(sent)"


@dataclass(frozen=True)
class Totals:
    """All that a stage learns from `Server.aggregate`.

    Args:
        weights: The new weights, after the trainer's steps.
        variance: Each weight's variance among the clients, if that was asked for.
        tensors: The sums of the tensors that `like` names, on the CPU.
        scalars: The sums of the scalars that `numbers` names.
        clients: Those whose replies counted.
    """

    weights: Tensors
    variance: Tensors
    tensors: Tensors
    scalars: Mapping[str, Any]
    clients: list[str]

    def group(self, key: str) -> Tensors:
        return Message(self.tensors).group(key)


class Server:
    """Sends messages and takes in the replies.

    Attributes:
        round: Counted from 1. It is 0 in `Stage.start`, and one past the last in `Stage.finish`.
        description: What everyone knows about the data.
        clients: The names of all clients.
        random: A generator that depends on the seed, the stage and the round alone.
    """

    def __init__(
        self, federation: Federation, stage: str, round: int, memory: dict[str, Any] | None = None
    ) -> None:
        self._memory = {} if memory is None else memory  # Of the trainer's steps, for one stage.
        self.round = round
        self.description = federation.description
        self.clients = list(federation.description.sizes)
        self.seed = federation.seed
        self.random = generator(federation.seed, "server", stage, round)
        self._federation, self._stage = federation, stage
        self._exchanges = Exchanges(federation, Traffic(self._memory.setdefault(SENT, {})))
        self._calls = 0
        self._own: dict[str, float] = {}

    @property
    def absent_clients(self) -> list[str]:
        """The real sites that cannot be reached for the rest of this round."""
        return self._federation.attendance.absent_clients()

    def choose(self, share: float = 1.0, among: Sequence[str] | None = None) -> list[str]:
        """Draw a share of the clients that are present in this round. None may be."""
        is_present = self._federation.availability.is_present
        wanted = self.clients if among is None else among
        absent = [] if self._federation.needs_every_client else self.absent_clients
        candidates = [name for name in wanted if name not in absent]
        if wanted and not candidates:
            raise TooFewReplies(f"{self._stage} needs one of {', '.join(wanted)}. All are away.")
        present = [c for c in candidates if is_present(c, self.seed, self._stage, self.round)]
        order = torch.randperm(len(present), generator=self.random)
        chosen = order[: max(1, round(share * len(present)))].sort().values.tolist()
        return [present[index] for index in chosen]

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
            message: What all are sent.
            clients: Whom to ask. By default all.
            weights: Weights to send along. The task returns them trained, under the same names.
                They take the trainer's steps, and are averaged by the reply's scalar `count`,
                times its `worth`, from 0 to 1, if `numbers` names that.
            like: Tensors to sum, with the names, shapes and types that each reply must have. One
                named `counts` is scaled down if it adds up to more than the client's samples.
            numbers: The names of the scalars to sum.
            with_variance: Also give the weights' variance.
            before: A task to run first in the same visit, on the same weights. Its scalars join
                the reply's.
            average_by: Merge the tensors of `like` as the trainer merges weights, in place of
                summing them, with this further factor for each client. With no reply, none comes.
        """
        weights, like, message = weights or {}, like or {}, message or Message()
        options = self._federation.aggregation
        new, mean = NewWeights(weights, options, with_variance), merger(options.merge)()
        call = self._call(task, weights=len(weights), before=before.__name__ if before else "")
        sent = Message({**weights, **message.tensors}, message.scalars)
        expected = Expected({**new.update.like, **like}, numbers)
        tensors: Tensors = {n: torch.zeros_like(each, device="cpu") for n, each in like.items()}
        scalars, counted = dict.fromkeys(numbers, 0), []
        asked = self.clients if clients is None else clients
        for party, reply in self._exchanges.replies(call, sent, asked, expected, is_additive(task)):
            new.add(reply, share := expected.share(reply))
            size = sum(self.description.sizes[name] for name in party)
            own = plausible(reply.tensors, like, size) if like else {}
            if average_by is None:
                add_onto(tensors, own)
            else:
                mean.add(filled(own, like), share * average_by[party[0]])
            scalars = {name: each + reply.scalars[name] for name, each in scalars.items()}
            counted += party
        if average_by is not None:
            tensors = mean.mean() if mean.total else {}
        stepped = new.weights(self._memory.setdefault(call.task, {}))
        return Totals(stepped, new.variance(), tensors, scalars, counted)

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

        It is for methods that need single replies. Of the trainer's options, only `merge` and
        `clip` can apply to those, through `merger` and `clipped`.

        The order is fixed, largest client first, wherever and whenever the clients ran. A reply
        that failed, is not finite or is misshapen is left out with a warning.

        Args:
            task: A method of the running stage.
            message: One message for all, or one for each client by name.
            clients: Whom to ask. By default all, or those that have a message.
            like: Tensors whose names, shapes and types each reply must have.
            numbers: The scalars that each reply must have, as numbers.
        """
        if clients is None:
            clients = message if isinstance(message, Mapping) else self.clients
        call, expected = self._call(task), Expected(like, numbers)
        replies = self._exchanges.replies(call, message or Message(), clients, expected)
        return ((client, reply) for (client,), reply in replies)

    def test(self, task: Task, message: Message) -> None:
        """Run a task on each shard of the test set, as `client.test`. Only its reports are kept.

        With personal weights there is no one model, so each client scores its own.
        """
        size, sizes = self._federation.test_size, self.description.sizes
        visits = [Visit(shard, message, 1) for shard in range(math.ceil(size / TEST_SHARD))]
        if self._federation.aggregation.personal and (size or self.description.client_tests):
            visits = [Visit(name, message, 1) for name in sizes]
        replies = self._exchanges.deliver(self._call(task, is_test=True), visits)
        for visit, reply in zip(visits, replies, strict=True):
            if FAILURE in reply.scalars:
                raise UserError(f"Scoring the test set failed:\n{reply.scalars[FAILURE]}")
            client = visit.recipient if isinstance(visit.recipient, str) else None
            if self._exchanges.tally.fits(counts := reply.scalars.get(METRICS, {})):
                self._exchanges.tally.add(counts, client)

    def merger(self, with_variance: bool = False) -> WeightedMean | Median:
        """What to add single replies to: a weighted mean, or as the trainer's `merge` says."""
        options = self._federation.aggregation
        require(
            not options.needing_totals,
            f"The stage {self._stage} merges single replies itself, so --trainer."
            f"{', --trainer.'.join(options.needing_totals)} cannot apply. Leave that out, or let "
            "the stage call `server.aggregate`.",
        )
        return merger(options.merge)(with_variance)

    def require_plain_sums(self) -> None:
        """For a stage that averages no weights, and would ignore the options for them."""
        options = self._federation.aggregation.in_use
        require(
            not options,
            f"The stage {self._stage} averages no weights, so --trainer."
            f"{', --trainer.'.join(options)} cannot apply. Leave that out, or use a method that "
            "does, such as --method JointTransition.",
        )

    def clipped(self, weights: Tensors, sent: Tensors) -> Tensors:
        """A client's weights, no further from those it was sent than the trainer's `clip`."""
        return clipped(weights, sent, self._federation.aggregation.clip)

    def first_weights(self, fresh: Tensors) -> Tensors:
        """Where a classifier starts: at these weights, or at those of the run that is updated."""
        earlier = self._federation.earlier
        return earlier.weights_for(fresh, self.description) if earlier else fresh

    def log(self, name: str, value: float) -> None:
        """Add a metric of the server's own to this round's logs."""
        self._own[name] = value

    def result(self, stage: str) -> Any:
        """The state that a finished stage handed over."""
        return self._federation.finished_state(stage)

    def _metrics(self) -> Metrics:
        tally, traffic = self._exchanges.tally, self._exchanges.traffic
        own = dict[str, float](zip(TRAFFIC, (traffic.down, traffic.up), strict=True)) | self._own
        return tally.metrics().updated(Metrics(own))

    def _call(self, task: Task, **options: Any) -> Call:
        self._calls += 1
        return Call(self._stage, task.__name__, self.round, self._calls, **options)


def metrics_of(server: Server) -> Metrics:
    """What was reported to a server. It is no method, since a stage must not steer by these."""
    return server._metrics()


def faults_of(server: Server) -> dict[str, str]:
    """Return, by client, why one of its replies in the server's round did not count."""
    return server._exchanges.faults
