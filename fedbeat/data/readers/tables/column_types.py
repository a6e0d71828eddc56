"""The types that a column may have. One that has none of them holds categories."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedbeat.data.inputs.tabular import NO, YES
from fedbeat.data.readers.tables.cells import Cells, ParsedColumn, matches
from fedbeat.data.readers.tables.dates import DATE, TIME, read_dates, read_times
from fedbeat.data.readers.tables.numbers import AMOUNT, NUMBER, read_amounts, read_numbers


@dataclass(frozen=True)
class ColumnType:
    """A type's parser, and a pattern that most of its cells match in lower case."""

    pattern: str
    read: Callable[[Cells], ParsedColumn]


def read_yes_or_no(cells: Cells) -> ParsedColumn:
    yes, no = (matches(cells.distinct, "|".join(words)) for words in (YES, NO))
    # On its own, a letter such as F may as well stand for female.
    is_one_sided = not cells.trained_column and yes.any() != no.any()
    is_doubtful = is_one_sided and matches(cells.sample, "[ytnf]").any()
    return cells.to_rows(np.where((yes | no) & (not is_doubtful), yes, np.nan))


# In the order in which they are tried.
TYPES = {
    "number": ColumnType(NUMBER, read_numbers),
    "amount": ColumnType(AMOUNT, read_amounts),
    "yes/no": ColumnType("|".join((*YES, *NO)), read_yes_or_no),
    "date": ColumnType(DATE, read_dates),
    "time": ColumnType(TIME, read_times),
}
