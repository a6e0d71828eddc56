"""Arithmetic whose result does not depend on how samples are grouped into clients and cohorts.

Whatever is summed over clients is first rounded to whole `UNIT`s. Sums over classes are left to
NumPy: torch adds the last few samples of a tensor in another order than the rest.
"""

import torch
from torch import Tensor

UNIT = 2.0**-24


def in_units(values: Tensor, unit: float = UNIT) -> Tensor:
    """Whole numbers, as floats."""
    return (values / unit).round_()


def total(values: Tensor) -> Tensor:
    """The sum over the last axis in units, as int64."""
    return in_units(values).sum(-1, dtype=torch.float64).long()


def class_sum(values: Tensor) -> Tensor:
    """From [C, models, N] to [models, N]."""
    return torch.from_numpy(values.numpy().sum(0))


def beliefs_and_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax of [C, models, N], and the cross-entropy, [models, N].

    The classes come first, since a softmax over a short last axis is slow.
    """
    shifted = logits.contiguous() - logits.amax(0)
    beliefs = shifted.exp()
    sums = class_sum(beliefs)
    own = shifted.gather(0, labels.expand(1, *sums.shape))[0]
    return beliefs.div_(sums), sums.log() - own
