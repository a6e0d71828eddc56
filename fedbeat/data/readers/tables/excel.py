"""The worksheet of an Excel file that holds the data."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.limits import check_archive_size
from fedbeat.data.readers.tables.headers import (
    MAX_HEADER_LINE,
    count_known_names,
    find_header_row,
    read_header,
)
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.errors import require

XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
# The version of Excel's calculation engine that openpyxl and XlsxWriter claim.
LIBRARIES_CALCULATION_ID = 124519
# In a number format: quoted or escaped text, which is captured; padding; a colour or a locale.
LITERAL = re.compile(r'("[^"]*"|\\.)|[_*].|\[[^\]]*\]')


class NumberFormat(NamedTuple):
    """What a cell's format says about its number.

    Args:
        percent_factor: If it shows a per cent sign, what the stored number is multiplied by.
        padded_digits: If it is a code with leading zeros, its length.
    """

    percent_factor: int | None
    padded_digits: int | None


@dataclass(frozen=True)
class Worksheet:
    """A worksheet of which only `top_rows` are read so far. `header_row` is an index into them."""

    title: str
    top_rows: list[list[str]]
    other_rows: Iterator[list[str]]
    header_row: int

    def score(self, layout: Layout) -> tuple[bool, int]:
        """Return a sort key that is highest for the worksheet most likely to hold the data.

        A data dictionary names the columns too, but below a header of its own.
        """
        known_count = count_known_names(self.top_rows[self.header_row], layout.known_names)
        widths = [sum(map(bool, row)) for row in self.top_rows[: self.header_row + 1]]
        is_topmost = all(width < widths[-1] for width in widths[:-1])
        return is_topmost and known_count > 0, known_count


def read_excel(path: Path, layout: Layout) -> Sheet:
    from openpyxl import load_workbook

    check_archive_size(path)
    book = load_workbook(path, read_only=True, data_only=True)
    worksheets = []
    for stored in book.worksheets:
        stored.reset_dimensions()  # Some programs record them wrongly.
        rows = ([_format_cell(cell, layout) for cell in row] for row in stored.iter_rows())
        top_rows = list(islice(rows, MAX_HEADER_LINE))
        if any(map(any, top_rows)):
            header_row = find_header_row(top_rows, layout.known_names)
            worksheets.append(Worksheet(stored.title, top_rows, rows, header_row))
    worksheet = _choose_worksheet(worksheets, path, layout)
    rows_so_far = [*worksheet.top_rows, *islice(worksheet.other_rows, worksheet.header_row)]
    above, *top_rows = [[], *rows_so_far][worksheet.header_row :]
    # The last heading may span columns whose names stand under it.
    width = max(map(len, top_rows[:2]))
    header = read_header(path, above, [_pad(row, width) for row in top_rows], layout)
    skipped_rows = worksheet.header_row + header.row_count
    formula_results, merged_ranges = _scan_worksheet(book[worksheet.title])
    for address, row, column in _find_uncalculated_formulas(book, formula_results):
        name = normalize_name(header.names[column - 1]) if column <= width else ""
        other_remedy = ", or list the column in --data.ignore" if layout.is_private else ""
        require(
            row <= skipped_rows or not name or not _is_used(name, layout),
            f"The formula in cell {address} of {path} has never been calculated, so the column "
            f"'{name}' lacks its values. Open the file in Excel or LibreOffice, recalculate it "
            f"and save it{other_remedy}.",
        )
    data_rows = chain(rows_so_far[skipped_rows:], worksheet.other_rows)
    numbered_rows = enumerate((_pad(row, width) for row in data_rows), skipped_rows + 1)
    filled_rows = _fill_merged(numbered_rows, [] if layout.is_plain_grid else merged_ranges)
    sheet = Sheet.of_rows(path, header.names, filled_rows)
    book.close()
    notices = [*header.notices, *sheet.notices]
    if len(worksheets) > 1 and not layout.sheet:
        notices.append(
            f"Of the worksheets in {path}, only '{worksheet.title}' is read. See --data.sheet."
        )
    return replace(sheet, notices=tuple(notices), is_typed=True)


def _pad(row: list[str], width: int) -> list[str]:
    return row + [""] * (width - len(row))


def _fill_merged(
    rows: Iterable[tuple[int, list[str]]], merged_ranges: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Repeat a merged cell in all of its rows. Excel stores it in the first alone."""
    from openpyxl.utils import range_boundaries

    starting_at = defaultdict(list)
    for column, first_row, _, last_row in map(range_boundaries, merged_ranges):
        starting_at[first_row].append((column - 1, last_row))
    open_ranges: dict[int, tuple[str, int]] = {}  # By column, the cell and its last row.
    for number, row in rows:
        for column, last_row in starting_at.get(number, ()):
            if column < len(row):
                open_ranges[column] = row[column], last_row
        if any(row):
            for column, (cell, last_row) in open_ranges.items():
                if number <= last_row:
                    row = _pad(row, column + 1)
                    row[column] = cell
        yield number, row


