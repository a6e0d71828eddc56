"""Telling another unit from other patients.

A unit multiplies all values alike. On a logarithmic scale it moves a column, and keeps its width.
Older or sicker patients overlap with the others, or have another width.
"""

import math
from typing import NamedTuple

import numpy as np

from fedbeat.data.description.quantiles import Histogram
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.study.conversions import (
    SURE_RATIO,
    Conversion,
    known_conversion,
    may_be_other_patients,
    usual_conversions,
)
from fedbeat.data.study.mapping import ColumnMapping
from fedbeat.data.study.mismatches import Mismatch

# In widths: how far apart two columns must lie to be named, and how unlike their widths may be.
MIN_SEPARATION, MAX_WIDTH_RATIO = 3.0, 2.0
MIN_WIDTH = 0.03  # That of one bin.
# How far apart they must lie to stop a run, if the column's name does not suggest the unit.
SURE_SEPARATION = 5.0
MIN_RATIO = 1.5
# The side with the smaller numbers changes its unit if it has less than this share of the rows.
# The limit is not a half, so that of two sites of one size exactly one is told to.
SHARE_TO_SCALE_UP = 0.57


class LogSpread(NamedTuple):
    """The median and the width of the logarithms of a column's sizes, without its zeros."""

    median: float
    width: float
    row_count: float

    @classmethod
    def of(cls, logs: np.ndarray, counts: np.ndarray) -> "LogSpread":
        low, median, high = _quantiles(logs, counts, [0.16, 0.5, 0.84])
        return cls(median, max((high - low) / 2, MIN_WIDTH), float(counts.sum()))


def find_other_unit(
    client: str, name: str, own: Histogram, others: Histogram, has_other_ages: bool
) -> Mismatch | None:
    """Compare a client's column of numbers with all other clients' together."""
    own_logs, own_counts = _logs_of(own)
    logs, counts = _logs_of(others)
    subject = f"The column '{name}' at client {client}"
    if (
        not len(own_logs)
        and own.counts.sum() >= MIN_COUNT
        and counts.sum() > 0.9 * others.counts.sum()
    ):
        finding = f"{subject} is 0 throughout, as if it had not been measured."
        return Mismatch(client, name, finding, ColumnMapping(gaps=["0"]), stops=False)
    if len(own_logs) < 3 or min(own_counts.sum(), counts.sum()) < MIN_COUNT:
        return None
    ours = LogSpread.of(own_logs, own_counts)
    is_theirs = _far_side(ours.median, logs, counts)
    theirs = LogSpread.of(logs[is_theirs], counts[is_theirs])
    distance = theirs.median - ours.median
    narrower, wider = sorted((ours.width, theirs.width))
    share = 1 - theirs.row_count / (ours.row_count + counts.sum())
    is_minority = share < (SHARE_TO_SCALE_UP if distance > 0 else 1 - SHARE_TO_SCALE_UP)
    if not is_minority or abs(distance) < max(math.log(MIN_RATIO), MIN_SEPARATION * wider):
        return None
    own_median, their_median = math.exp(ours.median), math.exp(theirs.median)
    known = known_conversion(name, own_median, their_median)
    is_far = known is not None or abs(distance) >= math.log(SURE_RATIO)
    fits_unit = known in usual_conversions(name) or (
        is_far and abs(distance) >= SURE_SEPARATION * wider
    )
    # Bands hide the width of a small or narrow column.
    stops = fits_unit and wider <= MAX_WIDTH_RATIO * narrower + MIN_WIDTH
    stops = stops and not may_be_other_patients(name, own_median, their_median, has_other_ages)
    finding = (
        f"{subject} is typically {_round(own_median):g}, and elsewhere {_round(their_median):g}. "
    )
    if not stops:
        return Mismatch(client, name, finding + "Is it in another unit?", stops=False)
    finding += "It seems to be in another unit" + ("." if known else ", of this estimated scale.")
    scale, shift, _ = known or Conversion(_round(math.exp(distance)))
    return Mismatch(client, name, finding, ColumnMapping(scale=scale, shift=shift))


def _far_side(own_median: float, logs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return which of the others' bands are not on this client's side. Some may share its unit."""
    centre = max(_quantiles(logs, counts, [0.25, 0.75]), key=lambda end: abs(end - own_median))
    for _ in range(2):
        is_far = np.abs(logs - centre) <= np.abs(logs - own_median)
        centre = _quantiles(logs[is_far], counts[is_far], [0.5])[0]
    return is_far


def _logs_of(histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending logarithms of the sizes that are not 0, and their counts."""
    is_kept = (histogram.edges != 0) & (histogram.counts > 0)
    logs = np.log(np.abs(histogram.edges[is_kept]))
    order = logs.argsort()
    return logs[order], histogram.counts[is_kept][order]


def _quantiles(ascending: np.ndarray, counts: np.ndarray, shares: list[float]) -> list[float]:
    return ascending[counts.cumsum().searchsorted(np.multiply(shares, counts.sum()))].tolist()


def _round(value: float) -> float:
    return float(f"{value:.2g}")
