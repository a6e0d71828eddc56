"""The types that a column may have. One that has none of them holds categories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fedbeat.data.inputs.tabular import NO, YES, Column
from fedbeat.data.readers.tables.cells import Cells, ParsedColumn, matches
from fedbeat.data.readers.tables.dates import (
    DATE,
    SERIAL_DATE,
    TIME,
    may_be_serial_dates,
    read_dates,
    read_times,
)
from fedbeat.data.readers.tables.numbers import (
    AMOUNT,
    NUMBER,
    has_leading_zeros,
    read_amounts,
    read_numbers,
)
from fedbeat.data.readers.tables.sheet import is_numeric, is_text


@dataclass(frozen=True)
class ColumnType:
    """A type's parser, and a pattern that most of its cells match in lower case.

    Cells that match `bare_pattern` look like numbers, but have this type if other cells show it.
    """

    pattern: str
    read: Callable[[Cells], ParsedColumn]
    bare_pattern: str | None = None


def read_yes_or_no(cells: Cells) -> ParsedColumn:
    yes, no = (matches(cells.distinct, "|".join(words)) for words in (YES, NO))
    # On its own, a letter such as F may as well stand for female.
    is_one_sided = not cells.known and yes.any() != no.any()
    is_doubtful = is_one_sided and matches(cells.sample, "[ytnf]").any()
    return cells.to_rows(np.where((yes | no) & (not is_doubtful), yes, np.nan))


# In the order in which they are tried.
TYPES = {
    "number": ColumnType(NUMBER, read_numbers),
    "amount": ColumnType(AMOUNT, read_amounts, NUMBER),
    "yes/no": ColumnType("|".join((*YES, *NO)), read_yes_or_no),
    "date": ColumnType(DATE, read_dates, SERIAL_DATE),
    "time": ColumnType(TIME, read_times),
}


def infer_type(cells_by_file: Sequence[Cells], known: Column | None) -> str | None:
    """Return the first type that most cells look like, or None for categories."""
    stored = [(cells, cells.sheet.columns[cells.name]) for cells in cells_by_file]
    kinds = list(TYPES)
    if known:
        if known.categories is not None:
            return None
        if known.type == "amount":
            return "amount"
        # Yes and no may come as 1 and 0, and an amount without its unit, and the other way round.
        kinds = [kind for kind in kinds if replace(known, type=kind).is_like(known)]
        if known.type == "number" and known.span and may_be_serial_dates(*known.span):
            kinds.append("date")
    elif any(is_text(column) and has_leading_zeros(cells) for cells, column in stored):
        return None
    if "number" in kinds and all(is_numeric(column) for _, column in stored):
        return "number"
    samples = [cells.sample for cells in cells_by_file]
    sample_size, match_counts = sum(map(len, samples)), {}
    for kind in kinds:
        match_counts[kind] = _count_matches(samples, TYPES[kind])
        if match_counts[kind] == sample_size:
            break
    best = max(match_counts, key=match_counts.__getitem__)
    return best if known or 2 * match_counts[best] >= sample_size else None


def _count_matches(samples: Sequence[pa.Array], column_type: ColumnType) -> int:
    """Count the cells of this type. Bare numbers count too, if any file mostly shows the type."""
    counts = [int(matches(sample, column_type.pattern).sum()) for sample in samples]
    is_shown = any(2 * count > len(sample) for count, sample in zip(counts, samples, strict=True))
    if is_shown and column_type.bare_pattern:
        pattern = f"{column_type.pattern}|{column_type.bare_pattern}"
        return sum(int(matches(sample, pattern).sum()) for sample in samples)
    return sum(counts)
