"""A column's centre and spread, from counts on a fixed grid, which clients can add up.

The grid is that of float32's leading bits: 32 bins to each doubling, for any sign and size. Where
one bin holds much of a column, as with timestamps, the column is counted again from that bin.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedbeat.data.description.small_counts import MIN_COUNT, count_holders, is_small

DROPPED_BITS = 18
GAP_BIN = -1
# A bin with more than this share of a column is too coarse for it.
MAX_BIN_SHARE = 0.1
MAX_PASSES = 8
# An outlier is this many times as far from the centre as nearly all other values.
OUTLIER_FACTOR, INLIER_QUANTILE = 20, 0.98


def count_in_bins(
    values: np.ndarray, origin: float = 0.0, groups: np.ndarray | None = None
) -> dict[str, int]:
    """Count the rows, or their groups, in each bin that has any. Values are from `origin`."""
    counts = count_holders(find_bins(values, origin), groups)
    return {str(number): count for number, count in counts.items()}


def find_bins(values: np.ndarray, origin: float) -> np.ndarray:
    """Return the number of each value's bin, [N], or `GAP_BIN`."""
    distances = (values - origin if origin else values).astype(np.float32)
    distances += 0  # That turns -0 into 0.
    bins = (distances.view(np.uint32) >> DROPPED_BITS).astype(np.int16)
    bins[np.isnan(distances)] = GAP_BIN
    return bins


@dataclass(frozen=True)
class Histogram:
    """Counts of a column's values by bin.

    `edges` ascend, and are measured from `origin`. Each is the end of its bin that is nearer to it.
    """

    edges: np.ndarray
    counts: np.ndarray
    origin: float
    gaps: int

    @classmethod
    def of(cls, counts: Mapping[str, int], origin: float = 0.0) -> "Histogram":
        by_bin = {int(number): count for number, count in counts.items()}
        gaps = by_bin.pop(GAP_BIN, 0)
        bins = np.array(list(by_bin), np.uint32)
        edges = (bins << DROPPED_BITS).view(np.float32).astype(np.float64)
        order = edges.argsort()
        return cls(edges[order], np.array(list(by_bin.values()), int)[order], origin, gaps)

    @property
    def is_empty(self) -> bool:
        return not len(self.counts)

    @property
    def usual_value(self) -> float | None:
        """The fullest bin's edge, from `origin`, or None if another bin is common too."""
        if self.is_empty or np.count_nonzero(self.counts >= MIN_COUNT) > 1:
            return None
        return float(self.edges[self.counts.argmax()])

    def singles_out_rows(self, known: int, unusual: int) -> bool:
        """Tell whether a few rows stand against many that have a gap or the one usual value.

        Args:
            known: How many rows or groups have a value.
            unusual: How many have one outside the usual bin. The bins cannot tell, since a group
                counts in each bin that it has a row in.
        """
        if is_small(known):
            return self.gaps >= MIN_COUNT
        return is_small(unusual) and int(self.counts.max()) + self.gaps >= MIN_COUNT

    @property
    def median(self) -> float:
        return self.origin + self._median_edge

    @property
    def is_coarse(self) -> bool:
        """Tell whether counting again from the median would show more, and of many rows."""
        if self.is_empty or self._median_edge == 0:
            return False
        count = self.counts[self.edges == self._median_edge].sum()
        return bool(count >= MIN_COUNT and count > MAX_BIN_SHARE * self.counts.sum())

    @property
    def spread(self) -> float:
        """The median distance from the median, scaled to be a normal's deviation.

        Values at the median do not count, so that a column of mostly zeros has a spread too. Nor
        may the commonest value make it tiny by lying just beside the median.
        """
        distances = np.abs(self.edges - self._median_edge)
        is_apart = distances > 0
        if not is_apart.any():
            return 1.0
        at_median = float(1 - self.counts[is_apart].sum() / self.counts.sum())
        median_distance = _quantile(distances[is_apart], self.counts[is_apart], 0.5)
        spread = median_distance * (1 + 0.48 * (1 - at_median))
        is_apart[self.counts.argmax()] = False
        if not is_apart.any() or self.counts.max() < MAX_BIN_SHARE * self.counts.sum():
            return spread
        return max(spread, _quantile(distances[is_apart], self.counts[is_apart], 0.5) / 2)

    @property
    def span(self) -> list[float]:
        """Return the range of the values that are no outliers, rounded outwards."""
        distances = np.abs(self.edges - self._median_edge)
        reach = OUTLIER_FACTOR * max(
            _quantile(distances, self.counts, INLIER_QUANTILE), self.spread
        )
        usual = self.edges[distances <= reach]
        low, high = self.origin + float(usual[0]), self.origin + float(usual[-1])
        digits = -math.floor(math.log10((high - low or abs(high) or 1) / 2))
        step = 10.0**-digits
        ends = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return [round(end * step, digits) for end in ends]

    @property
    def _median_edge(self) -> float:
        return _quantile(self.edges, self.counts, 0.5)


def _quantile(values: np.ndarray, counts: np.ndarray, share: float) -> float:
    order = values.argsort()
    return float(values[order][np.searchsorted(counts[order].cumsum(), share * counts.sum())])
