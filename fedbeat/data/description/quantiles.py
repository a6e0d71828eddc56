"""A column's centre and spread, from counts on a fixed grid, which clients can add up.

The grid is that of float32's leading bits: 32 bins to each doubling, for any sign and size. Where
one bin holds much of a column, as with timestamps, the column is counted again from that bin.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

DROPPED_BITS = 18
# A bin with more than this share of a column is too coarse for it.
CROWDED = 0.1
MOST_COUNTINGS = 8
# An outlier is this many times as far from the centre as nearly all other values.
OUTLYING, NEARLY_ALL = 20, 0.98


def counted(values: np.ndarray, origin: float = 0.0) -> dict[str, int]:
    """How many of the values, measured from `origin`, lie in each bin that has any."""
    known = (values[~np.isnan(values)] - origin).astype(np.float32) + np.float32(0)
    bins, counts = np.unique(known.view(np.uint32) >> DROPPED_BITS, return_counts=True)
    return dict(zip(map(str, bins.tolist()), counts.tolist(), strict=True))


@dataclass(frozen=True)
class Histogram:
    """`edges` ascend. Each is that end of its bin which is nearer to `origin`, measured from it."""

    edges: np.ndarray
    counts: np.ndarray
    origin: float

    @classmethod
    def of(cls, counts: Mapping[str, int], origin: float = 0.0) -> "Histogram":
        bins = np.array(list(map(int, counts)), np.uint32)
        edges = (bins << DROPPED_BITS).view(np.float32).astype(np.float64)
        order = edges.argsort()
        return cls(edges[order], np.array(list(counts.values()))[order], origin)

    @property
    def median(self) -> float:
        return self.origin + self._middle

    @property
    def is_coarse(self) -> bool:
        """Whether counting again from the median would show more."""
        crowd = self.counts[self.edges == self._middle].sum() / self.counts.sum()
        return bool(self._middle != 0 and crowd > CROWDED)

    @property
    def spread(self) -> float:
        """The median distance from the median, scaled to be a normal's deviation.

        Values at the median do not count, so that a column of mostly zeros has a spread too. Nor
        may the commonest value make it tiny by lying just beside the median.
        """
        distances = np.abs(self.edges - self._middle)
        if not (apart := distances > 0).any():
            return 1.0
        at_median = float(1 - self.counts[apart].sum() / self.counts.sum())
        spread = _quantile(distances[apart], self.counts[apart], 0.5) * (1 + 0.48 * (1 - at_median))
        apart[self.counts.argmax()] = False
        if not apart.any() or self.counts.max() < CROWDED * self.counts.sum():
            return spread
        return max(spread, _quantile(distances[apart], self.counts[apart], 0.5) / 2)

    @property
    def span(self) -> list[float]:
        """From the least to the greatest value that is no outlier."""
        distances = np.abs(self.edges - self._middle)
        reach = OUTLYING * max(_quantile(distances, self.counts, NEARLY_ALL), self.spread)
        usual = self.edges[distances <= reach]
        return [self.origin + float(usual[0]), self.origin + float(usual[-1])]

    @property
    def _middle(self) -> float:
        return _quantile(self.edges, self.counts, 0.5)


def _quantile(values: np.ndarray, counts: np.ndarray, share: float) -> float:
    order = values.argsort()
    return float(values[order][np.searchsorted(counts[order].cumsum(), share * counts.sum())])
