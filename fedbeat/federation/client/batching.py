"""Batching several simulated clients into one call.

A simulation spends more time on calling a small client than on its work. A task that is written for
a batch of clients must give the same bits as if each client had answered alone, as real sites do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.client.visit import Client
from fedbeat.federation.message import Message

T = TypeVar("T")

MAX_MEMBERS = 256  # The clients in a batch.


@dataclass
class ClientBatch:
    """A batch of clients whose training samples are concatenated. A real site is a batch of one.

    Attributes:
        members: The clients, in the order of their samples.
        member_row_count: In a row-sparse reply, the rows that the members' separate replies would
            have in all. The task sets it, and it serves only to count bytes.
    """

    members: Sequence[Client]
    member_row_count: int = 0

    @property
    def description(self) -> Description:
        return self.members[0].description

    @property
    def round(self) -> int:
        return self.members[0].round

    @property
    def sizes(self) -> list[int]:
        """Each member's number of training samples."""
        return self.cached("sizes", lambda: [len(member.train) for member in self.members])

    def concatenate(self, tensor_of: Callable[[Client], Tensor]) -> Tensor:
        """Return the members' tensors, concatenated along the first axis."""
        return torch.cat([tensor_of(member) for member in self.members])

    def repeat_per_row(self, value_of: Callable[[Client], Any]) -> Tensor:
        """Return each member's value, repeated for each of its training samples: [rows]."""
        values = torch.tensor([value_of(member) for member in self.members])
        return values.repeat_interleave(torch.tensor(self.sizes))

    def cached(self, key: str, make: Callable[[], T], version: int = 0) -> T:
        """Return `make()`, and keep the result for this batch as `Client.cached` does."""
        return self.members[0].cached(f"{key} of {len(self.members)}", make, version)


def additive(
    task: Callable[[Any, ClientBatch, Message], Message | None],
) -> Callable[[Any, Client, Message], Message | None]:
    """Decorate a task that takes a batch of clients, and returns the sum of their replies.

    Its tensors should be integers, since only those add up to the same bits in any order.
    """

    @wraps(task)
    def run_alone(stage: Any, client: Client, message: Message) -> Message | None:
        return task(stage, ClientBatch([client]), message)

    vars(run_alone)["run_batch"] = task
    return run_alone


def is_additive(task: Callable[..., Any]) -> bool:
    return hasattr(task, "run_batch")


def batch_clients(
    names: Sequence[str], description: Description, max_members: int
) -> list[list[str]]:
    """Cut the clients, in order, into batches. These do not depend on the number of workers."""
    max_members = min(max_members, MAX_MEMBERS)
    batches: list[list[str]] = []
    free_rows = 0
    for name in names:
        size = description.sizes[name]
        if not batches or size > free_rows or len(batches[-1]) == max_members:
            batches.append([])
            free_rows = description.max_batch_rows
        batches[-1].append(name)
        free_rows -= size
    return batches
