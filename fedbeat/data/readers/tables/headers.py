"""The header of a text file or a worksheet: where it starts, and how many rows it takes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedbeat.data.readers.layout import ERROR_VALUES, GAP_CODES, Layout, normalize_name
from fedbeat.data.readers.tables.missing_codes import NO_ANSWER
from fedbeat.data.readers.tables.sheet import UNNAMED

MAX_HEADER_LINE = 20
MIN_ROWS_BELOW = 3
NUMBER_OR_DATE = re.compile(r"[-−+(<>=≤≥$€£ ]*[.,]?\d[\d.,:/ et+%)€-]*")
UNIT = re.compile(
    r"[(\[].*[)\]]|[%$€£]|°[cf]|[\w^]*[^\W\d]\w*/[\w.²]+|[\d^*x×]+/\w+|[kmcµμn]?[gmls]|mm ?hg|bpm"
    r"|kpa|lbs?|min|h|(year|yr|month|week|day|hour)s?|eur|usd|gbp"
)
# What SurveyMonkey and Qualtrics write under the names of their columns.
SURVEY_HEADING = re.compile(r'(open-ended )?response|\{"importid":.*')


@dataclass(frozen=True)
class Header:
    """The columns' names as written. `row_count` is the number of rows that they take, if any."""

    names: list[str]
    row_count: int
    notices: tuple[str, ...] = ()


def find_header_row(rows: Sequence[Sequence[str]], known_names: set[str]) -> int:
    """Return the first row with the most known names or, if none has any, with several cells."""
    name_sets = [set(map(normalize_name, row)) - {""} for row in rows]
    scores = [(len(names & known_names), min(len(names), 2)) for names in name_sets]
    return scores.index(max(scores))


def count_known_names(cells: Iterable[str], known_names: set[str]) -> int:
    return len(known_names.intersection(map(normalize_name, cells)))


def read_header(
    path: Path, above: Sequence[str], rows: Sequence[Sequence[str]], layout: Layout
) -> Header:
    """Return the header that starts at the first of `rows`. `above` is the row before that.

    A heading over several columns joins the names under it, as in `before.pulse`. Other rows that
    continue the header, such as units or a survey's questions, are passed over.
    """
    width = len(rows[0])
    if not layout.header:
        return Header([str(number) for number in range(1, width + 1)], 0)
    above, names, *below = (
        [normalize_name(cell) for cell in [*row, *[""] * width][:width]] for row in (above, *rows)
    )
    names = ["" if UNNAMED.fullmatch(name) else name for name in names]
    if layout.is_plain_grid:
        return Header(_as_written(names, rows[0]), 1)
    counts, known_names = Counter(filter(None, names)), layout.known_names
    is_title = sum(map(bool, above)) < 2
    for index, (top, name) in enumerate(zip(_fill_rightwards(above), list(names), strict=True)):
        if f"{top}.{name}" in known_names or (top and counts[name] > 1 and not is_title):
            names[index] = f"{top}.{name}"
    notices = []
    # New rows may be few, and have the header of the training file.
    min_rows_below = 1 if layout.is_new_input else MIN_ROWS_BELOW
    for row, *data in (below[start:] for start in range(len(below) - min_rows_below)):
        pairs = zip(names, row, strict=True)
        cells = ["" if cell == name or UNNAMED.fullmatch(cell) else cell for name, cell in pairs]
        is_shared = _share_a_heading(names, cells)
        pairs = zip(_fill_rightwards(names), cells, strict=True)
        joined = [
            f"{top}.{cell}" if top and cell not in known_names else cell for top, cell in pairs
        ]
        joined = [joined[index] if is_shared[index] else name for index, name in enumerate(names)]
        gains_known_names = len(known_names.intersection(joined).difference(names)) > 1
        if not (gains_known_names or _continues_header(names, cells, is_shared, data, layout)):
            break
        names = joined
        shown = ", ".join(filter(None, cells))[:60]
        notices.append(f"The header of {path} has a further row, which is no sample: {shown}.")
    return Header(_as_written(names, rows[0]), 1 + len(notices), tuple(notices))


def _as_written(names: Sequence[str], cells: Sequence[str]) -> list[str]:
    """Return each name in the case and spacing of its cell, unless it has been changed."""
    pairs = zip(names, cells, strict=True)
    return [cell if name and normalize_name(cell) == name else name for name, cell in pairs]


def _fill_rightwards(names: Sequence[str]) -> list[str]:
    filled = [""]
    for name in names:
        filled.append(name or filled[-1])
    return filled[1:]


def _share_a_heading(names: Sequence[str], cells: Sequence[str]) -> list[bool]:
    """Return for each column whether only its cell in the next row tells it from others."""
    headings = _fill_rightwards(names)
    counts = Counter(heading for heading, cell in zip(headings, cells, strict=True) if cell)
    return [
        bool(cell) and (not name or counts[heading] > 1)
        for name, heading, cell in zip(names, headings, cells, strict=True)
    ]


def _continues_header(
    names: Sequence[str],
    cells: Sequence[str],
    is_shared: Sequence[bool],
    data: Sequence[Sequence[str]],
    layout: Layout,
) -> bool:
    """Return whether a row's cells are headings, and not a sample like the rows of `data`."""
    unshared = [index for index, shares in enumerate(is_shared) if not shares]
    has_cells, *have_cells = (any(row[index] for index in unshared) for row in (cells, *data))
    if sum(is_shared) > 1 and any(names) and not has_cells and 2 * sum(have_cells) > len(data):
        return True
    may_hold_words = {
        *(column.name for column in layout.expected if column.categories is not None),
        *map(normalize_name, layout.categorical or ()),
        *layout.names("text"),
    }
    words_over_numbers = []
    columns = zip(*data, strict=True)
    for name, cell, shares, column in zip(names, cells, is_shared, columns, strict=True):
        if _is_missing(cell):
            continue
        if NUMBER_OR_DATE.fullmatch(cell) or (cell in column and not shares):
            return False
        values = [value for value in column if not _is_missing(value)]
        number_count = sum(bool(NUMBER_OR_DATE.fullmatch(value)) for value in values)
        if number_count > 0.7 * len(values) and name not in may_hold_words:
            words_over_numbers.append(cell)
    labels = [
        cell for name, cell in zip(names, cells, strict=True) if name in layout.names("label")
    ]
    if words_over_numbers and labels == [""] and not layout.is_new_input:
        return True
    # One word, or the same word throughout, may as well be a sample's "pending".
    return (
        len(set(words_over_numbers)) > 1
        or any(map(UNIT.fullmatch, words_over_numbers))
        or sum(bool(SURVEY_HEADING.fullmatch(cell)) for cell in cells) > (not words_over_numbers)
    )


def _is_missing(cell: str) -> bool:
    return cell in GAP_CODES or bool(NO_ANSWER.fullmatch(cell) or re.fullmatch(ERROR_VALUES, cell))
