"""Each feature's centre and spread under differential privacy, which needs no bounds known before.

1. Counts on a fixed logarithmic grid give a range that holds most of a feature. A range that
   the study declares narrows it.
2. The mean of its values, clipped to that range, gives the centre.
3. Their mean distance from the centre, clipped likewise, gives the spread.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.samples import Samples

# Bins are four times as wide as the one before, from 10⁻¹² to 10¹⁸, for either sign.
EDGES = 4.0 ** torch.arange(-20, 31, dtype=torch.float64)
EDGES = torch.cat([-EDGES.flip(0), EDGES])
# Bin i ends at edge i. Zero has the middle one to itself, and gaps have one after the last.
ZERO, GAP = len(EDGES) // 2, len(EDGES) + 1
# In deviations of the noise: a count that is surely not zero, and one that is likely not.
SURE_Z, LIKELY_Z = 3.5, 2.0
BLOCK_ROWS = 4096

# From a task, its scalars and its result's shape, to the noised total and that noise's deviation.
Measure = Callable[[str, dict[str, Any], Sequence[int]], tuple[Tensor, float]]


@dataclass(frozen=True)
class Scaling:
    """Each feature's centre and spread, and whether it has gaps. All are [width]."""

    centres: Tensor
    spreads: Tensor
    has_gaps: Tensor


def scaling_of(
    measure: Measure,
    size: int,
    width: int,
    is_alike: bool,
    declared_ranges: Sequence[Sequence[float] | None] = (),
) -> Scaling:
    """Estimate the scaling of `width` features from `size` units, on the server.

    With `is_alike`, as for an encoder's features, all get one range and one spread.
    `declared_ranges` is empty, or has an entry for each feature.
    """
    scalars: dict[str, Any] = {"is_alike": is_alike}
    counts, noise = measure("magnitudes", scalars, (1 if is_alike else width, GAP + 1))
    ends = map(_choose_range, counts / noise, declared_ranges or [None] * len(counts))
    low, high = torch.tensor(list(ends), dtype=torch.float64).T.expand(2, width)
    gaps = (counts[:, GAP] * len(counts) ** 0.5).expand(width)
    has_gaps = (counts[:, GAP] > SURE_Z * noise).expand(width)
    num_values = (size - gaps * has_gaps).clamp(min=size / 20)
    centres, reach = (low + high).double() / 2, (high - low).double() / 2

    def mean_of(task: str) -> tuple[Tensor, Tensor]:
        ranges = scalars | {"centres": centres.tolist(), "reach": reach.tolist()}
        total, noise = measure(task, ranges, (width,))
        return total * width**0.5 / num_values, noise * width**0.5 / num_values

    if is_alike:  # Whole rows are clipped, and most of their values are far below the largest.
        centres, reach = torch.zeros_like(centres), torch.maximum(low.abs(), high.abs()) / 2
    centres = centres + reach * mean_of("offsets")[0].clamp(-1, 1)
    distances, error = mean_of("distances")
    distances = 0.5 + distances
    if is_alike:
        distances, error = distances.mean().expand(width), error / width**0.5
    factor = 1 if is_alike else 1.25  # A normal's deviation is 1.25 times its mean distance.
    return Scaling(centres, factor * reach * torch.maximum(distances, LIKELY_Z * error), has_gaps)


def select_columns(samples: Samples, names: Sequence[str]) -> Samples:
    """Return a table's samples with the columns in this order."""
    assert isinstance(samples.inputs, Records)
    columns, values = zip(*map(samples.inputs.column, names), strict=True)
    return replace(samples, inputs=Records(columns, np.stack(values, axis=1)))


