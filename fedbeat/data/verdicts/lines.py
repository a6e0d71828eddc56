"""The file of a review, read line by line."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.source import Source, name_of
from fedbeat.errors import UserError, require

COLUMNS = (
    "row", "client", "label", "suggested", "score", "corrected", "fingerprint",
    "chance", "draw", "given", "impossible",
)  # fmt: skip
DROP = "drop"


@dataclass(frozen=True)
class Line:
    """One line of a review. `where` names it in messages."""

    where: str
    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        """Return a cell or "", without the apostrophe that keeps it from being a formula."""
        return name_of(self.cells.get(column, "").removeprefix("'"))

    def find(self, column: str, names: Container[str]) -> str | None:
        """Return the name that a cell holds, or None. A name may start with an apostrophe."""
        raw_cell = name_of(self.cells.get(column, ""))
        return next((name for name in (raw_cell, self[column]) if name in names), None)

    def position(self, source: Source) -> int | None:
        """Return the number under `row`, if the source has such a row."""
        cell = self["row"]
        return int(cell) if cell.isdecimal() and int(cell) < len(source) else None


def read_lines(path: Path, source: Source) -> list[Line]:
    """Read a file in any of the formats for tables, with the columns that concern this source."""
    require(path.is_file(), f"There is no file {path}.")
    try:
        sheet = read_sheet(path, Layout(features=["row", "corrected", "fingerprint"]))
    except UserError as error:
        if isinstance(error.__cause__, UnicodeDecodeError):
            raise UserError(
                f"{path} is not UTF-8. Excel's plain 'CSV' is in a legacy encoding, such as "
                "Windows-1252. Save it as 'CSV UTF-8', or as .xlsx."
            ) from error
        raise
    require(
        sheet.columns.keys() & {"corrected", "label"},
        f"{path} needs the column corrected, as `fedbeat audit` writes it.",
    )
    sheet.require_unrepeated(COLUMNS)
    names = sheet.columns.keys() & {*COLUMNS, *source.keys}
    columns = {name: sheet.strings(name).to_pylist() for name in names}
    lines = (
        Line(sheet.where(index), {name: cells[index] for name, cells in columns.items()})
        for index in range(len(sheet))
    )
    # A reviewer's note or a row of totals says nothing about a label.
    return [line for line in lines if line["corrected"] or line["label"] or line["fingerprint"]]
