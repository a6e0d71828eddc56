"""AUROC and average precision from counts in bins, and confidence intervals."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Z_95 = 1.96  # Intervals are of 95%.
RARE_SHARE = 1 / 3
# The width of the range of log-odds that the bins cover: from −10 to 10.
SCORE_RANGE = 20


def ranking_metrics(counts: np.ndarray, positive: int = 1) -> dict[str, float]:
    """Return AUROC, its standard error by DeLong, and average precision.

    With two classes they are those of the class `positive`. Otherwise they are means over the
    classes that occur. Rows in one bin count as ties.

    Args:
        counts: For each class, its negative and its positive rows by rising score, [2, C, bins].
    """
    has_both_sides = counts.sum(2).all(0)
    if not has_both_sides.any():
        return {}
    chosen = [positive] if counts.shape[1] == 2 else has_both_sides
    negatives, positives = counts[:, chosen].astype(float)
    negative_total = negatives.sum(1, keepdims=True)
    positive_total = positives.sum(1, keepdims=True)

    # For a row in each bin: the share of the other side that it is ranked rightly against.
    negatives_below = (negatives.cumsum(1) - negatives / 2) / negative_total
    positives_above = 1 - (positives.cumsum(1) - positives / 2) / positive_total
    auroc = (positives * negatives_below).sum(1, keepdims=True) / positive_total
    variance = (positives * (negatives_below - auroc) ** 2 / positive_total**2).sum(1)
    variance += (negatives * (positives_above - auroc) ** 2 / negative_total**2).sum(1)

    true_positives = positives[:, ::-1].cumsum(1)[:, ::-1]
    false_positives = negatives[:, ::-1].cumsum(1)[:, ::-1]
    flagged = np.maximum(true_positives + false_positives, 1)
    average_precision = (positives * true_positives / flagged).sum(1) / positive_total[:, 0]
    return {
        "auroc": float(auroc.mean()),
        "auroc_error": float(np.sqrt(variance).mean()),  # An upper bound for a mean of several.
        "average_precision": float(average_precision.mean()),
    }


def positive_class(arrays: Mapping[str, Any]) -> int:
    """Choose which of two classes is to be found: the second, unless the first is rare.

    Args:
        arrays: A run's arrays. They are totals over all clients, and the same in every party's
            folder, so that all choose alike. Test rows decide if there are any, then out-of-fold
            rows, and last the few held-out ones.
    """
    by_rows = (arrays.get(f"{rows}class_shares") for rows in ("", "out_of_fold_", "holdout_"))
    shares = next(filter(None, by_rows), [None])
    return int(shares[0] is None or shares[0] > RARE_SHARE)


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Return the 95% interval of a share that was measured on `count` rows."""
    centre = (share + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    half = (
        Z_95
        * math.sqrt(share * (1 - share) / count + Z_95**2 / (4 * count**2))
        / (1 + Z_95**2 / count)
    )
    return centre - half, centre + half


@dataclass(frozen=True)
class Estimate:
    """A mean over rows, with its standard error and its interval."""

    value: float
    error: float
    low: float
    high: float

    @classmethod
    def of_mean(cls, values: np.ndarray) -> "Estimate":
        mean = float(values.mean())
        error = float(values.std() / math.sqrt(max(len(values) - 1, 1)))
        return cls(mean, error, mean - Z_95 * error, mean + Z_95 * error)

    @classmethod
    def of_share(cls, hits: np.ndarray) -> "Estimate":
        mean = cls.of_mean(hits)
        return cls(mean.value, mean.error, *wilson_interval(mean.value, len(hits)))

    def format(self, style: str) -> str:
        """Return "value (low to high)", with each number in a format such as `.1%`."""
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"
