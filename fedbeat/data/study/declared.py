"""What a study declares about its table, in the file that `--data.schema` names."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class DeclaredColumn:
    """One column of a study. What is None is inferred from the data.

    Args:
        role: feature, label, client, id, group, text, image, item, annotator or ignore.
        type: number, category, yes/no, date or time.
        unit: The unit of a number. Its cells may be written with or without it.
        format: day_first or month_first, for a date.
        range: The least and the greatest value. Dates are in days since 1970, times in hours.
        gaps: The cells that stand for a missing value, besides the usual ones.
    """

    role: str = "feature"
    type: str | None = None
    unit: str | None = None
    format: str | None = None
    range: Sequence[float] | None = None
    categories: Sequence[str] | None = None
    gaps: Sequence[str] = ()
