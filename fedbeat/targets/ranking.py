"""AUROC and average precision from counts in bins, and how sure a metric is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Z = 1.96  # Intervals are of 95%.
RARE_SHARE = 1 / 3


def ranking_metrics(counts: np.ndarray, positive: int = 1) -> dict[str, float]:
    """From [2, C, bins]: for each class, other samples and its own, by ascending score.

    With two classes they are those of `positive`, and else means over the classes that occur.
    Samples in one bin count as ties. `auroc_error` is DeLong's standard error.
    """
    others, own = counts[:, counts.sum(2).all(0)].astype(float)
    if not len(own):
        return {}
    if counts.shape[1] == 2:
        others, own = (each[[positive]] for each in (others, own))
    sizes = own.sum(1, keepdims=True), others.sum(1, keepdims=True)
    # For a sample in each bin, the share of the other side that it is ranked rightly against.
    beats = (others.cumsum(1) - others / 2) / sizes[1]
    is_beaten = 1 - (own.cumsum(1) - own / 2) / sizes[0]
    auroc = (own * beats).sum(1, keepdims=True) / sizes[0]
    variance = sum(
        (side * (shares - auroc) ** 2).sum(1) / size[:, 0] ** 2
        for side, shares, size in zip((own, others), (beats, is_beaten), sizes, strict=True)
    )
    found, wrong = (each[:, ::-1].cumsum(1)[:, ::-1] for each in (own, others))
    precision = (own * found / np.maximum(found + wrong, 1)).sum(1) / sizes[0][:, 0]
    return {
        "auroc": float(auroc.mean()),
        "auroc_error": float(np.sqrt(variance).mean()),  # An upper bound for a mean of several.
        "average_precision": float(precision.mean()),
    }


def positive_class(arrays: Mapping[str, Any]) -> int:
    """Choose which of two classes is to be found: the second, unless the first is rare.

    Args:
        arrays: A run's arrays. They are totals over all clients, and the same in every party's
            folder, so that all choose alike. Test rows count before held-out ones.
    """
    shares = arrays.get("class_shares") or arrays.get("holdout_class_shares") or [None]
    return int(shares[0] is None or shares[0] > RARE_SHARE)


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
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
        mean, error = float(values.mean()), float(values.std() / math.sqrt(max(len(values) - 1, 1)))
        return cls(mean, error, mean - Z * error, mean + Z * error)

    @classmethod
    def of_share(cls, hits: np.ndarray) -> "Estimate":
        mean = cls.of_mean(hits)
        return cls(mean.value, mean.error, *wilson_interval(mean.value, len(hits)))

    def written(self, style: str) -> str:
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"
