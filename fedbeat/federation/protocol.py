"""The contract between the server and a transport: calls, visits and reserved scalars."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from fedbeat.errors import UserError
from fedbeat.federation.message import Message

# Test rows are scored in shards of a fixed size, so that any number of workers gives one result.
TEST_SHARD_SIZE = 1024

# The kind of model that a finished stage leaves. An estimator predicts the transition matrix T(x),
# and a calibration belongs to the last classifier before it.
Product = Literal["classifier", "estimator", "calibration", "beliefs"]

# The names of scalars that the loop adds to a reply, and takes off again.
METRICS = "_figures"  # What the task passed to `Client.report`.
FAILURE = "_failure"  # The traceback of an exception in the task.
USER_ERROR = "_mistake"  # The text of a `UserError` in the task. It ends the run.
REFUSAL = "_refusal"  # Why there is no reply, as the rest of a sentence about the client.
THAWED = "_changed_frozen_weights"  # 1 if the task changed a frozen weight, and else 0.
MEMBERS = "_members"  # From a batch of clients: a list with the scalars of each.
MEMBER_ROW_COUNT = "_rows_apart"  # From a batch of clients: its `member_row_count`.
# The refusal of a site that cannot be reached.
AWAY = "is away."

# In a private run:
SUM_REQUEST = "_order"  # The scalar of a message that says how the reply is to be summed.
DESCRIPTION_STAGE = "(description)"  # The stage name under which the data is described.
TALLY = "(metrics)"  # The task name under which a round's metrics are summed.

MAX_ERRORS_SHOWN = 3


class TooFewReplies(UserError):
    """Too many clients failed for a round to count. The text holds their errors."""

    @classmethod
    def from_faults(
        cls, call: "Call", faults: Mapping[str, str], asked: int, needs_all: bool
    ) -> "TooFewReplies":
        """Return an error that counts the failed clients, and quotes a few distinct faults."""
        summary = f"{len(faults)} of {asked} clients failed in {call.moment}"
        summary += ", which needs all." if needs_all else "."
        client_by_fault = {fault: name for name, fault in faults.items()}
        examples = [f"Client {name} {fault}" for fault, name in client_by_fault.items()]
        return cls("\n".join([summary, *examples[:MAX_ERRORS_SHOWN]]))


@dataclass(frozen=True)
class Call:
    """Which task to run, and at which moment of which stage.

    Args:
        exchange: The number of the call within its round, from 1.
        weights: How many of the message's first tensors are weights to train and average.
        before: A task to run first in the same visit, on those weights.
        is_test: True if a client is to score all test data that it has at hand, not just its own.
        step: The step of a secure sum, if this is one.
        noise: Under differential privacy, the standard deviation of the total's noise.
        frozen: For each of the weights, `1` if it is frozen and `0` if not. Empty if none is.
        omits_unchanged: Whether a single reply leaves out the weights that are as they were sent.
    """

    stage: str
    task: str
    round: int
    exchange: int
    weights: int = 0
    before: str = ""
    is_test: bool = False
    step: str = ""
    noise: float = 0.0
    frozen: str = ""
    omits_unchanged: bool = False

    def frozen_among(self, weights: Iterable[str]) -> list[str]:
        """Return the names of the frozen weights, given the names of all of the call's weights."""
        return [name for name, flag in zip(weights, self.frozen, strict=False) if flag == "1"]

    @property
    def moment(self) -> str:
        """The round and the stage in words."""
        return (
            f"round {self.round} of {self.stage}"
            if self.stage != DESCRIPTION_STAGE
            else "the description"
        )


# A client by name, a batch of clients by their names, or a shard of the test set by number.
Recipient = str | list[str] | int


@dataclass(frozen=True)
class Visit:
    """A message and its recipient.

    Args:
        size: The recipient's number of training samples, by which the workers' load is balanced.
        home: Visits with the same number go to the same process, which holds a secure sum's keys.
    """

    recipient: Recipient
    message: Message
    size: int
    home: int | None = None


class Transport(Protocol):
    """Carries messages to clients, wherever they are."""

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        """Yield one reply per visit, in the order of the visits."""


class Attendance:
    """Which clients can be reached during a round: in a simulation, all. Real sites override it.

    Attributes:
        seconds: How long `wait_for` waits at most.
        keyed_connections: The `connections` over which the last secure sum succeeded, if it did.
    """

    seconds: float = 0.0
    keyed_connections: object = None

    def connections(self) -> object:
        """Return a value that changes when a client connects anew, and so drops its keys."""
        return ()

    def begin_round(self) -> None:
        """Admit the clients that are connected now. One that connects later waits a round."""

    def absent_clients(self) -> list[str]:
        """Return the clients that have not been connected throughout this round.

        A client that has restarted is among them even if it is back, since its memory is lost.
        """
        return []

    def wait_for(self, names: Sequence[str], count: int) -> bool:
        """Wait until `count` of these clients are connected. Return False if time runs out."""
        return True
