"""Numbers with either decimal mark, and amounts with a currency, a per cent sign or a unit."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.tables.cells import (
    Cells,
    ParsedColumn,
    extract_groups,
    matches,
    normalize_cells,
    to_floats,
)
from fedbeat.data.readers.tables.percentages import match_percent_scale
from fedbeat.data.readers.tables.sheet import is_numeric, is_text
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
_CELLS_TO_SEARCH = 10_000


def read_numbers(cells: Cells) -> ParsedColumn:
    if (values := _read_quickly(cells)) is not None:
        return ParsedColumn(values, np.zeros(len(values), bool))
    return cells.to_rows(_parse_numerals(cells, cells.distinct))


def read_amounts(cells: Cells) -> ParsedColumn:
    """Parse amounts in the column's unit. A cell may omit the unit, but may not have another."""
    unit = cells.known.detail if cells.known else None
    if unit and (values := _read_quickly(cells)) is not None:
        parsed = ParsedColumn(values, np.zeros(len(values), bool), unit)
        return match_percent_scale(cells, parsed, np.ones(len(values), bool))
    parts = extract_groups(cells.distinct, _PARTS)
    before, after = parts["before"].cast(pa.string()), parts["after"].cast(pa.string())
    units = _normalize_units(pc.binary_join_element_wise(before, after, ""))
    counts = {entry["values"]: entry["counts"] for entry in units.value_counts().to_pylist()}
    unit = unit or max(counts, key=lambda unit: counts[unit] if unit else 0)
    values = _parse_numerals(cells, parts["number"], "." if unit in ("$", "£") else None)
    values = np.where(matches(parts["sign"], ""), values, -values)
    right_units = _normalize_units(pa.array([unit, ""]))
    has_right_unit = pc.is_in(units, right_units).to_numpy(zero_copy_only=False)
    parsed = cells.to_rows(np.where(has_right_unit, values, np.nan), unit)
    return match_percent_scale(cells, parsed, matches(units, "")[cells.codes])


def _normalize_units(units: pa.Array) -> pa.Array:
    return pc.utf8_rtrim(normalize_cells(pc.utf8_normalize(units, "NFKC")), "s.")  # 1 day, 2 days.


def has_leading_zeros(cells: Cells) -> bool:
    """Return whether any cell is a code such as 01067. Only a few in a thousand may be."""
    if not (len(cells.sample) and matches(cells.sample, r"\d+").all()):
        return False
    padded = cells.strings.filter(pc.starts_with(cells.strings, "0")).unique()
    return bool(matches(padded, r"0\d+\s*").any())


def _read_quickly(cells: Cells) -> np.ndarray | None:
    """Parse plain numbers with Arrow alone, or return None if the column needs more care."""
    column = cells.sheet.columns[cells.name]
    if is_numeric(column):
        return column.cast(pa.float64(), safe=False).to_numpy()
    column, mark = cells.strings, cells.layout.decimal or _evident_mark(cells.sample)
    is_plain = matches(cells.sample, r"-?\d*[.,]?\d*(?:e[+-]?\d+)?").all()
    if not is_plain or (mark != "." and pc.any(pc.match_substring(column, ".")).as_py()):
        return None
    column = pc.replace_substring(column, ",", ".") if mark == "," else column
    with suppress(pa.ArrowInvalid):
        values = _cast_to_floats(column, cells.layout.gap_codes)
        return None if np.isinf(values).any() else values
    return None


def _cast_to_floats(column: pa.ChunkedArray, gap_codes: Sequence[str]) -> np.ndarray:
    """Parse a column. Finding gaps takes as long as parsing, so it starts at the first gap."""
    parsed_chunks: list[pa.Array] = []
    with suppress(pa.ArrowInvalid):
        for chunk in column.chunks:
            parsed_chunks.append(chunk.cast(pa.float64()))
    remainder = column[sum(map(len, parsed_chunks)) :]
    spellings = [spell(code) for code in gap_codes for spell in (str, str.upper, str.title)]
    is_gap = pc.is_in(remainder, pa.array([*spellings, "NaN"], column.type))
    parsed_chunks += pc.if_else(is_gap, None, remainder).cast(pa.float64()).chunks
    return pa.chunked_array(parsed_chunks).to_numpy()


def _parse_numerals(
    cells: Cells, numerals: pa.Array, default_mark: str | None = None
) -> np.ndarray:
    """Parse `numerals`, one for each distinct cell. What is no number becomes NaN."""
    mark = _decimal_mark(cells, numerals, default_mark)
    digits = pc.replace_substring_regex(numerals, _THOUSANDS[mark] + r"|^\+", "")
    is_number = pa.array(matches(numerals, _NUMBER[mark]))
    return to_floats(pc.if_else(is_number, pc.replace_substring(digits, ",", "."), ""))


def _decimal_mark(cells: Cells, numerals: pa.Array, default_mark: str | None) -> str:
    """Return the decimal mark: by the option, else this column, other columns or the format."""
    sheet, has_commas = cells.sheet, matches(numerals, ".*,.*")
    has_marks = has_commas | matches(numerals, r".*\..*")
    if not has_marks.any() or (sheet.is_typed and not has_commas.any()):
        return "."
    if mark := cells.layout.decimal or _evident_mark(numerals):
        return mark
    other_columns = (
        column[:_CELLS_TO_SEARCH].unique() for column in sheet.columns.values() if is_text(column)
    )
    other_marks = {
        _evident_mark(normalize_cells(column.drop_null())) for column in other_columns
    } - {None}
    file_mark = other_marks.pop() if len(other_marks) == 1 else None
    if mark := file_mark or sheet.decimal or default_mark:
        return mark
    is_ambiguous = matches(numerals, _NUMBER["."]) & (
        has_marks if sheet.may_group_with_points else has_commas
    )
    if is_ambiguous.any():
        raise UserError(
            f"{cells.describe_cell(int(is_ambiguous.argmax()))} may have a decimal mark or one "
            "between thousands. Give the decimal mark with --data.decimal."
        )
    return "."


def _evident_mark(numerals: pa.Array) -> str | None:
    """Return the decimal mark under which more cells are numbers, or None for a tie."""
    points, commas = (matches(numerals, _NUMBER[mark]).sum() for mark in ".,")
    return None if points == commas else "." if points > commas else ","
