"""Which columns a model relies on, and how its prediction follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TRAINING_ROWS_NOTE = (
    " The model trained on them, which flatters a column, most of all one with many categories. "
    "Rows given with --data.test are a fair check."
)


@dataclass(frozen=True)
class Importance:
    """How much the mean loss rises if a column is shuffled, with its error and 95% interval."""

    column: str
    importance: float
    error: float
    low: float
    high: float


@dataclass(frozen=True)
class Effect:
    """The mean predictions when a column is set to each value of a grid.

    Args:
        points: The grid, or None for categories.
        names: Its values as text.
        curves: By the name of a prediction, its mean at each value.
    """

    column: str
    points: Sequence[float] | None
    names: Sequence[str]
    curves: Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Explanation:
    """The `importances` of all columns, the largest first, from `repeats` shuffles of some rows."""

    importances: Sequence[Importance]
    rows_name: str
    repeats: int
    are_trained_on: bool = False
    effects: Sequence[Effect] = ()

    def describe(self) -> str:
        """Say what was measured, on which rows, and how many columns stand out from the noise."""
        clear = sum(found.low > 0 for found in self.importances)
        return (
            f"Importance is the rise of the loss when a column is shuffled, {self.repeats} times, "
            f"among {self.rows_name}. The 95% interval is above zero for {clear:,} of "
            f"{len(self.importances):,} columns. The others are within noise on these rows."
        ) + (TRAINING_ROWS_NOTE if self.are_trained_on else "")
