"""A table from one file, with its cells still as they were written."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.limits import check_column_count, check_table_size
from fedbeat.errors import UserError, require

CELLS_PER_BATCH = 2**18
# What pandas and R call a column that had no name.
UNNAMED = re.compile(r"(unnamed: ?\d+(\.\d+|_level_\d+)?|__index_level_\d+__|\.\.\.\d+)?")


@dataclass(frozen=True)
class Sheet:
    """The columns of one file, by their lower-case names.

    Args:
        lines: Each row's line in the file, where the format has lines.
        decimal: The decimal mark to assume if the numbers themselves leave it open.
        notices: Sentences about what was left out.
        class_names: By column, the names of labels that are stored as numbers.
        may_group_with_points: Whether a point may separate thousands, as in German exports.
        is_typed: Whether numbers were stored as numbers, and so have a decimal point.
        ignored: Columns that are known to be no features.
        repeated: The names that several columns had. The first of those has kept the name.
        spellings: Each column's name as the file writes it, where that is not its name here.
    """

    path: Path
    columns: Mapping[str, pa.ChunkedArray]
    lines: Sequence[int] | np.ndarray = ()
    decimal: str | None = None
    notices: tuple[str, ...] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    may_group_with_points: bool = False
    is_typed: bool = False
    ignored: tuple[str, ...] = ()
    repeated: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_rows(
        cls,
        path: Path,
        header: Sequence[str],
        rows: Iterable[tuple[int, Sequence[str]]],
        keep_empty: bool = False,
    ) -> "Sheet":
        """Build a sheet from each row's line number and cells."""
        check_column_count(path, len(header))
        lines: list[int] = []
        chunks: list[list[pa.Array]] = [[] for _ in header]
        kept_rows = ((line, row) for line, row in rows if keep_empty or "".join(row).strip())
        while batch := list(islice(kept_rows, CELLS_PER_BATCH // max(len(header), 1))):
            for line, row in batch:
                if len(row) < len(header) or "".join(row[len(header) :]).strip():
                    counts = f"{len(row)} cells under {len(header)} columns"
                    raise UserError(f"Line {line} of {path}: {counts}.")
                lines.append(line)
            check_table_size(path, len(lines), len(header))
            for index, column_chunks in enumerate(chunks):
                column_chunks.append(pa.array([row[index] for _, row in batch], pa.large_string()))
        columns = [pa.chunked_array(column_chunks, pa.large_string()) for column_chunks in chunks]
        return cls.of_columns(path, header, columns, lines)

    @classmethod
    def of_columns(
        cls,
        path: Path,
        header: Sequence[str],
        columns: Sequence[pa.ChunkedArray],
        lines: Sequence[int] | np.ndarray = (),
    ) -> "Sheet":
        """Build a sheet from the columns that have names. A repeated name is numbered."""
        require(columns and len(columns[0]), f"{path} has no rows.")
        by_name: dict[str, pa.ChunkedArray] = {}
        names, notices, repeated = list(map(normalize_name, header)), [], []
        taken, copies = set(names), defaultdict[str, Iterator[int]](lambda: count(1))
        for number, (name, column) in enumerate(zip(names, columns, strict=True), 1):
            if name in by_name:
                numbered = (f"{name}.{copy}" for copy in copies[name])  # As pandas names them.
                new_name = next(other for other in numbered if other not in taken)
                taken.add(new_name)
                by_name[new_name] = column
                repeated.append(name)
                notices.append(
                    f"Column {number} of {path} is '{name}' again: read as '{new_name}'."
                )
            elif not UNNAMED.fullmatch(name):
                by_name[name] = column
            elif column.null_count < len(column) and not _is_blank(column):
                notices.append(f"Column {number} of {path} has no name, like an index: dropped.")
        require(by_name, f"{path} has no named column.")
        written = dict(zip(names[::-1], header[::-1], strict=True))  # The first of equal names.
        spellings = {name: cell for name, cell in written.items() if cell != name}
        sheet = cls(path, by_name, lines, notices=tuple(notices), repeated=tuple(repeated))
        return replace(sheet, spellings=spellings)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def where(self, row: int) -> str:
        return describe_row(self.path, self.lines, row)

    def require_unrepeated(self, names: Iterable[str]) -> None:
        """Refuse a file that leaves open which column is meant by one of these names."""
        for name in set(self.repeated).intersection(names):
            raise UserError(f"{self.path} has more than one column named '{name}'. Rename one.")

    def strings(self, name: str) -> pa.ChunkedArray:
        """Return a column's cells as strings, with "" for a gap."""
        column = self.columns[name]
        if pa.types.is_boolean(column.type):
            column = pc.utf8_capitalize(column.cast(pa.string()))  # As Python and pandas write it.
        elif pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        column = column if is_text(column) else column.cast(pa.large_string())
        return column.fill_null("") if column.null_count else column

    def with_cells(self, cells: Mapping[str, str]) -> "Sheet":
        """Return the sheet with further columns, each of which has one cell in all rows."""
        added = {
            name: pa.chunked_array([pa.repeat(pa.scalar(cell, pa.large_string()), len(self))])
            for name, cell in cells.items()
            if name not in self.columns
        }
        return replace(self, columns={**self.columns, **added})

    def without_empty_rows(self) -> "Sheet":
        empty_rows = np.arange(len(self))
        for column in self.columns.values():
            if len(empty_rows):
                cells = column if len(empty_rows) == len(self) else column.take(empty_rows)
                empty_rows = empty_rows[pc.equal(pc.utf8_trim_whitespace(cells), "").to_numpy()]
        if not len(empty_rows):
            return self
        require(len(empty_rows) < len(self), f"{self.path} has no rows.")
        kept_rows = np.delete(np.arange(len(self)), empty_rows)
        columns = {name: column.take(kept_rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=np.asarray(self.lines)[kept_rows])


def describe_row(path: Path, lines: Sequence[int] | np.ndarray, row: int) -> str:
    return f"line {lines[row]} of {path}" if len(lines) else f"row {row} of {path}"


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def is_numeric(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _is_blank(column: pa.ChunkedArray) -> bool:
    return is_text(column) and column.unique().to_pylist() == [""]
