"""Training rows as a learner sees them, on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.data.population import folds_of
from fedbeat.data.samples import Samples

if TYPE_CHECKING:  # The report fits a learner too, and need not wait for Lightning.
    from fedbeat.federation.client.batching import ClientBatch

T = TypeVar("T")

FOLDS = 5
# No input is larger, so that its square is finite.
LARGEST_INPUT = 1e15


@dataclass(frozen=True)
class Rows:
    """The training rows of one client or, in a simulation, of several end to end.

    Args:
        samples: Each client's.
        labels: In the form that the target takes, [N, ...].
        draws: A number in [0, 1) for each row, [N]. Rows of one group share it.
        groups: The number of each row's group, [N].
        is_counted: False for the rows of a client whose labels are left out, [N].
    """

    description: Description
    samples: Sequence[Samples]
    labels: Tensor
    draws: Tensor
    groups: Tensor
    is_counted: Tensor
    memory: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, clients: "ClientBatch", is_counted: Tensor) -> "Rows":
        starts = accumulate(clients.sizes, initial=0)
        groups = [
            client.units + start for client, start in zip(clients.members, starts, strict=False)
        ]
        return cls(
            clients.description,
            [client.train for client in clients.members],
            clients.concatenate(lambda client: client.train.labels),
            clients.concatenate(lambda client: client.draws),
            torch.cat(groups),
            is_counted,
        )

    def __len__(self) -> int:
        return len(self.draws)

    @property
    def sizes(self) -> list[int]:
        return [len(samples) for samples in self.samples]

    @cached_property
    def folds(self) -> Tensor:
        """Each row's cross-validation fold, [N]."""
        return folds_of(self.draws, FOLDS)

    @cached_property
    def is_training(self) -> Tensor:
        """[FOLDS + 1, N]: whether a row trains each fold's model and, last, that of all rows."""
        return (self.folds != torch.arange(FOLDS + 1)[:, None]) & self.is_counted

    @cached_property
    def is_validation(self) -> Tensor:
        """[FOLDS + 1, N]: whether a row scores each of those models."""
        return ~self.is_training & self.is_counted

    def batches(self) -> Iterator[Tensor]:
        """Yield all inputs as a network takes them, in order. No batch spans two clients."""
        for samples in self.samples:
            for raw, *_ in samples.batches(self.description.max_batch_rows):
                x = self.description.prepare(raw)
                is_float = x.is_floating_point()
                yield x.nan_to_num_().clamp_(-LARGEST_INPUT, LARGEST_INPUT) if is_float else x

    def with_labels(self, labels: Tensor) -> "Rows":
        """Return the same rows, and the same memory, with other labels."""
        return replace(self, labels=labels)

    def remember(self, key: str, make: Callable[[], T]) -> T:
        """Return what `make` gives. It is kept at least until the round ends."""
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]
