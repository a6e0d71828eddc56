"""Numbers with either decimal mark, and amounts with a currency, a per cent sign or a unit."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.tables.cells import Cells, Reading, floats, groups, matches, tidied
from fedbeat.data.readers.tables.sheet import is_text
from fedbeat.errors import UserError

# By decimal mark: the marks between thousands, and a number's pattern.
_THOUSANDS = {".": "[, '’\u00a0\u202f]", ",": "[. '’\u00a0\u202f]"}
_NUMBER = {
    mark: rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{between}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:e[+-]?\d+)?"
    for mark, between in _THOUSANDS.items()
}
NUMBER = "|".join(_NUMBER.values())
_SPACE = "[ \u00a0\u202f]?"
_SIGN, _LETTER = "[$¢£¥₠-₿]", "a-zà-ÿµμω°"
_CURRENCY = (
    rf"[a-z]{{0,2}}{_SIGN}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|rs\.?|fr\.|kr\.?"
)
_UNIT = rf"{_SIGN}|%|‰|[{_LETTER}][{_LETTER}²³/.]{{0,11}}(?:[/^][{_LETTER}\d]+|[23])?"
_PARTS = (
    rf"(?P<sign>-?)(?P<before>{_CURRENCY})?{_SPACE}"
    rf"(?P<number>{NUMBER}){_SPACE}(?P<after>{_UNIT})?"
)
AMOUNT = rf"-?(?:(?:{_CURRENCY}){_SPACE}(?:{NUMBER})|(?:{NUMBER}){_SPACE}(?:{_UNIT}))"
# Of each column, so many cells are searched for the file's decimal mark.
_SEARCHED = 10_000


def read_numbers(cells: Cells) -> Reading:
    if (values := _read_quickly(cells)) is not None:
        return Reading(values, np.zeros(len(values), bool))
    return cells.reading(_parsed(cells, cells.distinct))


def read_amounts(cells: Cells) -> Reading:
    """A cell in another unit than the column's is odd. One with no unit is taken to be in it."""
    parts = groups(cells.distinct, _PARTS)
    units = pc.binary_join_element_wise(
        *(parts[n].cast(pa.string()) for n in ("before", "after")), ""
    )
    units = pc.utf8_rtrim(units, "s.")  # 1 day, 2 days.
    counts = {each["values"]: each["counts"] for each in units.value_counts().to_pylist()}
    unit = (cells.known and cells.known.detail) or max(counts, key=lambda u: bool(u) * counts[u])
    values = _parsed(cells, parts["number"], "." if unit in ("$", "£") else None)
    values = np.where(matches(parts["sign"], ""), values, -values)
    is_alike = pc.is_in(units, pa.array([unit, ""])).to_numpy(zero_copy_only=False)
    return cells.reading(np.where(is_alike, values, np.nan), unit)


def has_leading_zeros(cells: Cells) -> bool:
    """In any row, since a few postcodes in a thousand may be all that show it."""
    if not (len(cells.sample) and matches(cells.sample, r"\d+").all()):
        return False
    padded = cells.written.filter(pc.starts_with(cells.written, "0")).unique()
    return bool(matches(padded, r"0\d+\s*").any())


def _read_quickly(cells: Cells) -> np.ndarray | None:
    """The usual case, in Arrow's own parser: no marks between thousands, and no doubt."""
    column = cells.sheet.columns[cells.name]
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy()
    column, mark = cells.written, cells.layout.decimal or _evident_mark(cells.sample)
    if not matches(cells.sample, r"-?\d*[.,]?\d*(?:e[+-]?\d+)?").all() or (
        mark != "." and pc.any(pc.match_substring(column, ".")).as_py()
    ):
        return None
    column = pc.replace_substring(column, ",", ".") if mark == "," else column
    with suppress(pa.ArrowInvalid):
        values = _as_floats(column, cells.layout.gap_codes)
        return None if np.isinf(values).any() else values
    return None


def _as_floats(column: pa.ChunkedArray, gap_codes: Sequence[str]) -> np.ndarray:
    """Looking for gaps takes as long as parsing, so it starts only once one is met."""
    parts: list[pa.Array] = []
    with suppress(pa.ArrowInvalid):
        for chunk in column.chunks:
            parts.append(chunk.cast(pa.float64()))
    rest = column[sum(map(len, parts)) :]
    spellings = [spell(code) for code in gap_codes for spell in (str, str.upper, str.title)]
    is_gap = pc.is_in(rest, pa.array([*spellings, "NaN"], column.type))
    parts += pc.if_else(is_gap, None, rest).cast(pa.float64()).chunks
    return pa.chunked_array(parts).to_numpy()


def _parsed(cells: Cells, numerals: pa.Array, usual: str | None = None) -> np.ndarray:
    """`numerals` has an entry for each of the distinct cells."""
    mark = _decimal_mark(cells, numerals, usual)
    digits = pc.replace_substring_regex(numerals, _THOUSANDS[mark] + r"|^\+", "")
    fits = pa.array(matches(numerals, _NUMBER[mark]))
    return floats(pc.if_else(fits, pc.replace_substring(digits, ",", "."), ""))


def _decimal_mark(cells: Cells, numerals: pa.Array, usual: str | None) -> str:
    sheet, has_commas = cells.sheet, matches(numerals, ".*,.*")
    has_marks = has_commas | matches(numerals, r".*\..*")
    if not has_marks.any() or (sheet.is_typed and not has_commas.any()):
        return "."
    if mark := cells.layout.decimal or _evident_mark(numerals):
        return mark
    written = (each[:_SEARCHED].unique() for each in sheet.columns.values() if is_text(each))
    others = {_evident_mark(tidied(each.drop_null())) for each in written} - {None}
    if mark := (others.pop() if len(others) == 1 else None) or sheet.decimal or usual:
        return mark
    doubtful = matches(numerals, _NUMBER["."]) & (has_marks if sheet.doubts_points else has_commas)
    if doubtful.any():
        raise UserError(
            f"{cells.quote(int(doubtful.argmax()))} may have a decimal mark or one between "
            "thousands. Give the decimal mark with --data.decimal."
        )
    return "."


def _evident_mark(numerals: pa.Array) -> str | None:
    """The mark under which more of the cells are numbers."""
    points, commas = (matches(numerals, _NUMBER[mark]).sum() for mark in ".,")
    return None if points == commas else "." if points > commas else ","
