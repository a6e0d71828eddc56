"""The share of labels that were wrong as first given, from checks that were drawn at random.

The interval rests on the draw alone, and on no model. Without a draw it holds all that the verdicts
leave possible, since a mistake that follows from the input looks just like the truth.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedbeat.data.verdicts.checks import Checks
from fedbeat.targets.ranking import wilson_interval

# Checks that are worth fewer evenly drawn ones than this give a range, but no estimate.
MIN_EFFECTIVE_CHECKS = 10
# In a part's estimate, calibrated scores count as much as this many evenly drawn checks.
WORTH_OF_SCORES = 20
# The draws stand for more or fewer of a part's rows by chance, by up to so many deviations.
CHANCE_DEVIATIONS = 3


class CheckSums(NamedTuple):
    """Sums over some labels.

    Args:
        labels: Their number, of which `checked` have a verdict, and `drawn` by a random draw.
        found: The checked labels that were wrong.
        covered: The sum of the checks' weights, and `covered_wrong` that over wrong labels.
        variance: The sum of their `variance_weights`.
    """

    labels: float
    checked: float
    drawn: float
    found: float
    covered: float
    covered_wrong: float
    variance: float


def check_terms(checks: Checks) -> Tensor:
    """Return each row's part in the `CheckSums`, [N, 7]."""
    is_wrong, weights = checks.labels != checks.given, checks.weights
    counts = torch.ones_like(weights), checks.is_checked, checks.is_drawn, is_wrong
    weighted = weights, weights * is_wrong, checks.variance_weights
    return torch.stack([term.double() for term in (*counts, *weighted)], 1)


@dataclass(frozen=True)
class WrongShare:
    """A share of wrong labels with its 95% interval. `estimate` is None if it cannot be told."""

    estimate: float | None = None
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(
        cls, sums: CheckSums, is_part: bool = False, expected: float | None = None
    ) -> "WrongShare":
        """Estimate the share.

        Args:
            is_part: Whether the rows are a part of those that were drawn from, such as one class.
            expected: The sum of the unchecked labels' scores, if those are calibrated.
        """
        least, most = sums.found / sums.labels, 1 - (sums.checked - sums.found) / sums.labels
        by_scores = None if expected is None else (sums.found + expected) / sums.labels
        if sums.checked == sums.labels:
            return cls(least, least, least)
        if not sums.covered:
            return cls(by_scores, least, most)

        share = sums.covered_wrong / sums.covered
        size = sums.covered**2 / max(sums.variance, 1e-9)  # Kish's effective sample size.
        # No check stands for a stratum or a site without a verdict, or for rows that came later.
        by_chance = is_part * CHANCE_DEVIATIONS * math.sqrt(sums.variance)
        known = min((sums.covered + by_chance) / sums.labels, 1)
        low, high = wilson_interval(share, size)
        low, high = known * low, known * high + 1 - known
        if by_scores is not None:
            share = by_scores + (share - by_scores) * known * size / (size + WORTH_OF_SCORES)
        values = share, min(low, share), max(high, share)
        share, low, high = (min(max(value, least), most) for value in values)
        has_estimate = by_scores is not None or size >= MIN_EFFECTIVE_CHECKS
        return cls(share if has_estimate else None, low, high)
