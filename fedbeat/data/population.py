"""Loaded data: what each client holds, and what lies outside all of them."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.augment import Augment
from fedbeat.data.availability import Availability
from fedbeat.data.noise import TransitionRows
from fedbeat.data.samples import Samples
from fedbeat.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Holdings:
    """One client's samples. `train` and `holdout` carry its own, possibly wrong, labels."""

    train: Samples
    holdout: Samples
    test: Samples


@dataclass(frozen=True)
class Truth:
    """What only a simulation knows. It may be reported, and must never steer a real method.

    Args:
        labels: The true label of each row of the source.
        transition: The true T(x), row by row.
    """

    labels: Tensor
    transition: TransitionRows


@dataclass(frozen=True)
class Population:
    """All the data of a simulated federation."""

    classes: tuple[str, ...]
    clients: Mapping[str, Holdings]
    test: Samples | None
    public: Samples | None
    public_classes: tuple[str, ...]
    truth: Truth | None
    tokenizer: Tokenizer | None
    augment: Augment
    availability: Availability

    @cached_property
    def pooled(self) -> Samples:
        """Every client's training samples together, for upper bounds."""
        parts = [holdings.train for holdings in self.clients.values()]
        labels = torch.cat([part.labels for part in parts])
        return Samples(parts[0].inputs, torch.cat([part.rows for part in parts]), (labels,))

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Digests that tell whether a run is started again on the same data."""
        held = [part for each in self.clients.values() for part in vars(each).values()]
        return {
            "data.source": _digest(held, [*self.classes, *self.clients]),
            "data.test": _digest([self.test] if self.test else []),
            "data.public": _digest([self.public] if self.public else []),
        }

    def profile(self) -> dict[str, Any]:
        """Class counts and, where known, the share of wrong labels: overall and by client."""
        clients = {name: self._profile(holdings.train) for name, holdings in self.clients.items()}
        return {**self._profile(self.pooled), "clients": clients}

    def _profile(self, samples: Samples) -> dict[str, Any]:
        true = self.truth.labels[samples.rows] if self.truth else samples.labels
        return {
            "class_counts": true.bincount(minlength=len(self.classes)).tolist(),
            "noise_rate": int((true != samples.labels).sum()) / len(true) if self.truth else None,
        }


def _digest(parts: Iterable[Samples], names: Iterable[str] = ()) -> str:
    digest = hashlib.sha256(repr(list(names)).encode())
    for samples in parts:
        for batch in samples.batches(1024):
            for tensor in batch:
                digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]
