"""The server, as a stage sees it during one round."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch

from fedbeat.data.description import Description
from fedbeat.data.simulation.availability import Availability
from fedbeat.errors import UserError
from fedbeat.federation.aggregation.merging import Median, WeightedMean, clipped
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.metrics import Figures, Tally
from fedbeat.federation.storage.history import TRAFFIC
from fedbeat.federation.transport.worker import (
    FAILURE,
    FIGURES,
    MISTAKE,
    REFUSAL,
    TEST_SHARD,
    Call,
    Transport,
    Visit,
)
from fedbeat.seeding import generator

log = logging.getLogger(__name__)

Task = Callable[[Client, Message], Message | None]

Merge = Literal["mean", "median"]

ERRORS_SHOWN = 3


class TooFewReplies(UserError):
    """Too many clients failed for a round to count. The text holds their errors."""


@dataclass(frozen=True)
class Federation:
    """What the server has for a whole run. None of it leads to a client's samples."""

    description: Description
    seed: int
    device: torch.device
    transport: Transport
    availability: Availability
    test_size: int
    min_replies: int
    finished_state: Callable[[str], Any]
    on_message: Callable[..., None]
    merge: Merge = "mean"
    clip: float | None = None
    is_connected: Callable[[str], bool] = lambda client: True


class Server:
    """Sends messages and takes in the replies.

    Attributes:
        round: Counted from 1. It is 0 in `Stage.start`, and one past the last in `Stage.finish`.
        description: What everyone knows about the data.
        clients: The names of all clients.
        random: A generator that depends on the seed, the stage and the round alone.
    """

    def __init__(self, federation: Federation, stage: str, round: int) -> None:
        self.round = round
        self.description = federation.description
        self.clients = list(federation.description.sizes)
        self.seed = federation.seed
        self.random = generator(federation.seed, "server", stage, round)
        self._federation, self._stage = federation, stage
        self._exchanges = 0
        self._tally = Tally()
        self._own: dict[str, float] = dict.fromkeys(TRAFFIC, 0)

    def choose(self, share: float = 1.0, among: Sequence[str] | None = None) -> list[str]:
        """Draw a share of the clients that are present in this round. None may be."""
        is_present = self._federation.availability.is_present
        wanted = self.clients if among is None else among
        candidates = list(filter(self._federation.is_connected, wanted))
        if wanted and not candidates:
            raise TooFewReplies(f"{self._stage} needs one of {', '.join(wanted)}. All are away.")
        present = [c for c in candidates if is_present(c, self.seed, self._stage, self.round)]
        order = torch.randperm(len(present), generator=self.random)
        chosen = order[: max(1, round(share * len(present)))].sort().values.tolist()
        return [present[index] for index in chosen]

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

        The order is fixed, largest client first, wherever and whenever the clients ran. A reply
        that failed, is not finite or is misshapen is left out with a warning.

        Args:
            task: A method of the running stage.
            message: One message for all, or one for each client by name.
            clients: Whom to ask. By default all, or those that have a message.
            like: Tensors whose names, shapes and types each reply must have.
            numbers: The scalars that each reply must have, as numbers.
        """
        sizes = self.description.sizes
        own = message if isinstance(message, Mapping) else None
        shared = message if isinstance(message, Message) else Message()
        asked = clients if clients is not None else own if own is not None else self.clients
        names = sorted(asked, key=lambda name: (-sizes[name], name))
        visits = [Visit(name, own[name] if own else shared, sizes[name]) for name in names]
        faults, connected = {}, set(filter(self._federation.is_connected, self.clients))
        for name, visit, reply in zip(names, visits, self._deliver(task, visits), strict=True):
            self._own["bytes_down"] += visit.message.nbytes
            self._own["bytes_up"] += reply.nbytes
            self._federation.on_message(self._stage, task.__name__, name, visit.message, reply)
            if fault := _fault(reply, like, numbers, sizes[name], self.description.held_out):
                faults[name] = fault
                continue
            scalars = dict(reply.scalars)
            if not self._tally.fits(scalars[FIGURES]):
                faults[name] = "sent figures of another shape than the others'."
                continue
            self._tally.add(scalars.pop(FIGURES), name)
            yield name, Message(reply.tensors, scalars)
        self._judge(faults, len(names), connected)

    def test(self, task: Task, message: Message) -> None:
        """Run a task on each shard of the test set, as `client.test`. Only its reports are kept."""
        shards = range(math.ceil(self._federation.test_size / TEST_SHARD))
        for reply in self._deliver(task, [Visit(shard, message, 1) for shard in shards]):
            if FAILURE in reply.scalars:
                raise UserError(f"Scoring the test set failed:\n{reply.scalars[FAILURE]}")
            self._tally.add(reply.scalars[FIGURES])

    def merger(self, with_variance: bool = False) -> WeightedMean | Median:
        """What to add replies to: a weighted mean, unless the trainer's `merge` says otherwise."""
        return (Median if self._federation.merge == "median" else WeightedMean)(with_variance)

    def clipped(self, weights: Tensors, sent: Tensors) -> Tensors:
        """A client's weights, no further from those it was sent than the trainer's `clip`."""
        return clipped(weights, sent, self._federation.clip)

    def log(self, name: str, value: float) -> None:
        """Add a figure of the server's own to this round's logs."""
        self._own[name] = value

    def result(self, stage: str) -> Any:
        """The state that a finished stage handed over."""
        return self._federation.finished_state(stage)

    def _deliver(self, task: Task, visits: Sequence[Visit]) -> Iterator[Message]:
        self._exchanges += 1
        call = Call(self._stage, task.__name__, self.round, self._exchanges)
        replies = self._federation.transport.deliver(call, visits)
        try:
            for reply in replies:
                if MISTAKE in reply.scalars:
                    raise UserError(reply.scalars[MISTAKE])
                yield reply
        except GeneratorExit:
            for _ in replies:  # The stage stopped reading. The next exchange must not see these.
                pass

    def _judge(self, faults: Mapping[str, str], asked: int, connected: set[str]) -> None:
        """While enough sites are there, those that are away stop no exchange."""
        moment = f"round {self.round} of {self._stage}"
        away = [name for name in faults if not self._federation.is_connected(name)]
        if asked - len(faults) < min(self._federation.min_replies, asked - len(away)):
            distinct = list({fault: name for name, fault in faults.items()}.items())
            errors = "\n".join(f"Client {name} {fault}" for fault, name in distinct[:ERRORS_SHOWN])
            raise TooFewReplies(f"{len(faults)} of {asked} clients failed in {moment}.\n{errors}")
        for name, fault in faults.items():
            if name in connected:
                log.warning("Client %s is left out of %s: it %s", name, moment, fault)