def _choose_worksheet(worksheets: list[Worksheet], path: Path, layout: Layout) -> Worksheet:
    require(worksheets, f"{path} is empty.")
    titles = ", ".join(f"'{worksheet.title}'" for worksheet in worksheets)
    named = [
        worksheet
        for worksheet in worksheets
        if normalize_name(worksheet.title) == normalize_name(layout.sheet or "")
    ]
    # Test data and new rows may well lie in a workbook with other names.
    require(
        named or not (layout.sheet and layout.is_private),
        f"{path} has no worksheet '{layout.sheet}'. It has: {titles}.",
    )
    best_score = max(worksheet.score(layout) for worksheet in worksheets)
    best = named or [worksheet for worksheet in worksheets if worksheet.score(layout) == best_score]
    require(
        len(best) == 1,
        f"Several worksheets of {path} may hold the data: {titles}. Name one with --data.sheet.",
    )
    return best[0]


def _format_cell(cell: Any, layout: Layout) -> str:
    """Return a cell as Excel shows it. Excel stores 12.5% as 0.125, and 01067 as 1067."""
    value = cell.value
    if layout.percent_formats is not None and type(value) in (int, float):
        number_format = _parse_format(cell.number_format or "", layout.percent_formats)
        if number_format.percent_factor:
            return f"{number_format.percent_factor * value:.15g}%"
        if number_format.padded_digits:
            return f"{value:0{number_format.padded_digits}.0f}"
    return "" if value is None else str(value)


@cache
def _parse_format(code: str, percent_formats: str) -> NumberFormat:
    """Read a format such as `0.0%_);(0.0%)`. Only a bare % scales: a quoted one is just text."""
    literals = "".join(LITERAL.findall(code))
    symbols = LITERAL.sub("", code)
    positive_section = symbols.partition(";")[0].strip()
    return NumberFormat(
        percent_factor=100 if re.match(percent_formats, code) else 1 if "%" in literals else None,
        padded_digits=len(positive_section)
        if re.fullmatch("00+", positive_section) and not literals
        else None,
    )


def _find_uncalculated_formulas(
    book: Any, results: dict[str, str | None]
) -> list[tuple[str, int, int]]:
    """Return the address, row and column of each formula that no spreadsheet has calculated.

    Libraries that write formulas store no result for them or, as XlsxWriter does, a zero.
    """
    from openpyxl.utils import coordinate_to_tuple

    is_from_library = book.calculation and book.calculation.calcId == LIBRARIES_CALCULATION_ID
    has_placeholders = is_from_library and set(results.values()) == {"0"}
    cells: dict[str, tuple[int, int]] = {
        address: coordinate_to_tuple(address)
        for address, result in results.items()
        if result is None or has_placeholders
    }
    return [(address, row, column) for address, (row, column) in cells.items()]


def _scan_worksheet(worksheet: Any) -> tuple[dict[str, str | None], list[str]]:
    """Return what openpyxl does not show: formulas' results by address, and the merged ranges."""
    from openpyxl.xml.functions import iterparse

    results: dict[str, str | None] = {}
    merged_ranges = []
    with worksheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == f"{XML}c" and element.find(f"{XML}f") is not None:
                result = element.findtext(f"{XML}v")
                is_text = element.get("t") in ("str", "inlineStr")  # A text may well be empty.
                results[element.get("r", "A1")] = result or ("" if is_text else None)
            elif element.tag == f"{XML}mergeCell":
                merged_ranges.append(element.get("ref"))
            elif element.tag == f"{XML}row":
                element.clear()
    return results, merged_ranges


def _is_used(name: str, layout: Layout) -> bool:
    if layout.is_new_input and name in layout.outcome_names:
        return False
    if layout.features or layout.expected or not layout.is_private:
        return name in layout.known_names
    return name not in map(normalize_name, layout.ignore or ())
