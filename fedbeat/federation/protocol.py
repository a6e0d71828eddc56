"""What the server asks of a transport, and what the loop adds to a task's reply."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from fedbeat.federation.message import Message

# Test rows are scored in shards of a fixed size, so that any number of workers gives one result.
TEST_SHARD = 1024

# Scalars that the loop adds to a reply and takes off again.
METRICS, FAILURE, MISTAKE = "_figures", "_failure", "_mistake"
# Why a transport has no reply to give, as the rest of a sentence about the client.
REFUSAL = "_refusal"


@dataclass(frozen=True)
class Call:
    """Which task to run, and at which moment of which stage.

    Args:
        weights: How many of the message's first tensors are weights to train and average.
        before: A task to run first in the same visit, on those weights.
        is_test: True if a client is to score all test data that it has at hand, not just its own.
    """

    stage: str
    task: str
    round: int
    exchange: int
    weights: int = 0
    before: str = ""
    is_test: bool = False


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
