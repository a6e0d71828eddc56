"""Sums whose bits do not depend on how the rows are spread over clients and processes."""

import torch
from torch import Tensor

UNIT = 2.0**-24
# Far above the error of a sum in float64, and far below anything that matters to a fit.
COARSE_UNIT = 2.0**-14


def in_units(values: Tensor, unit: float = UNIT) -> Tensor:
    """Round to whole units. The result is still a float."""
    return (values / unit).round_()


def sum_in_units(values: Tensor) -> Tensor:
    """Round each value to whole units, and sum over the last axis, as int64."""
    return in_units(values).sum(-1, dtype=torch.float64).long()


def round_total(total: Tensor) -> Tensor:
    """Round off the last bits of a total in float64, which depend on the order of its terms."""
    return in_units(total, COARSE_UNIT) * COARSE_UNIT
