"""A client's training samples as matrices on the CPU, with their labels and folds."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedbeat.federation.client import Client
from fedbeat.federation.message import Tensors
from fedbeat.methods.stages.blend.terms import Bags

FOLDS = 5
# A block of rows has at most so many rows, and so many rows times classes.
BLOCK_ROWS, BLOCK_LOGITS = 16_384, 2**20
# No input is larger, so that its square is finite.
LARGEST = 1e15


@dataclass(frozen=True)
class Vectors:
    values: Tensor

    @cached_property
    def squared_lengths(self) -> Tensor:
        return self.values.square().sum(1)

    def times(self, weights: Tensor) -> Tensor:
        return self.values @ weights

    def add_gradient(self, errors: Tensor, onto: Tensor) -> None:
        onto += (errors @ self.values).T


@dataclass(frozen=True)
class Rows:
    """A block of a client's training samples."""

    x: Vectors | Bags
    labels: Tensor
    folds: Tensor
    is_trusted: Tensor


def blocks_of(client: Client, terms: Tensors) -> list[Rows]:
    """All of its training samples in order. `terms` are those of texts, and empty for vectors."""

    def make() -> list[Rows]:
        size = min(BLOCK_ROWS, BLOCK_LOGITS // client.description.num_classes)
        samples = client.train.with_targets(
            client.train.labels, client.folds(FOLDS), client.trusted
        )
        return [
            Rows(Bags.of(x, terms) if terms else Vectors(prepare(x)), *targets)
            for x, *targets in samples.batches(size)
        ]

    def prepare(x: Tensor) -> Tensor:
        return client.description.prepare(x).nan_to_num_().clamp_(-LARGEST, LARGEST)

    return client.cached("blocks", make)


def vectors_of(client: Client) -> Tensor:
    """[N, D], as a network takes them."""
    return client.description.prepare(client.train.inputs.take(client.train.rows))
