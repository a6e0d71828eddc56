"""The share of labels that were wrong as first given, from checks that were drawn at random.

The interval rests on the draw alone, and on no model. Without a draw it holds all that the verdicts
leave possible, since a mistake that follows from the input looks just like the truth.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.data.verdicts.checks import Checks
from fedbeat.targets.ranking import wilson_interval

TERMS = 7
# In the estimate, calibrated scores count as much as this many checks that were drawn evenly.
WORTH_OF_SCORES = 20
# The draws stand for more or fewer of a part's rows by chance, by up to so many deviations.
CHANCE_DEVIATIONS = 3


def share_terms(checks: Checks, scores: Tensor) -> Tensor:
    """Return each row's part in the sums that `WrongShare.of` takes, [N, TERMS].

    `scores`, [N], are the probabilities that the labels are wrong.
    """
    is_checked, is_wrong, weights = checks.is_checked, checks.labels != checks.given, checks.weights
    terms = (
        torch.ones_like(weights),
        is_checked,
        is_wrong,
        scores * ~is_checked,
        weights,
        weights * is_wrong,
        weights * (weights - 1).clamp(min=0),
    )
    return torch.stack([term.double() for term in terms], 1)


@dataclass(frozen=True)
class WrongShare:
    """A share of wrong labels with its 95% interval. `estimate` is None if it cannot be told."""

    estimate: float | None
    low: float
    high: float

    @classmethod
    def of(cls, sums: Tensor, is_calibrated: bool, is_part: bool = False) -> "WrongShare":
        """Estimate the share from the sums of `share_terms`.

        Args:
            is_calibrated: Whether the scores have been fitted to checks.
            is_part: Whether the rows are a part of those that were drawn from, such as one class.
        """
        rows, checked, found, expected, covered, covered_wrong, variance = sums.tolist()
        least, most = found / rows, 1 - (checked - found) / rows
        estimate = (found + expected) / rows if is_calibrated or checked == rows else None
        if not covered:
            return cls(estimate, least, most)

        share, size = covered_wrong / covered, covered**2 / max(variance, 1e-9)  # After Kish.
        # No check stands for a stratum or a site without a verdict, or for rows that came later.
        by_chance = is_part * CHANCE_DEVIATIONS * math.sqrt(variance)
        known = min((covered + by_chance) / rows, 1)
        low, high = wilson_interval(share, size)
        low, high = known * low, known * high + 1 - known
        if estimate is None:
            estimate = share
        estimate += (share - estimate) * known * size / (size + WORTH_OF_SCORES)
        values = estimate, min(low, estimate), max(high, estimate)
        return cls(*(min(max(value, least), most) for value in values))
