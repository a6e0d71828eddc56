"""What a mapping does to the cells of one column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.outcomes.tags import join_tags, read_tags
from fedbeat.data.readers.tables.cells import Cells, ParsedColumn, normalize_cells
from fedbeat.data.readers.tables.column_types import TYPES
from fedbeat.data.readers.tables.sheet import Sheet, is_numeric
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import distinct_of
from fedbeat.data.study.declared import DeclaredColumn
from fedbeat.data.study.mapping import ColumnMapping

# So many digits of a scaled number are kept, so that 0.07 times 100 is the code 7.
SIGNIFICANT_DIGITS = 13


def map_cells(
    sheet: Sheet, name: str, entry: ColumnMapping, layout: Layout
) -> tuple[pa.ChunkedArray, Sequence[str]]:
    """Return a column's cells as the study writes them, and the findings of parsing them."""
    if replacements := {**entry.values, **dict.fromkeys(entry.gaps, "")}:
        recoded = recode(sheet, name, replacements)
        sheet = replace(sheet, columns={**sheet.columns, name: recoded})
    if entry.is_linear:
        parsed = parse_numbers(sheet, name, layout)
        _require_valid(parsed, sheet, name, entry, "number")
        values = _round(entry.scale * parsed.values + entry.shift)
        return pa.chunked_array([pa.array(values, from_pandas=True)]), parsed.findings
    if entry.format:
        parsed = _parse_dates(sheet, name, entry, layout)
        return _to_iso_dates(parsed.values), parsed.findings
    return sheet.columns[name], ()


def recode(sheet: Sheet, name: str, replacements: Mapping[str, str]) -> pa.ChunkedArray:
    """Replace cells. Without an exact match, any case, spacing or trailing zeros will do."""
    if sheet.columns[name].type.num_fields:  # Stored lists have no cells to replace.
        return sheet.columns[name]
    distinct, codes = distinct_of(sheet.strings(name).cast(pa.large_string()))
    old, new = (pa.array(cells, distinct.type) for cells in zip(*replacements.items(), strict=True))
    loose_positions = pc.index_in(_loosen(distinct), _loosen(old))
    replaced = new.take(pc.coalesce(pc.index_in(distinct, old), loose_positions))
    column = sheet.columns[name]
    if replaced.null_count == len(replaced):
        return column
    if is_numeric(column) and not any(replacements.values()):  # Stored numbers stay numbers.
        return pc.if_else(replaced.is_valid().take(codes), None, column)
    return pa.chunked_array([pc.coalesce(replaced, distinct).take(codes)])


def rename_tags(sheet: Sheet, name: str, new_names: Mapping[str, str]) -> pa.ChunkedArray:
    """Return a column of several labels a row as `a|b`, with some of those labels renamed."""
    positions, tag_lists = read_tags(Table([sheet]), name)
    cells = [
        "n/a" if tags is None else join_tags(filter(None, map(new_names.get, tags, tags)))
        for tags in tag_lists
    ]
    return pa.chunked_array([pa.array(cells, pa.large_string()).take(positions)])


def parse_numbers(sheet: Sheet, name: str, layout: Layout) -> ParsedColumn:
    """Parse numbers that are written with a unit or without. It need not be the study's unit."""
    cells = Cells(sheet, name, replace(layout, declared={}))
    parsed = TYPES["number"].read(cells)
    return TYPES["amount"].read(cells) if parsed.is_invalid.any() else parsed


def _loosen(cells: pa.Array) -> pa.Array:
    cells = normalize_cells(pc.utf8_normalize(cells, "NFKC"))
    cells = pc.replace_substring_regex(cells, r"^(-?\d+)(\.0+|,00?)$", r"\1")
    return pc.replace_substring_regex(cells, r"^(-?\d+)[.,](\d*[1-9])0*$", r"\1.\2")


def _round(values: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(np.nan_to_num(values)).clip(1e-9, 1e12)
    steps = 10.0 ** (SIGNIFICANT_DIGITS - np.ceil(np.log10(magnitudes)))
    return np.round(values * steps) / steps + 0.0  # That turns -0 into 0.


def _parse_dates(sheet: Sheet, name: str, entry: ColumnMapping, layout: Layout) -> ParsedColumn:
    def parse(order: str | None) -> ParsedColumn:
        declared = replace(layout.declared.get(name, DeclaredColumn()), format=order)
        return TYPES["date"].read(Cells(sheet, name, replace(layout, declared={name: declared})))

    parsed = parse(entry.format)
    other_order = "month_first" if entry.format == "day_first" else "day_first"
    if parsed.is_invalid.any() and not parse(other_order).is_invalid.any():
        raise entry.error(f"The dates of '{name}' in {sheet.path} can only be {other_order}.")
    _require_valid(parsed, sheet, name, entry, "date")
    return parsed


def _to_iso_dates(days: np.ndarray) -> pa.ChunkedArray:
    seconds = pa.array(np.round(86_400 * days), from_pandas=True).cast(pa.int64())
    moments = seconds.cast(pa.timestamp("s")).cast(pa.large_string())
    return pa.chunked_array([pc.replace_substring(moments, " 00:00:00", "").fill_null("")])


def _require_valid(
    parsed: ParsedColumn, sheet: Sheet, name: str, entry: ColumnMapping, kind: str
) -> None:
    if parsed.is_invalid.any():
        row = int(parsed.is_invalid.argmax())
        raise entry.error(
            f"'{sheet.strings(name)[row]}' in the column '{name}', {sheet.where(row)}, is no "
            f"{kind}. List it under `gaps` or `values`, or correct it."
        )
