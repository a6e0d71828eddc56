"""Which labels a person has checked, and how many rows each check stands for.

`audit --budget` cuts the unchecked rows into strata, and draws some from each. A line's cell `draw`
records its stratum's size. So the verdicts that come back, however few, are a stratified sample.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedbeat.targets.target import Target

log = logging.getLogger(__name__)

# The letter in front keeps a spreadsheet from reading a number or a date.
_DRAW = re.compile(r"r(\d{1,9})(?:-n(\d{1,9})-s(\d{1,9})-(\d{1,12})-(\d{1,9}))?")
# A reviewer who skipped many lines, and confirmed few of the others, wrote down just the mistakes.
MIN_ANSWERED_SHARE, MIN_CONFIRMED_SHARE = 0.8, 0.25


class Draw(NamedTuple):
    """How a row came to be checked. For a row that a person picked, all but the first are 0.

    Args:
        verdicts_before: Those given before its review, which drew from the other rows.
        budget: The number of rows that the review drew.
        stratum: The number of the row's stratum, and `size` the rows that it was drawn from.
        place: The row's place in the review, from 1.
    """

    verdicts_before: int
    budget: int = 0
    stratum: int = 0
    size: int = 0
    place: int = 0

    @property
    def review(self) -> tuple[int, int]:
        return self.verdicts_before, self.budget

    def __str__(self) -> str:
        return "r{}-n{}-s{}-{}-{}".format(*self) if self.size else f"r{self.verdicts_before}"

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

    @property
    def labels_before_draws(self) -> Tensor:
        """The labels as first given for drawn rows, and after any verdicts for all others."""
        return self.given.where(self.is_drawn, self.labels)

    @property
    def variance_weights(self) -> Tensor:
        """w · (w − 1): the factor of a row's squared error in the variance of a weighted total."""
        return self.weights * (self.weights - 1).clamp(min=0)

    def target_sums(self, target: Target, outcomes: Sequence[str]) -> dict[str, Tensor]:
        """Return the target's `check_sums` of the checked rows, whose labels index `outcomes`."""
        checked = self[self.is_checked]
        labels, given = (
            target.encode([outcomes[position] for position in positions.tolist()])
            for positions in (checked.labels, checked.given)
        )
        return target.check_sums(labels, given, checked.weights)

    def __getitem__(self, rows: Tensor) -> "Checks":
        return Checks(*(values[rows] for values in vars(self).values()))


def sampling_weights(draws: list[Draw]) -> list[float]:
    """Return for each check the number of rows that it stands for.

    Each review alone gives an unbiased total: rows that were checked before it count once, and its
    own rows stand for their strata. The reviews are averaged by their numbers of verdicts, as in
    Des Raj's estimator.
    """
    strata = [draw._replace(place=0) for draw in draws]
    answered = Counter(stratum for stratum in strata if stratum.size)
    weights = dict.fromkeys(strata, 0.0)
    for review, count in Counter(stratum.review for stratum in answered.elements()).items():
        share, earlier = count / answered.total(), review[0]
        # An earlier review may have gone on after this one was drawn.
        before = sum(draw.verdicts_before < earlier for draw in draws)
        for stratum in weights:
            if stratum.review == review:
                weights[stratum] += share * stratum.size / answered[stratum]
            elif stratum.verdicts_before < earlier:
                weights[stratum] += share * min(earlier / before, 1)
    return [weights[stratum] for stratum in strata]


def _without_biased_draws(draws: Mapping[int, Draw], is_confirmed: Tensor) -> dict[int, Draw]:
    """Count rows as picked by hand if their reviewer has written down only the wrong labels."""
    rows_by_review, draws = defaultdict(list), dict(draws)
    for row, draw in draws.items():
        if draw.size:
            rows_by_review[draw.review].append(row)
    for (earlier, _), rows in rows_by_review.items():
        last_place = max(draws[row].place for row in rows)
        has_gaps = len(rows) < MIN_ANSWERED_SHARE * last_place
        if has_gaps and is_confirmed[rows].float().mean() < MIN_CONFIRMED_SHARE:
            log.warning(
                "Of the first %d drawn rows, %d have a verdict, and few of these confirm a label. "
                "They mend their own rows, but are no random sample, so nothing is learnt from "
                "them about other rows. Where a label is right, write it under `corrected` too.",
                last_place, len(rows),
            )  # fmt: skip
            draws |= dict.fromkeys(rows, Draw(earlier))
    return draws
