"""Each feature's centre and spread under differential privacy, with no bounds known before.

1. Counts on a fixed logarithmic grid give a range that holds most of a feature.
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
SURE, LIKELY = 3.5, 2.0
BLOCK_ROWS = 4096

# From a task, its scalars and its result's shape, to the noised total and that noise's deviation.
Measure = Callable[[str, dict[str, Any], Sequence[int]], tuple[Tensor, float]]


@dataclass(frozen=True)
class Scaling:
    centres: Tensor
    spreads: Tensor
    has_gaps: Tensor


def scaling_of(measure: Measure, size: int, width: int, is_alike: bool) -> Scaling:
    """On the server. Features that are `alike`, as an encoder's, get one range and one spread."""
    scalars: dict[str, Any] = {"is_alike": is_alike}
    counts, noise = measure("magnitudes", scalars, (1 if is_alike else width, GAP + 1))
    low, high = torch.tensor([_range_of(each / noise) for each in counts]).T.expand(2, width)
    gaps = (counts[:, GAP] * len(counts) ** 0.5).expand(width)
    has_gaps = (counts[:, GAP] > SURE * noise).expand(width)
    known = (size - gaps * has_gaps).clamp(min=size / 20)
    centres, reach = (low + high).double() / 2, (high - low).double() / 2

    def mean_of(task: str) -> tuple[Tensor, Tensor]:
        own = scalars | {"centres": centres.tolist(), "reach": reach.tolist()}
        total, noise = measure(task, own, (width,))
        return total * width**0.5 / known, noise * width**0.5 / known

    if is_alike:  # Whole rows are clipped, and most of their values are far below the largest.
        centres, reach = torch.zeros_like(centres), torch.maximum(low.abs(), high.abs()) / 2
    centres = centres + reach * mean_of("offsets")[0].clamp(-1, 1)
    distances, error = mean_of("distances")
    distances = 0.5 + distances
    if is_alike:
        distances, error = distances.mean().expand(width), error / width**0.5
    factor = 1 if is_alike else 1.25  # A normal's deviation is 1.25 times its mean distance.
    return Scaling(centres, factor * reach * torch.maximum(distances, LIKELY * error), has_gaps)


def select_columns(samples: Samples, names: Sequence[str]) -> Samples:
    """Return a table's samples with the columns in this order."""
    assert isinstance(samples.inputs, Records)
    columns, values = zip(*map(samples.inputs.column, names), strict=True)
    return replace(samples, inputs=Records(columns, np.stack(values, axis=1)))


def magnitudes(samples: Samples, portions: Tensor, is_alike: bool) -> Tensor:
    """On a client, as the two below. Each row adds a vector no longer than its portion."""
    total = torch.zeros((), dtype=torch.float64)
    for values, own in _blocks(samples, portions):
        bins = torch.bucketize(values, EDGES).masked_fill(values.isnan(), GAP)
        counts = torch.zeros(GAP + 1, values.shape[1], dtype=torch.float64)
        total = total + counts.scatter_add_(0, bins, own[:, None].expand_as(values)).T
    return total.mean(0, keepdim=True) if is_alike else total / len(total) ** 0.5


def offsets(samples: Samples, portions: Tensor, is_alike: bool, ranges: Tensor) -> Tensor:
    """`ranges` holds the centres and the reach, [2, width]."""
    total = torch.zeros(())
    for values, own in _blocks(samples, portions):
        terms = ((values - ranges[0]) / ranges[1]).nan_to_num(0, 0, 0)
        total = total + own @ (
            terms / _size(terms).clamp(min=1) if is_alike else terms.clamp(-1, 1)
        )
    return total / len(total) ** 0.5


def distances(samples: Samples, portions: Tensor, is_alike: bool, ranges: Tensor) -> Tensor:
    """Less one half, which puts those from 0 to 1.5 within the clip. A gap adds nothing."""
    total = torch.zeros(())
    for values, own in _blocks(samples, portions):
        terms = ((values - ranges[0]) / ranges[1]).abs()
        terms = _size(terms).expand_as(terms) if is_alike else terms
        total = total + own @ (terms - 0.5).nan_to_num().clamp(-1, 1)
    return total / len(total) ** 0.5


def _size(rows: Tensor) -> Tensor:
    """The root mean square of each, [N, 1]."""
    return rows.square().mean(1, keepdim=True).sqrt()


def _blocks(samples: Samples, portions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The numbers of so many rows, [N, width], and those rows' portions."""
    inputs = samples.inputs
    for rows, own in zip(samples.rows.split(BLOCK_ROWS), portions.split(BLOCK_ROWS), strict=True):
        if isinstance(inputs, Records):
            is_number = [each.categories is None for each in inputs.columns]
            values = torch.from_numpy(inputs.values[rows.numpy()][:, is_number])
        else:
            values = inputs.take(rows)
        yield values.double().contiguous(), own.double()


def _range_of(counts: Tensor) -> tuple[float, float]:
    """From counts in deviations of the noise: the fullest bins of each sign, and zero."""
    ends, sides = [0.0] * bool(counts[ZERO] > SURE), (range(1, ZERO), range(ZERO + 1, GAP - 1))
    for side in sides:
        first = last = max(side, key=lambda at: counts[at])
        if counts[first] > SURE:
            while first - 1 in side and counts[first - 1] > LIKELY:
                first -= 1
            while last + 1 in side and counts[last + 1] > LIKELY:
                last += 1
            own = counts[first : last + 1]
            # Thin tails would widen the range, and with it the noise of all that follows.
            inner = (own.cumsum(0) > 0.02 * own.sum()) & (own.cumsum(0) - own < 0.98 * own.sum())
            kept = first + inner.nonzero()[:, 0]
            ends += [float(EDGES[kept[0] - 1]), float(EDGES[kept[-1]])]
    return (min(ends), max(ends)) if len(set(ends)) > 1 else (-1.0, 1.0)
