"""A table from one file, with its cells still as they were written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.layout import key
from fedbeat.errors import UserError, require

TITLE_LINES = 20
CHUNK = 8192
# What pandas and R call a column that had no name.
UNNAMED = re.compile(r"(unnamed: ?\d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+)?")
# Cells that stand for a missing number. As a class or a category, each is a name like any other.
GAPS = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "?", "-", "--", "."])
# By decimal mark: the marks between thousands, and a number's pattern.
_THOUSANDS = {".": "[, '’\u00a0\u202f]", ",": "[. '’\u00a0\u202f]"}
_NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}({between}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"
    for mark, between in _THOUSANDS.items()
}


@dataclass(frozen=True)
class Sheet:
    """Columns by their lower-case names.

    Args:
        lines: Each row's line in the file, where the format has lines.
        decimal: The decimal mark to assume if the numbers themselves leave it open.
        notices: What was left out.
        class_names: By column, the names of labels that are stored as numbers.
        doubts_points: Whether it comes from where 1.250 may be more than a thousand.
        is_typed: Whether its numbers were stored as such, and so are written with a point.
    """

    path: Path
    columns: Mapping[str, pa.ChunkedArray]
    lines: Sequence[int] = ()
    decimal: str | None = None
    notices: tuple[str, ...] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    doubts_points: bool = False
    is_typed: bool = False

    @classmethod
    def of_rows(
        cls,
        path: Path,
        header: Sequence[str],
        rows: Iterable[tuple[int, Sequence[str]]],
        keep_empty: bool = False,
    ) -> "Sheet":
        """From each row's line and cells. Empty rows do not count."""
        lines: list[int] = []
        chunks: list[list[pa.Array]] = [[] for _ in header]
        filled = ((line, row) for line, row in rows if keep_empty or "".join(row).strip())
        while batch := list(islice(filled, CHUNK)):
            for line, row in batch:
                if len(row) < len(header) or "".join(row[len(header) :]).strip():
                    counts = f"{len(row)} cells under {len(header)} columns"
                    raise UserError(f"Line {line} of {path}: {counts}.")
                lines.append(line)
            for index, own in enumerate(chunks):
                own.append(pa.array([row[index] for _, row in batch], pa.large_string()))
        columns = [pa.chunked_array(own, pa.large_string()) for own in chunks]
        return cls.of_columns(path, header, columns, lines)

    @classmethod
    def of_columns(
        cls,
        path: Path,
        header: Sequence[str],
        columns: Sequence[pa.ChunkedArray],
        lines: Sequence[int] = (),
    ) -> "Sheet":
        require(columns and len(columns[0]), f"{path} has no rows.")
        named: dict[str, pa.ChunkedArray] = {}
        notices = []
        for number, (name, column) in enumerate(zip(map(key, header), columns, strict=True), 1):
            if not UNNAMED.fullmatch(name):
                require(name not in named, f"{path} has more than one column named '{name}'.")
                named[name] = column
            elif any(column.to_pylist()):
                notices.append(f"Column {number} of {path} has no name, like an index: dropped.")
        require(named, f"{path} has no named column.")
        return cls(path, named, lines, notices=tuple(notices))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, row: int) -> str:
        return (
            f"line {self.lines[row]} of {self.path}" if self.lines else f"row {row} of {self.path}"
        )

    def texts(self, name: str) -> np.ndarray:
        """The cells as strings in an object array. An empty one is ""."""
        column = self.columns[name]
        if pa.types.is_boolean(column.type):
            column = pc.utf8_capitalize(column.cast(pa.string()))  # As Python and pandas write it.
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        return column.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False)

    def numbers(self, name: str, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The cells as float64, NaN where there is no number, and which of those are no gap."""
        column = self.columns[name]
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column.cast(pa.float64(), safe=False).to_numpy(), np.zeros(len(self), bool)
        cells = self._plain(name)
        mark = self._own_mark(cells) or self._common_mark or self.decimal
        if self.is_typed and not pc.any(pc.match_substring(cells, ",")).as_py():
            mark = "."
        else:
            mark = decimal or mark
        if mark is None:
            doubtful = pc.match_substring_regex(cells, "[,.]" if self.doubts_points else ",")
            if (row := pc.index(pc.and_(_fits(cells, "."), doubtful), True).as_py()) >= 0:
                raise UserError(
                    f"'{cells[row]}' in column '{name}', {self.where(row)}, may have a decimal "
                    "mark or one between thousands. Give the decimal mark with --data.decimal."
                )
        fits = _fits(cells, mark or ".")
        digits = pc.replace_substring_regex(cells, _THOUSANDS[mark or "."] + r"|^\+", "")
        values = pc.if_else(fits, pc.replace_substring(digits, ",", "."), None).cast(pa.float64())
        return values.to_numpy(), ~pc.or_(fits, pc.is_in(cells, GAPS)).to_numpy()

    def _plain(self, name: str) -> pa.ChunkedArray:
        cells = self.columns[name].cast(pa.large_string()).fill_null("")
        return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")

    @staticmethod
    def _own_mark(cells: pa.ChunkedArray) -> str | None:
        """The mark under which more of the cells are numbers."""
        points, commas = (pc.sum(_fits(cells, mark)).as_py() for mark in ".,")
        return None if points == commas else "." if points > commas else ","

    @cached_property
    def _common_mark(self) -> str | None:
        written = [n for n, column in self.columns.items() if pa.types.is_large_string(column.type)]
        marks = {self._own_mark(self._plain(name)) for name in written} - {None}
        return marks.pop() if len(marks) == 1 else None


def header_position(rows: Sequence[Sequence[str]], marks: set[str]) -> int:
    """The first row with the most known names or, if none has any, with more than one cell."""
    cells = [set(map(key, row)) - {""} for row in rows]
    return max(range(len(rows)), key=lambda at: (len(cells[at] & marks), min(len(cells[at]), 2)))


def _fits(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, _NUMBER[mark])
