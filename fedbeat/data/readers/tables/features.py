"""Which columns of a table are features, and of which type."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal, NoReturn

import numpy as np
import pyarrow as pa

from fedbeat.data.inputs.tabular import MAX_CATEGORIES, Column, Records
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.cells import (
    Cells,
    ParsedColumn,
    is_error_value,
    matches,
    schema_line,
)
from fedbeat.data.readers.tables.column_types import TYPES, infer_type
from fedbeat.data.readers.tables.dates import SERIAL_OF_1970, may_be_serial_dates
from fedbeat.data.readers.tables.missing_codes import advise_on_codes, find_missing_codes
from fedbeat.data.readers.tables.non_features import reason_to_exclude
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import encode
from fedbeat.errors import UserError, require
from fedbeat.listing import MAX_LISTED, format_list
from fedbeat.notices import GapCounts

NUMERAL = re.compile(r"[+-]?[0-9.,]+")
DATE_NAME = re.compile(r"(?<![a-z])(date|datum|dob|born|fecha)|(?<!up)date$")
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
    is_beside_text: bool = False,
) -> Features:
    """Parse the named columns, and keep a selection of them as features.

    Args:
        selection: `all` keeps every column. `suitable` leaves out ids, free text and lists.
            `readable` also leaves out a faulty column, which beside a text is no reason to stop.
    """
    categorical = table.expand_names(layout.categorical or ())
    known_columns = {
        **{name: Column(name, ()) for name in categorical},
        **{name: column for name in layout.declared if (column := declared_column(name, layout))},
        **{column.name: column for column in layout.expected},
    }
    columns: list[Column] = []
    values = np.empty((len(table), len(names)), order="F")
    unused, findings = {}, dict[str, list[str]]()
    settled = None if layout.settled_features is None else set(layout.settled_features)
    for name in names:
        if table.is_nested(name) and selection != "all":
            unused[name] = "holds bytes, or lists that are not numbers of one length"
            continue
        known = known_columns.get(name)
        try:
            column, parsed = read_column(table, name, layout, known)
        except UserError as error:
            if selection != "readable":
                raise
            unused[name] = f"cannot be read. {str(error).removesuffix('.')}"
            continue
        is_judged = selection != "all" and (
            not known or (layout.judges_declared and name not in categorical)
        )
        reason = reason_to_exclude(column, parsed.values, table, layout) if is_judged else None
        if settled is not None and layout.is_private:
            reason = None if name in settled else reason or "was not used when the run began"
        if reason:
            unused[name] = reason
            continue
        values[:, len(columns)] = parsed.values
        columns.append(column)
        findings[name] = list(parsed.findings)
    records = Records(columns, values[:, : len(columns)])
    gap_notices = []
    if layout.is_private and not layout.expected:
        has_input = np.ones(len(table), bool)
        # Rows without any input get one notice, and not one for each column.
        if len(columns) > 1 and not is_beside_text:
            has_input[records.empty_rows()] = False
        gap_notices = _describe_gaps(table, columns, np.isnan(records.values) & has_input[:, None])
        for column, column_values in zip(columns, records.values.T, strict=True):
            is_guessed = column.name not in known_columns
            findings[column.name] += _column_findings(column, column_values, is_guessed)
    notices = [f"The column '{name}' {text}." for name in findings for text in findings[name]]
    return Features(records, unused, notices + gap_notices)


def declared_column(name: str, layout: Layout) -> Column | None:
    """Return the column that a schema describes. A unit, a format or categories imply a type."""
    declared = layout.declared[name]
    if declared.categories or declared.type == "category":
        return Column(name, ())
    if declared.unit and declared.type in (None, "number"):
        return Column(name, None, "amount", declared.unit)
    kind = declared.type or (declared.format and "date")
    return Column(name, None, kind) if kind else None


def read_column(
    table: Table, name: str, layout: Layout, known: Column | None
) -> tuple[Column, ParsedColumn]:
    """Return a column and its cells. `known` comes from training, the schema or an option."""
    require(not table.is_nested(name), f"The column '{name}' needs one value in each row.")
    cells_by_file = [Cells(sheet, name, layout, known) for sheet in table.sheets]
    declared, kind = cells_by_file[0].declared, infer_type(cells_by_file, known)
    if kind is None:
        return _read_categories(table, name, layout, declared.categories)
    parsed = _parse_files(name, kind, cells_by_file)
    is_doubtful = not known and (parsed.is_invalid.any() or parsed.has_limits)
    if is_doubtful and not _is_mostly_valid(parsed, kind, cells_by_file):
        return _read_categories(table, name, layout, None)
    values = parsed.values
    if known and known.type == "number" and kind == "date":
        finding = "has dates where training had numbers. They count as Excel's serial numbers"
        kind, findings = "number", (*parsed.findings, finding)
        parsed = parsed._replace(values=values + SERIAL_OF_1970, detail=None, findings=findings)
    is_faulty = parsed.is_invalid | (values > FLOAT32_MAX) | (values < -FLOAT32_MAX)
    if declared.type == "yes/no":
        kind, is_faulty = "yes/no", is_faulty | ~(np.isnan(values) | np.isin(values, (0, 1)))
    column = Column(name, None, kind, parsed.detail)
    if is_faulty.any():
        _refuse_cell(table, column, int(is_faulty.argmax()), is_guessed=not known)
    return column, parsed


def _refuse_cell(table: Table, column: Column, row: int, is_guessed: bool) -> NoReturn:
    name, cell = column.name, table.texts(column.name)[row]
    is_ordered = column.detail in ("day_first", "month_first")
    detail = (
        f" in {column.detail}" if column.type == "amount" else f" ({column.detail})" * is_ordered
    )
    other_remedy = ", or list the column in --data.categorical or --data.ignore" * is_guessed
    if is_ordered and re.match(r"\s*\d\d?[./-]\d\d?[./-]", cell):
        other_order = "month_first" if column.detail == "day_first" else "day_first"
        line = schema_line(name, f"format: {other_order}")
        advice = f"If all of that file has the other order, say so in its mapping: {line}"
    else:
        advice = advise_on_codes(name, [json.dumps(cell.strip(), ensure_ascii=False)])
    raise UserError(
        f"The column '{name}' holds {column.type}s{detail}, but {table.where(row)} has '{cell}'. "
        f"Correct or empty that cell{other_remedy}. {advice}."
    )


def _read_categories(
    table: Table, name: str, layout: Layout, declared: Sequence[str] | None
) -> tuple[Column, ParsedColumn]:
    """Return a column of categories. A cell is spelt as the `declared` category that it matches."""
    codes, cells = encode(table.strings(name))
    is_error = is_error_value(pa.array(cells, pa.string()), layout)
    spellings = np.where(is_error, "", np.array(cells, object))
    if declared:
        matched = Column(name, declared).positions(spellings.tolist())
        is_matched = (matched >= 0) & (spellings != "")
        spellings[is_matched] = np.array(declared, object)[matched[is_matched].astype(int)]
        merged, names = encode(spellings)
        codes, spellings = merged[codes], np.array(names, object)
    is_category = spellings != ""
    categories = spellings[is_category].tolist()
    values = np.where(is_category, is_category.cumsum() - 1, np.nan)[codes]
    return Column(name, categories), ParsedColumn(values, np.zeros(len(values), bool))


def _parse_files(name: str, kind: str, cells_by_file: Sequence[Cells]) -> ParsedColumn:
    """Parse a column in each file, and concatenate the results. The first unit holds for all."""
    results = [TYPES[kind].read(cells) for cells in cells_by_file]
    if len(results) == 1:
        return results[0]
    detail = Column.merge_details(result.detail for result in results)
    if kind == "amount" and detail:
        with_unit = next(result for result in results if result.detail)
        known = Column(name, None, kind, detail).with_span_of(with_unit.values)
        results = [
            result if result.detail == detail else TYPES[kind].read(replace(cells, known=known))
            for cells, result in zip(cells_by_file, results, strict=True)
        ]
    values, is_invalid, _, findings, has_limits = zip(*results, strict=True)
    return ParsedColumn(
        np.concatenate(values),
        np.concatenate(is_invalid),
        detail,
        tuple(chain(*findings))[:MAX_LISTED],
        any(has_limits),
    )


def _is_mostly_valid(parsed: ParsedColumn, kind: str, cells_by_file: Sequence[Cells]) -> bool:
    """Return whether a column with invalid cells or limits has this type all the same.

    Amounts in several units do, but names such as 12a and 12b do not, nor bands such as <5 and >5.
    """
    valid = parsed.values[~np.isnan(parsed.values)]
    has_units = kind == "amount" and all(
        matches(cells.sample, r".*[^\w.,+-].*").all() for cells in cells_by_file
    )
    is_majority = len(valid) > parsed.is_invalid.sum()
    return (is_majority or has_units) and len(np.unique(valid)) > MAX_VALUES_AS_CATEGORIES


def _describe_gaps(table: Table, columns: Sequence[Column], is_gap: np.ndarray) -> list[str]:
    """Return one notice for all gaps, [rows, columns], or none. The emptiest column comes first."""
    counts = is_gap.sum(0)
    emptiest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if not len(emptiest):
        return []
    name, first = columns[emptiest[0]].name, table.where(int(is_gap[:, emptiest[0]].argmax()))
    notice = f"The column '{name}' has gaps: {counts[emptiest[0]]:,}, the first in {first}."
    if others := [f"'{columns[index].name}' ({counts[index]:,})" for index in emptiest[1:]]:
        notice += f" More columns with gaps: {format_list(others)}."
    return [GapCounts(notice)]


def _column_findings(column: Column, values: np.ndarray, is_guessed: bool) -> list[str]:
    """Return what is remarkable in a column of the clients' data, as the ends of sentences."""
    findings, categories = [], column.categories or ()
    words = [category for category in categories if not NUMERAL.fullmatch(category)]
    if is_guessed and 0 < len(words) < column.width / 2:
        findings.append(f"has '{words[0]}' among numbers: all are categories")
    elif is_guessed and categories and not words:
        findings.append("has leading zeros, as codes do, so its numbers are categories")
    if column.width > MAX_CATEGORIES:
        findings.append(f"keeps its {MAX_CATEGORIES:,} commonest values")
    if column.type in ("number", "amount", "date") and (codes := find_missing_codes(values)):
        shown = [replace(column, detail=None).format_value(code) for code in codes]
        findings.append(
            f"has {' or '.join(shown)} in {np.isin(values, codes).sum():,} rows, far from its "
            f"other values. {advise_on_codes(column.name, shown)}"
        )
    is_named_date = is_guessed and column.type == "number" and DATE_NAME.search(column.name)
    if (
        is_named_date
        and not np.isnan(values).all()
        and may_be_serial_dates(np.nanmin(values), np.nanmax(values))
    ):
        line = schema_line(column.name, "type: date")
        findings.append(f"seems to hold Excel's serial dates. If so, say so in the schema: {line}")
    return findings
