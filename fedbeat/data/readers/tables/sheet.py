"""A table from one file, with its cells still as they were written."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.layout import key
from fedbeat.data.readers.limits import require_modest_table
from fedbeat.data.source import distinct_of
from fedbeat.errors import UserError, require

TITLE_LINES = 20
CELLS_AT_ONCE = 2**18
# What pandas and R call a column that had no name.
UNNAMED = re.compile(r"(unnamed: ?\d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+)?")


@dataclass(frozen=True)
class Sheet:
    """Columns by their lower-case names.

    Args:
        lines: Each row's line in the file, where the format has lines.
        decimal: The decimal mark to assume if the numbers themselves leave it open.
        notices: What was left out.
        class_names: By column, the names of labels that are stored as numbers.
        doubts_points: True if the file may use a point between thousands, as German exports do.
        is_typed: True if its numbers were stored as numbers, and so are written with a point.
        ignored: Columns that are known to be no features.
    """

    path: Path
    columns: Mapping[str, pa.ChunkedArray]
    lines: Sequence[int] | np.ndarray = ()
    decimal: str | None = None
    notices: tuple[str, ...] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    doubts_points: bool = False
    is_typed: bool = False
    ignored: tuple[str, ...] = ()

    @classmethod
    def of_rows(
        cls,
        path: Path,
        header: Sequence[str],
        rows: Iterable[tuple[int, Sequence[str]]],
        keep_empty: bool = False,
    ) -> "Sheet":
        """From each row's line and cells. Empty rows do not count."""
        require_modest_table(path, 0, len(header))
        lines: list[int] = []
        chunks: list[list[pa.Array]] = [[] for _ in header]
        filled = ((line, row) for line, row in rows if keep_empty or "".join(row).strip())
        while batch := list(islice(filled, CELLS_AT_ONCE // max(len(header), 1))):
            for line, row in batch:
                if len(row) < len(header) or "".join(row[len(header) :]).strip():
                    counts = f"{len(row)} cells under {len(header)} columns"
                    raise UserError(f"Line {line} of {path}: {counts}.")
                lines.append(line)
            require_modest_table(path, len(lines), len(header))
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
        lines: Sequence[int] | np.ndarray = (),
    ) -> "Sheet":
        require(columns and len(columns[0]), f"{path} has no rows.")
        named: dict[str, pa.ChunkedArray] = {}
        notices = []
        for number, (name, column) in enumerate(zip(map(key, header), columns, strict=True), 1):
            if not UNNAMED.fullmatch(name):
                require(name not in named, f"{path} has more than one column named '{name}'.")
                named[name] = column
            elif column.null_count < len(column) and not _is_blank(column):
                notices.append(f"Column {number} of {path} has no name, like an index: dropped.")
        require(named, f"{path} has no named column.")
        return cls(path, named, lines, notices=tuple(notices))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, row: int) -> str:
        return place(self.path, self.lines, row)

    def written(self, name: str) -> pa.ChunkedArray:
        """The cells as strings. An empty one is ""."""
        column = self.columns[name]
        if pa.types.is_boolean(column.type):
            column = pc.utf8_capitalize(column.cast(pa.string()))  # As Python and pandas write it.
        elif pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        column = column if is_text(column) else column.cast(pa.large_string())
        return column.fill_null("") if column.null_count else column

    def texts(self, name: str) -> np.ndarray:
        """The same in an object array."""
        return as_objects(self.written(name))

    def with_cells(self, cells: Mapping[str, str]) -> "Sheet":
        """Return the sheet with further columns, each of which has one cell in all rows."""
        added = {
            name: pa.chunked_array([pa.repeat(pa.scalar(cell, pa.large_string()), len(self))])
            for name, cell in cells.items()
            if name not in self.columns
        }
        return replace(self, columns={**self.columns, **added})

    def without_empty_rows(self) -> "Sheet":
        empty = np.arange(len(self))
        for column in self.columns.values():
            if len(empty):
                cells = column if len(empty) == len(self) else column.take(empty)
                empty = empty[pc.equal(pc.utf8_trim_whitespace(cells), "").to_numpy()]
        if not len(empty):
            return self
        require(len(empty) < len(self), f"{self.path} has no rows.")
        kept = np.delete(np.arange(len(self)), empty)
        columns = {name: column.take(kept) for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=np.asarray(self.lines)[kept])


def place(path: Path, lines: Sequence[int] | np.ndarray, row: int) -> str:
    return f"line {lines[row]} of {path}" if len(lines) else f"row {row} of {path}"


def as_objects(cells: pa.ChunkedArray) -> np.ndarray:
    """Equal cells share one Python string."""
    distinct, codes = distinct_of(cells)
    return distinct.to_numpy(zero_copy_only=False)[codes]


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _is_blank(column: pa.ChunkedArray) -> bool:
    return is_text(column) and column.unique().to_pylist() == [""]


def header_position(rows: Sequence[Sequence[str]], marks: set[str]) -> int:
    """The first row with the most known names or, if none has any, with more than one cell."""
    cells = [set(map(key, row)) - {""} for row in rows]
    return max(range(len(rows)), key=lambda at: (len(cells[at] & marks), min(len(cells[at]), 2)))
