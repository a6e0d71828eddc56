"""Which labels a person has checked, and how many rows each check stands for.

`audit --budget` cuts the unchecked rows into strata, and draws some from each. A line's cell `draw`
records its stratum's size. So the verdicts that come back, however few, are a stratified sample.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# The letter in front keeps a spreadsheet from reading a number or a date.
_DRAW = re.compile(r"r(\d{1,9})(?:-n(\d{1,9})-s(\d{1,9})-(\d{1,12}))?")
# A review with gaps in which fewer verdicts than this confirm a label lists only the mistakes.
MIN_CONFIRMED_SHARE, MIN_ANSWERED_SHARE = 0.1, 0.9


class Draw(NamedTuple):
    """How a row came to be checked. All but `review` are 0 if a person picked the row.

    Args:
        review: The number of the review, from 1. It drew from the rows that no earlier one checked.
        budget: The number of rows that it drew.
        stratum: The number of the row's stratum, and `size` the rows that it was drawn from.
    """

    review: int
    budget: int = 0
    stratum: int = 0
    size: int = 0

    def __str__(self) -> str:
        return "r{}-n{}-s{}-{}".format(*self) if self.size else f"r{self.review}"

    @classmethod
    def parse(cls, cell: str) -> "Draw | None":
        """Read what `str` wrote, or return None if the cell holds something else."""
        match = _DRAW.fullmatch(cell.strip().lower())
        return cls(*map(int, filter(None, match.groups()))) if match else None


@dataclass(frozen=True)
class Checks:
    """What reviews have done to N rows. All shapes are [N].

    Args:
        labels: The labels after all verdicts.
        given: The labels as they were first given.
        is_checked: Whether a person has confirmed or corrected the label.
        is_drawn: Whether the row was checked because it was drawn at random.
        weights: The number of rows that a check stands for, and 0 for an unchecked row.
    """

    labels: Tensor
    given: Tensor
    is_checked: Tensor
    is_drawn: Tensor
    weights: Tensor

    @classmethod
    def of(cls, labels: Tensor, given: Tensor, draws: Mapping[int, Draw]) -> "Checks":
        """Weigh the checked rows, whose `draws` are given by row. A dropped row's label is -1."""
        is_checked, is_drawn = torch.zeros(2, len(labels), dtype=torch.bool)
        is_checked[list(draws)] = True
        kept = {row: draw for row, draw in draws.items() if labels[row] >= 0}
        kept = _without_biased_draws(kept, labels == given)
        is_drawn[[row for row, draw in kept.items() if draw.size]] = True
        weights = torch.zeros(len(labels), dtype=torch.float64)
        weights[list(kept)] = weights.new_tensor(sampling_weights(list(kept.values())))
        return cls(labels, given, is_checked, is_drawn, weights)

    @classmethod
    def of_no_rows(cls) -> "Checks":
        labels = torch.empty(0, dtype=torch.long)
        return cls.of(labels, labels, {})

    def __getitem__(self, rows: Tensor) -> "Checks":
        return Checks(*(values[rows] for values in vars(self).values()))


def sampling_weights(draws: list[Draw]) -> list[float]:
    """Return for each check the number of rows that it stands for.

    Each review alone gives an unbiased total: rows that were checked before it count once, and its
    own rows stand for their strata. The reviews are averaged by their numbers of verdicts, as in
    Des Raj's estimator.
    """
    answered = Counter(draw for draw in draws if draw.size)
    by_review = Counter(draw[:2] for draw in answered.elements())
    shares = {review: count / answered.total() for review, count in by_review.items()}
    weights = {}
    for draw in set(draws):
        weights[draw] = sum(share for (number, _), share in shares.items() if number > draw.review)
        if draw.size:
            weights[draw] += shares[draw[:2]] * draw.size / answered[draw]
    return [weights[draw] for draw in draws]


def _without_biased_draws(draws: Mapping[int, Draw], is_confirmed: Tensor) -> dict[int, Draw]:
    """Count rows as picked by hand if their reviewer has written down only the wrong labels."""
    rows_by_review, draws = defaultdict(list), dict(draws)
    for row, draw in draws.items():
        if draw.size:
            rows_by_review[draw.review, draw.budget].append(row)
    for (review, budget), rows in rows_by_review.items():
        has_gaps = len(rows) < MIN_ANSWERED_SHARE * budget
        if has_gaps and is_confirmed[rows].float().mean() < MIN_CONFIRMED_SHARE:
            log.warning(
                "Of %d drawn rows, %d have a verdict, and hardly any of those confirms its label. "
                "They mend their own rows, but are no random sample, so nothing is learnt from "
                "them about other rows. Where a label is right, write it under `corrected` too.",
                budget, len(rows),
            )  # fmt: skip
            draws |= dict.fromkeys(rows, Draw(review))
    return draws
