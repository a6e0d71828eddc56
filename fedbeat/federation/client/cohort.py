"""Several clients as one. A simulation spends more on calling a small client than on its work.

A task for a cohort gives the same bits as if each member had answered alone, as real sites do.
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

MOST_MEMBERS, MOST_ROWS, MOST_LOGITS = 256, 16_384, 2**20


@dataclass
class Cohort:
    """Clients whose training samples are taken end to end. A real site is a cohort of one.

    Attributes:
        rows_apart: Where tensors travel as `some_rows`, how many its members' own have together.
    """

    members: Sequence[Client]
    rows_apart: int = 0

    @property
    def description(self) -> Description:
        return self.members[0].description

    @property
    def round(self) -> int:
        return self.members[0].round

    @property
    def sizes(self) -> list[int]:
        return self.cached("sizes", lambda: [len(member.train) for member in self.members])

    def joined(self, of: Callable[[Client], Tensor]) -> Tensor:
        return torch.cat([of(member) for member in self.members])

    def by_row(self, of: Callable[[Client], Any]) -> Tensor:
        """A value of each member, once for each of its training samples."""
        values = torch.tensor([of(member) for member in self.members])
        return values.repeat_interleave(torch.tensor(self.sizes))

    def cached(self, key: str, make: Callable[[], T], version: int = 0) -> T:
        return self.members[0].cached(f"{key} of {len(self.members)}", make, version)


def additive(
    task: Callable[[Any, Cohort, Message], Message | None],
) -> Callable[[Any, Client, Message], Message | None]:
    """Marks a task that gives the sum of a cohort's tensors. Only integers add up exactly."""

    @wraps(task)
    def alone(stage: Any, client: Client, message: Message) -> Message | None:
        return task(stage, Cohort([client]), message)

    vars(alone)["for_cohort"] = task
    return alone


def is_additive(task: Callable[..., Any]) -> bool:
    return hasattr(task, "for_cohort")


def most_rows(description: Description) -> int:
    """How many samples to work on at once."""
    return min(MOST_ROWS, MOST_LOGITS // description.num_classes)


def in_cohorts(names: Sequence[str], description: Description, members: int) -> list[list[str]]:
    """The clients in order, in groups that do not depend on the number of workers."""
    cohorts: list[list[str]] = []
    room = 0
    for name in names:
        if (
            not cohorts
            or description.sizes[name] > room
            or len(cohorts[-1]) == min(members, MOST_MEMBERS)
        ):
            cohorts.append([])
            room = most_rows(description)
        cohorts[-1].append(name)
        room -= description.sizes[name]
    return cohorts
