"""The worksheet of an Excel file that holds the data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.limits import require_modest_archive
from fedbeat.data.readers.tables.sheet import TITLE_LINES, Sheet, header_position
from fedbeat.errors import require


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
        return layout.edition > 1 and is_topmost and known > 0, known


def read_excel(path: Path, layout: Layout) -> Sheet:
    from openpyxl import load_workbook

    require_modest_archive(path)
    book = load_workbook(path, read_only=True, data_only=True)
    pages = []
    for each in book.worksheets:
        each.reset_dimensions()  # Some programs record them wrongly.
        rows = ([_seen(cell, layout.edition) for cell in row] for row in each.iter_rows())
        if any(map(any, top := list(islice(rows, TITLE_LINES)))):
            pages.append(Page(each.title, top, rows, header_position(top, layout.marks)))
    page = _chosen(pages, path, layout)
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
        len(best) == 1 or layout.edition == 1,
        f"Several worksheets of {path} may hold the data: {titles}. Name one with --data.sheet.",
    )
    return best[0]


def _seen(cell: Any, edition: int) -> str:
    """Excel stores 12.5% as 0.125, and the code 01067 as 1067 with a format."""
    value = cell.value
    if edition > 1 and type(value) in (int, float):
        form = cell.number_format or ""
        if form.endswith("%"):
            return f"{100 * value:.15g}%"
        if len(form) > 1 and not form.strip("0"):
            return f"{value:0{len(form)}.0f}"
    return "" if value is None else str(value)
