"""The worksheet of an Excel file that holds the data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.limits import require_modest_archive
from fedbeat.data.readers.tables.sheet import TITLE_LINES, Sheet, header_position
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
class Page:
    """A worksheet whose first rows are read. `at` is the position of its header among them."""

    title: str
    top: list[list[str]]
    rest: Iterator[list[str]]
    at: int

    def promise(self, layout: Layout) -> tuple[bool, int]:
        """A data dictionary names the columns too, but below a header of its own."""
        known = len(layout.marks & set(map(key, self.top[self.at])))
        widths = [sum(map(bool, row)) for row in self.top[: self.at + 1]]
        is_topmost = all(width < widths[-1] for width in widths[:-1])
        return is_topmost and known > 0, known


def read_excel(path: Path, layout: Layout) -> Sheet:
    from openpyxl import load_workbook

    require_modest_archive(path)
    book = load_workbook(path, read_only=True, data_only=True)
    pages = []
    for each in book.worksheets:
        each.reset_dimensions()  # Some programs record them wrongly.
        rows = ([_seen(cell, layout) for cell in row] for row in each.iter_rows())
        if any(map(any, top := list(islice(rows, TITLE_LINES)))):
            pages.append(Page(each.title, top, rows, header_position(top, layout.marks)))
    page = _chosen(pages, path, layout)
    _require_computed_formulas(book, page, layout, path)
    header, first = page.top[page.at], page.at + layout.header
    header = header if layout.header else [str(index + 1) for index in range(len(header))]
    padded = (row + [""] * (len(header) - len(row)) for row in chain(page.top[first:], page.rest))
    sheet = Sheet.of_rows(path, header, enumerate(padded, first + 1))
    book.close()
    notice = f"Of the worksheets in {path}, only '{page.title}' is read. See --data.sheet."
    others = [notice] * (len(pages) > 1 and not layout.sheet)
    return replace(sheet, notices=(*sheet.notices, *others), is_typed=True)


def _chosen(pages: list[Page], path: Path, layout: Layout) -> Page:
    require(pages, f"{path} is empty.")
    titles = ", ".join(f"'{page.title}'" for page in pages)
    named = [page for page in pages if key(page.title) == key(layout.sheet or "")]
    # Test data and new rows may well lie in a workbook with other names.
    require(
        named or not (layout.sheet and layout.is_private),
        f"{path} has no worksheet '{layout.sheet}'. It has: {titles}.",
    )
    most = max(page.promise(layout) for page in pages)
    best = named or [page for page in pages if page.promise(layout) == most]
    require(
        len(best) == 1,
        f"Several worksheets of {path} may hold the data: {titles}. Name one with --data.sheet.",
    )
    return best[0]


def _seen(cell: Any, layout: Layout) -> str:
    """Return a cell as its reader sees it. Excel stores 12.5% as 0.125, and 01067 as 1067."""
    value = cell.value
    if layout.percent_formats is not None and type(value) in (int, float):
        shown = _parse_format(cell.number_format or "", layout.percent_formats)
        if shown.percent_factor:
            return f"{shown.percent_factor * value:.15g}%"
        if shown.padded_digits:
            return f"{value:0{shown.padded_digits}.0f}"
    return "" if value is None else str(value)


@cache
def _parse_format(code: str, percent_formats: str) -> NumberFormat:
    """Read a format such as `0.0%_);(0.0%)`. Only a bare % scales: a quoted one is just text."""
    literals = "".join(LITERAL.findall(code))
    symbols = LITERAL.sub("", code)
    positive = symbols.partition(";")[0].strip()
    return NumberFormat(
        percent_factor=100 if re.match(percent_formats, code) else 1 if "%" in literals else None,
        padded_digits=len(positive) if re.fullmatch("00+", positive) and not literals else None,
    )


def _require_computed_formulas(book: Any, page: Page, layout: Layout, path: Path) -> None:
    """Refuse formulas in a used column that no spreadsheet has calculated.

    Libraries that write formulas store no result for them or, as XlsxWriter does, a zero.
    """
    from openpyxl.utils import coordinate_to_tuple

    results = dict(_formula_results(book[page.title]))
    is_all_zero = book.calculation and book.calculation.calcId == LIBRARIES_CALCULATION_ID
    is_all_zero = is_all_zero and set(results.values()) == {"0"}
    names = [*map(key, page.top[page.at])]
    names = names if layout.header else [str(index + 1) for index in range(len(names))]
    for address in (at for at, result in results.items() if result is None or is_all_zero):
        row, column = coordinate_to_tuple(address)
        name = names[column - 1] if column <= len(names) else ""
        require(
            row <= page.at + layout.header or not name or not _is_used(name, layout),
            f"The formula in cell {address} of {path} has never been calculated, so the column "
            f"'{name}' lacks its values. Open the file in Excel or LibreOffice, recalculate it "
            f"and save it{', or list the column in --data.ignore' * layout.is_private}.",
        )


def _formula_results(worksheet: Any) -> Iterator[tuple[str, str | None]]:
    """Yield each formula's address and stored result. openpyxl shows only one or the other."""
    from openpyxl.xml.functions import iterparse

    with worksheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == f"{XML}c" and element.find(f"{XML}f") is not None:
                result = element.findtext(f"{XML}v")
                is_text = element.get("t") in ("str", "inlineStr")  # A text may well be empty.
                yield element.get("r", "A1"), result or ("" if is_text else None)
            elif element.tag == f"{XML}row":
                element.clear()


def _is_used(name: str, layout: Layout) -> bool:
    if layout.is_new_input and name in layout.names("label"):
        return False
    if layout.features or layout.expected or not layout.is_private:
        return name in layout.marks
    return name not in map(key, layout.ignore or ())