def figures_of(server: Server) -> Figures:
    """What was reported to a server. It is no method, since a stage must not steer by these."""
    return server._tally.figures().updated(Figures(server._own))


def _fault(
    reply: Message, like: Tensors | None, numbers: Sequence[str], size: int, held_out: int
) -> str | None:
    if FAILURE in reply.scalars:
        return f"raised an error.\n{reply.scalars[FAILURE].rstrip()}"
    if REFUSAL in reply.scalars:
        return reply.scalars[REFUSAL]
    if like is not None and _layout(reply.tensors) != _layout(like):
        wrong = min(name for name, _ in _layout(reply.tensors).items() ^ _layout(like).items())
        return f"sent tensors of the wrong name, shape or type, such as {wrong}."
    if missing := [name for name in numbers if not isinstance(reply.scalars.get(name), Real)]:
        return f"sent no number for {', '.join(missing)}."
    if not _is_finite(reply):
        return "sent values that are not finite. Its training diverged: try a lower lr."
    if "held_out" in numbers and not 0 <= reply.scalars["held_out"] <= held_out:
        return f"claims {reply.scalars['held_out']} held-out samples."
    count = reply.scalars.get("count", 0)
    if not (isinstance(count, int | float) and 0 <= count <= size):
        return f"claims {count} samples, but has {size}."
    return None


def _layout(tensors: Tensors) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in tensors.items()}


def _is_finite(reply: Message) -> bool:
    numbers = [each for each in reply.scalars.values() if isinstance(each, float)]
    # A sum is finite only if all of its terms are, and is far cheaper than testing each.
    sums = [t.sum(dtype=torch.float32) for t in reply.tensors.values() if t.is_floating_point()]
    return all(map(math.isfinite, [*numbers, *(torch.stack(sums).tolist() if sums else ())]))
