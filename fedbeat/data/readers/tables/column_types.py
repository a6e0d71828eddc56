"""The types that a column may have. One that has none of them holds categories."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedbeat.data.inputs.tabular import NO, YES
from fedbeat.data.readers.tables.cells import Cells, Reading, matches
from fedbeat.data.readers.tables.dates import DATE, TIME, read_dates, read_times
from fedbeat.data.readers.tables.numbers import AMOUNT, NUMBER, read_amounts, read_numbers


@dataclass(frozen=True)
class ColumnType:
    """`pattern` is what most of its cells look like, in lower case."""

    pattern: str
    read: Callable[[Cells], Reading]


def read_yes_or_no(cells: Cells) -> Reading:
    yes, no = (matches(cells.distinct, "|".join(words)) for words in (YES, NO))
    # On its own, a letter such as F may as well stand for female.
    is_doubtful = (
        not cells.known and yes.any() != no.any() and matches(cells.sample, "[ytnf]").any()
    )
    return cells.reading(np.where((yes | no) & (not is_doubtful), yes, np.nan))


# In the order in which they are tried.
TYPES = {
    "number": ColumnType(NUMBER, read_numbers),
    "amount": ColumnType(AMOUNT, read_amounts),
    "yes/no": ColumnType("|".join((*YES, *NO)), read_yes_or_no),
    "date": ColumnType(DATE, read_dates),
    "time": ColumnType(TIME, read_times),
}
