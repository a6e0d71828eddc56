"""Which columns of a table are features, and of which type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from fedbeat.data.inputs.tabular import MAX_CATEGORIES, Column, Records
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.cells import Cells, ParsedColumn, matches
from fedbeat.data.readers.tables.column_types import TYPES
from fedbeat.data.readers.tables.non_features import reason_to_exclude
from fedbeat.data.readers.tables.numbers import has_leading_zeros
from fedbeat.data.readers.tables.sheet import is_numeric, is_text
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import encode
from fedbeat.errors import UserError, require

NUMERAL = re.compile(r"[+-]?[0-9.,]+")
# With more distinct values than this, an invalid cell is an error. With fewer, all are categories.
MAX_VALUES_AS_CATEGORIES = 10
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class Features:
    """A table's features. `unused` gives the reason for each column that is no feature."""

    records: Records
    unused: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def read_features(
    table: Table,
    layout: Layout,
    names: Sequence[str],
    selection: Literal["all", "suitable", "readable"],
) -> Features:
    """Parse the named columns, and keep a selection of them as features.

    Args:
        selection: `all` keeps every column. `suitable` leaves out ids, free text and lists.
            `readable` also leaves out a faulty column, which beside a text is no reason to stop.
    """
    expected = {column.name: column for column in layout.expected}
    categorical = set(table.expand_names(layout.categorical or ()))
    columns: list[Column] = []
    values = np.empty((len(table), len(names)), order="F")
    unused, notices = {}, list[str]()
    for name in names:
        if table.is_nested(name) and selection != "all":
            unused[name] = "holds bytes, or lists that are not numbers of one length"
            continue
        declared = expected.get(name) or (Column(name, ()) if name in categorical else None)
        try:
            column, column_values = _read_column(table, name, layout, declared)
        except UserError as error:
            if selection != "readable":
                raise
            unused[name] = f"cannot be read. {str(error).removesuffix('.')}"
            continue
        if (
            selection != "all"
            and not declared
            and (reason := reason_to_exclude(column, column_values))
        ):
            unused[name] = reason
            continue
        values[:, len(columns)] = column_values
        columns.append(column)
        if not expected:
            notices += _column_notices(table, column, column_values, is_guessed=not declared)
    return Features(Records(columns, values[:, : len(columns)]), unused, notices)


def _read_column(
    table: Table, name: str, layout: Layout, declared: Column | None
) -> tuple[Column, np.ndarray]:
    """Return a column and its values [rows]. `declared` comes from training or from an option."""
    require(not table.is_nested(name), f"The column '{name}' needs one value in each row.")
    cells_by_file = [Cells(sheet, name, layout, declared) for sheet in table.sheets]
    if kind := _infer_type(cells_by_file, declared):
        parsed = _parse_files(name, kind, cells_by_file)
        if declared or not parsed.is_invalid.any() or _is_mostly_valid(parsed, kind, cells_by_file):
            is_faulty = (
                parsed.is_invalid | (parsed.values > FLOAT32_MAX) | (parsed.values < -FLOAT32_MAX)
            )
            if is_faulty.any():
                row = int(is_faulty.argmax())
                unit = f" in {parsed.detail}" if kind == "amount" else ""
                other_remedy = ", or list the column in --data.categorical or --data.ignore"
                raise UserError(
                    f"The column '{name}' holds {kind}s{unit}, but {table.where(row)} has "
                    f"'{table.texts(name)[row]}'. Correct or empty that cell"
                    f"{'' if declared else other_remedy}."
                )
            return Column(name, None, kind, parsed.detail), parsed.values
    codes, cells = encode(table.strings(name))
    categories = [cell for cell in cells if cell]
    position = {category: index for index, category in enumerate(categories)}
    return Column(name, categories), np.array([position.get(cell, np.nan) for cell in cells])[codes]


def _infer_type(cells_by_file: Sequence[Cells], declared: Column | None) -> str | None:
    """Return the first type that most cells look like, or None for categories."""
    stored = [(cells, cells.sheet.columns[cells.name]) for cells in cells_by_file]
    kinds = list(TYPES)
    if declared:
        if declared.categories is not None:
            return None
        if declared.type == "amount":
            return "amount"
        # Yes and no may come as 1 and 0, and an amount without its unit, and the other way round.
        kinds = [kind for kind in kinds if replace(declared, type=kind).is_like(declared)]
    elif any(is_text(column) and has_leading_zeros(cells) for cells, column in stored):
        return None
    if "number" in kinds and all(is_numeric(column) for _, column in stored):
        return "number"
    sample = pa.concat_arrays([cells.sample.cast(pa.string()) for cells in cells_by_file])
    match_counts = {}
    for kind in kinds:
        match_counts[kind] = matches(sample, TYPES[kind].pattern).sum()
        if match_counts[kind] == len(sample):
            break
    best = max(match_counts, key=match_counts.__getitem__)
    return best if declared or 2 * match_counts[best] >= len(sample) else None


def _parse_files(name: str, kind: str, cells_by_file: Sequence[Cells]) -> ParsedColumn:
    """Parse a column in each file, and concatenate the results. The first unit holds for all."""
    results, detail = list[ParsedColumn](), None
    for cells in cells_by_file:
        if results and kind == "amount" and not cells.trained_column:
            cells = replace(cells, trained_column=Column(name, None, kind, detail))
        results.append(TYPES[kind].read(cells))
        detail = detail or results[-1].detail or None
    if len(results) == 1:
        return results[0]
    values, is_invalid, _ = zip(*results, strict=True)
    return ParsedColumn(np.concatenate(values), np.concatenate(is_invalid), detail)


def _is_mostly_valid(parsed: ParsedColumn, kind: str, cells_by_file: Sequence[Cells]) -> bool:
    """Return whether a column with invalid cells has this type all the same.

    Amounts in several units do, but names such as 12a and 12b do not.
    """
    valid = parsed.values[~np.isnan(parsed.values)]
    has_units = kind == "amount" and all(
        matches(cells.sample, r".*[^\w.,+-].*").all() for cells in cells_by_file
    )
    is_majority = len(valid) > parsed.is_invalid.sum()
    return (is_majority or has_units) and len(np.unique(valid)) > MAX_VALUES_AS_CATEGORIES


def _column_notices(
    table: Table, column: Column, values: np.ndarray, is_guessed: bool
) -> list[str]:
    findings, categories = [], column.categories or ()
    if (gaps := np.isnan(values)).any():
        findings.append(f"has gaps: {gaps.sum():,}, the first in {table.where(int(gaps.argmax()))}")
    words = [category for category in categories if not NUMERAL.fullmatch(category)]
    if is_guessed and 0 < len(words) < column.width / 2:
        findings.append(f"has '{words[0]}' among numbers: all are categories")
    elif is_guessed and categories and not words:
        findings.append("has leading zeros, as codes do, so its numbers are categories")
    if column.width > MAX_CATEGORIES:
        findings.append(f"keeps its {MAX_CATEGORIES:,} commonest values")
    return [f"The column '{column.name}' {finding}." for finding in findings]
