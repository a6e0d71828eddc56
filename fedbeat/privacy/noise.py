"""All the randomness of differential privacy: noise, sampling and each row's own draws.

It comes from the operating system. A seed would let the coordinator repeat it, and even a secret
seed would not do, since torch's CPU generator keeps only 32 bits of one.

A unit is what is protected: a row, or the rows of one group.
"""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbeat.federation.message import Message


@dataclass(frozen=True)
class Bounded(Message):
    """The only reply that may leave a client under differential privacy.

    Its tensors, all together, are a sum over units in which each has a Euclidean norm of at most 1.
    `rate` is the chance with which each unit was taken.
    """

    rate: float = 1.0


def unit_weights(units: Tensor) -> Tensor:
    """Return each row's weight, [N], such that the rows of every unit weigh 1 together."""
    return 1 / units.bincount()[units]


def poisson_sample(units: Tensor, rate: float) -> Tensor:
    """Take each unit with probability `rate`, and return whether each row's unit is taken, [N]."""
    return secret_uniform(len(units))[units] < rate


def secret_row_draws(rows: Tensor, width: int) -> Tensor:
    """Return new uniform draws for each of the rows, [N, width], for dropout and augmentation."""
    return secret_uniform(len(rows) * width).view(len(rows), width)


def secret_normal(shape: torch.Size) -> Tensor:
    """Return standard normal draws in float64, from the operating system's generator."""
    return torch.special.ndtri(secret_uniform(shape.numel())).view(shape)


def secret_uniform(count: int) -> Tensor:
    """Return float64 draws strictly between 0 and 1, from the operating system's generator."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> 12
    return torch.from_numpy((bits + 0.5) / 2**52)
