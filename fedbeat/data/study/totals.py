"""How a column's values are spread over all clients, coarsely enough to be shown to each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import Histogram
from fedbeat.data.description.small_counts import MIN_COUNT, Ask

MAX_BANDS = 40
# A column with so few whole numbers, none of them greater, holds codes. Its bins are then exact.
MAX_CODES, GREATEST_CODE = 12, 64


@dataclass(frozen=True)
class Totals:
    """Counts over all clients, by column. None is below ten.

    Args:
        codes: The count of each category, or of each code in a column of numbers.
        bands: For other numbers, in ascending bands: each one's median, count and upper end.
    """

    codes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    bands: Mapping[str, Sequence[Sequence[float]]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, bins: Mapping[str, Mapping[str, int]], categories: Mapping[str, Mapping[str, int]]
    ) -> "Totals":
        """Build the totals from the summed answers to `count_numbers` and `name_categories`."""
        codes, bands = dict(categories), {}
        for name, counts in bins.items():
            histogram = Histogram.of(counts)
            if (by_code := as_codes(histogram)) is not None:
                codes[name] = by_code
            elif histogram.counts.sum() >= MIN_COUNT:
                bands[name] = _merge_bins(histogram)
        common = {
            name: {code: count for code, count in counts.items() if count >= MIN_COUNT}
            for name, counts in codes.items()
        }
        return cls(common, bands)

    def without(self, name: str, own: Histogram) -> Histogram:
        """Return the bands of a column of numbers, with the counts of the other clients."""
        medians, counts, ends = map(np.array, self.bands[name])
        own_counts = np.bincount(np.searchsorted(ends, own.edges), own.counts, len(counts))
        return Histogram(medians, (counts - own_counts).clip(0), 0.0, 0)


class TotalsCollector:
    """Passes questions on to the clients, and keeps those sums from which the totals follow."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._first_answers: dict[str, Mapping[str, Any]] = {}

    def __call__(self, question: Mapping[str, Any]) -> Mapping[str, Any]:
        answer = self._ask(question)
        self._first_answers.setdefault(question["task"], answer)  # Later bins have other origins.
        return answer

    @property
    def totals(self) -> Totals:
        answers = self._first_answers
        return Totals.of(answers.get("count_numbers", {}), answers.get("name_categories", {}))


def as_codes(histogram: Histogram) -> dict[str, int] | None:
    """Return the count of each value if the column holds a few small whole numbers."""
    edges = histogram.edges
    if len(edges) > MAX_CODES or (edges % 1).any() or (np.abs(edges) >= GREATEST_CODE).any():
        return None
    return dict(zip(map(str, edges.astype(int)), histogram.counts.tolist(), strict=True))


def _merge_bins(histogram: Histogram) -> list[list[float]]:
    """Join bins into bands of ten or more. The last band has no end, which would be a maximum."""
    below = histogram.counts.cumsum()
    size = max(MIN_COUNT, below[-1] // MAX_BANDS)
    limits, last_bins = [0], []
    while (last := int(below.searchsorted(limits[-1] + size))) < len(below):
        if below[-1] - below[last] < MIN_COUNT:
            break
        limits.append(int(below[last]))
        last_bins.append(last)
    counts = np.diff([*limits, below[-1]])
    medians = histogram.edges[below.searchsorted(limits + counts / 2)]
    return [medians.tolist(), counts.tolist(), histogram.edges[last_bins].tolist()]
