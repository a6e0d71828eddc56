"""What the server asks of a transport, and what the loop adds to a task's reply."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from fedbeat.errors import UserError
from fedbeat.federation.message import Message

# Test rows are scored in shards of a fixed size, so that any number of workers gives one result.
TEST_SHARD = 1024

# What a stage hands over. An estimator is one of T(x), and a calibration is that of the last
# classifier before it.
Product = Literal["classifier", "estimator", "calibration"]

# Scalars that the loop adds to a reply and takes off again.
METRICS, FAILURE, MISTAKE = "_figures", "_failure", "_mistake"
# In a cohort's reply: the list of its members' scalars, and its `rows_apart`.
MEMBERS, ROWS_APART = "_members", "_rows_apart"
# Why a transport has no reply to give, as the rest of a sentence about the client.
REFUSAL, AWAY = "_refusal", "is away."
# In a private run: the scalar that says what a reply is to be summed as, the stage in which the
# data is described, and the task that sums a round's metrics.
ORDER, OPENING, TALLY = "_order", "(description)", "(metrics)"

ERRORS_SHOWN = 3


class TooFewReplies(UserError):
    """Too many clients failed for a round to count. The text holds their errors."""

    @classmethod
    def of(cls, finding: str, faults: Mapping[str, str]) -> "TooFewReplies":
        distinct = list({fault: name for name, fault in faults.items()}.items())
        errors = (f"Client {name} {fault}" for fault, name in distinct[:ERRORS_SHOWN])
        return cls("\n".join([finding, *errors]))


@dataclass(frozen=True)
class Call:
    """Which task to run, and at which moment of which stage.

    Args:
        weights: How many of the message's first tensors are weights to train and average.
        before: A task to run first in the same visit, on those weights.
        is_test: True if a client is to score all test data that it has at hand, not just its own.
        step: The step of a secure sum, if this is one.
        noise: Under differential privacy, the deviation of the noise that the total must have.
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

    @property
    def moment(self) -> str:
        return f"round {self.round} of {self.stage}" if self.stage != OPENING else "the description"


# A client by name, a cohort by its members' names, or a shard of the test set by number.
Recipient = str | list[str] | int


@dataclass(frozen=True)
class Visit:
    """A message and whom it is for.

    Visits with one `home` go to one process, which can so remember the steps of a secure sum.
    """

    recipient: Recipient
    message: Message
    size: int
    home: int | None = None


class Transport(Protocol):
    """Carries messages to clients, wherever they are."""

    def deliver(self, call: Call, visits: Sequence[Visit]) -> Iterator[Message]:
        """One reply per visit, in the order of the visits."""


class Attendance:
    """Which clients can be reached during a round: in a simulation, all. Real sites override it.

    Attributes:
        seconds: How long `wait_for` waits at most.
    """

    seconds: float = 0.0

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