def count_magnitudes(samples: Samples, weights: Tensor, is_alike: bool) -> Tensor:
    """Count each feature's values by bin, [width or 1, bins], on a client.

    Here and in the two sums below, a row adds a vector whose norm is at most the row's weight.
    """
    total = torch.zeros((), dtype=torch.float64)
    for values, row_weights in _iterate_blocks(samples, weights):
        bins = torch.bucketize(values, EDGES).masked_fill(values.isnan(), GAP)
        counts = torch.zeros(GAP + 1, values.shape[1], dtype=torch.float64)
        total = total + counts.scatter_add_(0, bins, row_weights[:, None].expand_as(values)).T
    return total.mean(0, keepdim=True) if is_alike else total / len(total) ** 0.5


def sum_offsets(samples: Samples, weights: Tensor, is_alike: bool, ranges: Tensor) -> Tensor:
    """Sum the clipped offsets from the centres, [width]. `ranges` is (centres, reach)."""
    total = torch.zeros(())
    for values, row_weights in _iterate_blocks(samples, weights):
        terms = ((values - ranges[0]) / ranges[1]).nan_to_num(0, 0, 0)
        clipped = terms / _root_mean_square(terms).clamp(min=1) if is_alike else terms.clamp(-1, 1)
        total = total + row_weights @ clipped
    return total / len(total) ** 0.5


def sum_distances(samples: Samples, weights: Tensor, is_alike: bool, ranges: Tensor) -> Tensor:
    """Sum the clipped distances from the centres, [width]. A gap adds nothing.

    One half is subtracted from each, which puts distances from 0 to 1.5 within the clip.
    """
    total = torch.zeros(())
    for values, row_weights in _iterate_blocks(samples, weights):
        terms = ((values - ranges[0]) / ranges[1]).abs()
        terms = _root_mean_square(terms).expand_as(terms) if is_alike else terms
        total = total + row_weights @ (terms - 0.5).nan_to_num().clamp(-1, 1)
    return total / len(total) ** 0.5


def _root_mean_square(rows: Tensor) -> Tensor:
    return rows.square().mean(1, keepdim=True).sqrt()


def _iterate_blocks(samples: Samples, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the numeric features of a block of rows, [N, width], and those rows' weights, [N]."""
    inputs = samples.inputs
    for rows, row_weights in zip(
        samples.rows.split(BLOCK_ROWS), weights.split(BLOCK_ROWS), strict=True
    ):
        if isinstance(inputs, Records):
            is_number = [column.categories is None for column in inputs.columns]
            values = torch.from_numpy(inputs.values[rows.numpy()][:, is_number])
        else:
            values = inputs.take(rows)
        yield values.double().contiguous(), row_weights.double()


def _choose_range(counts: Tensor, declared: Sequence[float] | None) -> tuple[float, float]:
    """Return the part of the declared range that the counts show to be in use, or else all."""
    estimated = _estimate_range(counts)
    if declared is None:
        return estimated or (-1.0, 1.0)
    low, high = declared
    if estimated and estimated[0] < high and estimated[1] > low:
        return max(low, estimated[0]), min(high, estimated[1])
    return low, high


def _estimate_range(counts: Tensor) -> tuple[float, float] | None:
    """Return a range around the fullest bins of each sign. `counts` are in noise deviations."""
    ends, sides = [0.0] * bool(counts[ZERO] > SURE_Z), (range(1, ZERO), range(ZERO + 1, GAP - 1))
    for side in sides:
        first = last = max(side, key=lambda index: counts[index])
        if counts[first] > SURE_Z:
            while first - 1 in side and counts[first - 1] > LIKELY_Z:
                first -= 1
            while last + 1 in side and counts[last + 1] > LIKELY_Z:
                last += 1
            peak = counts[first : last + 1]
            # Thin tails would widen the range, and with it the noise of all that follows.
            is_inner = (peak.cumsum(0) > 0.02 * peak.sum()) & (
                peak.cumsum(0) - peak < 0.98 * peak.sum()
            )
            kept = first + is_inner.nonzero()[:, 0]
            ends += [float(EDGES[kept[0] - 1]), float(EDGES[kept[-1]])]
    return (min(ends), max(ends)) if len(set(ends)) > 1 else None
