"""Label noise models.

Throughout fedbeat, `transition[i, j]` is P(noisy = j | true = i), and each row sums to one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedbeat.data.inputs.batches import Inputs, flat_features
from fedbeat.data.readers.labels import class_positions, read_labels
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require, require_between
from fedbeat.listing import format_list
from fedbeat.seeding import generator
from fedbeat.settings import Choice

# (row ids [N], supposed true classes [N]) -> that row of each sample's matrix, [N, C].
TransitionRows = Callable[[Tensor, Tensor], Tensor]

CHUNK_ROWS = 4096


@dataclass(frozen=True)
class CleanData:
    """The data that noise is added to. `shares` holds each client's row ids."""

    source: Source
    inputs: Inputs
    shares: Mapping[str, Tensor]
    seed: int
    encoding: str | None = None  # Of any text file that a noise model reads.

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.source.y)

    @property
    def num_classes(self) -> int:
        return len(self.source.classes)


class Noise(Choice, ABC):
    """A way in which labels go wrong."""

    @abstractmethod
    def transition(self, clean: CleanData) -> TransitionRows:
        """Return a function that gives rows of each sample's true transition matrix."""

    def corrupt(self, clean: CleanData) -> tuple[Tensor, TransitionRows]:
        """Return a noisy label for each row, [N], and the `transition` that they follow.

        Rows that no client holds keep their labels.
        """
        transition, noisy = self.transition(clean), clean.labels.clone()
        draws = torch.rand(len(noisy), 1, generator=generator(clean.seed, "flips"))
        for rows in torch.cat(list(clean.shares.values())).split(CHUNK_ROWS):
            bounds = transition(rows, noisy[rows]).cumsum(1)
            noisy[rows] = (draws[rows] * bounds[:, -1:] >= bounds[:, :-1]).sum(1)
        return noisy, transition


@dataclass(frozen=True)
class InstanceDependent(Noise):
    """Each sample has its own flip rate, and its input decides where it flips (Xia et al., 2020).

    Args:
        rate: The mean of the normal distribution, of deviation 0.1, that flip rates come from.
        max_rate: Where that distribution is cut off. BLTM and FedBeat use 0.6, which turns a
            nominal 50% into 47%.
    """

    rate: float = 0.3
    max_rate: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.max_rate <= 1, f"max_rate must be in (0, 1], not {self.max_rate}.")
        require_between("rate", self.rate, 0, self.max_rate)

    def transition(self, clean: CleanData) -> TransitionRows:
        rates = torch.empty(len(clean.source), 1)
        random = generator(clean.seed, "flip rates")
        torch.nn.init.trunc_normal_(rates, self.rate, 0.1, 0.0, self.max_rate, generator=random)

        def transition_rows(rows: Tensor, true: Tensor) -> Tensor:
            features = flat_features(clean.inputs, rows)
            scores = torch.empty(len(rows), clean.num_classes)
            for label in true.unique().tolist():
                # Drawn again at each use: all classes' matrices together grow with C².
                random = generator(clean.seed, "projection", label)
                projection = torch.randn(features.shape[1], clean.num_classes, generator=random)
                scores[true == label] = features[true == label] @ projection
            identity = one_hot(true, clean.num_classes)
            wrong = scores.masked_fill(identity.bool(), -torch.inf).softmax(1)
            return (1 - rates[rows]) * identity + rates[rows] * wrong

        return transition_rows


@dataclass(frozen=True)
class Symmetric(Noise):
    """A wrong label is any other class, with equal chance.

    Args:
        rate: The share of wrong labels.
        clients: The clients that have them, by name. By default all.
    """

    rate: float = 0.3
    clients: list[str | int] | None = None

    def __post_init__(self) -> None:
        require_between("rate", self.rate, 0, 1)

    def transition(self, clean: CleanData) -> TransitionRows:
        identity = torch.eye(clean.num_classes)
        matrix = (1 - self.rate) * identity + self.rate * (1 - identity) / (clean.num_classes - 1)
        is_noisy = torch.full((len(clean.source), 1), self.clients is None)
        for name in map(str, self.clients or ()):
            require(name in clean.shares, f"data.noise names the unknown client {name}.")
            is_noisy[clean.shares[name]] = True
        return lambda rows, true: torch.where(is_noisy[rows], matrix[true], identity[true])


@dataclass(frozen=True)
class PairFlip(Noise):
    """A wrong label is the next class, and the last class flips to the first.

    Args:
        rate: The share of wrong labels.
    """

    rate: float = 0.3

    def __post_init__(self) -> None:
        require_between("rate", self.rate, 0, 1)

    def transition(self, clean: CleanData) -> TransitionRows:
        identity = torch.eye(clean.num_classes)
        matrix = (1 - self.rate) * identity + self.rate * identity.roll(1, dims=1)
        return lambda rows, true: matrix[true]


@dataclass(frozen=True)
class Given(Noise):
    """Real noisy labels. The source's own labels count as the true ones.

    The true T is taken to be the class-level confusion between the two, over all clients.

    Args:
        key: The field that holds the noisy labels, or their name in the file at `path`. With a
            list, clients take one each in turn.
        path: A table, an .npz, or a `torch.save` file such as CIFAR-10N's `CIFAR-10_human.pt`.
            It goes row for row with the source, unless both have a column of ids.
    """

    key: str | list[str] = "worse_label"
    path: str | None = None

    def corrupt(self, clean: CleanData) -> tuple[Tensor, TransitionRows]:
        noisy, rows = self._noisy_labels(clean), torch.cat(list(clean.shares.values()))
        counts = torch.eye(clean.num_classes) * 1e-6  # A class that no client holds stays itself.
        counts.index_put_((clean.labels[rows], noisy[rows]), torch.ones(len(rows)), accumulate=True)
        matrix = counts / counts.sum(1, keepdim=True)
        return noisy, lambda rows, true: matrix[true]

    def transition(self, clean: CleanData) -> TransitionRows:
        return self.corrupt(clean)[1]

    def _noisy_labels(self, clean: CleanData) -> Tensor:
        keys = [self.key] if isinstance(self.key, str) else self.key
        require(keys, "Given needs at least one key.")
        label_sets = {key: self._read(clean, key) for key in keys}
        noisy = clean.labels.clone()
        for key, rows in zip(cycle(keys), clean.shares.values()):
            noisy[rows] = labels = torch.from_numpy(label_sets[key])[rows]
            for row in rows[(labels < 0) | (labels >= clean.num_classes)][:1].tolist():
                raise UserError(
                    f"{key} holds labels that are no class of {clean.source.name}, first for "
                    f"{clean.source.where(row)}. The classes are: "
                    f"{format_list(clean.source.classes)}."
                )
        return noisy

    def _read(self, clean: CleanData, key: str) -> np.ndarray:
        if self.path:
            return read_labels(Path(self.path).expanduser(), key, clean.source, clean.encoding)
        return class_positions(clean.source.column(key), clean.source)
