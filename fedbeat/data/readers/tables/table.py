"""Sheets with the same columns, as one table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.tables.sheet import Sheet, describe_row
from fedbeat.data.source import distinct_of
from fedbeat.errors import require


@dataclass(frozen=True)
class Table:
    """Several files' rows, one after another."""

    sheets: Sequence[Sheet]

    def __post_init__(self) -> None:
        first = self.sheets[0]
        for sheet in self.sheets:
            unshared = sorted(sheet.columns.keys() ^ first.columns.keys())
            require(
                not unshared,
                f"Only one of {first.path} and {sheet.path} has the columns {unshared}.",
            )

    def __len__(self) -> int:
        return sum(map(len, self.sheets))

    @cached_property
    def names(self) -> list[str]:
        return list(self.sheets[0].columns)

    def is_nested(self, name: str) -> bool:
        """Return whether a column holds lists, objects or bytes."""
        dtype = self.sheets[0].columns[name].type
        return dtype.num_fields > 0 or pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype)

    def strings(self, name: str) -> pa.ChunkedArray:
        """Return a column's cells as strings, with "" for a gap."""
        require(not self.is_nested(name), f"The column '{name}' needs one value in each row.")
        chunks = (chunk for sheet in self.sheets for chunk in sheet.strings(name).chunks)
        return pa.chunked_array([chunk.cast(pa.large_string()) for chunk in chunks])

    def texts(self, name: str) -> np.ndarray:
        """Return the cells as an object array [rows], in which equal cells share one string."""
        distinct, codes = distinct_of(self.strings(name))
        return distinct.to_numpy(zero_copy_only=False)[codes]

    @cached_property
    def where(self) -> Callable[[int], str]:
        """A function that names a row's file and line. It keeps no cell in memory."""
        starts = np.cumsum([0, *map(len, self.sheets)])
        files = [(sheet.path, sheet.lines) for sheet in self.sheets]

        def where(row: int) -> str:
            index = int(np.searchsorted(starts, row, "right")) - 1
            return describe_row(*files[index], int(row - starts[index]))

        return where

    def expand_names(self, names: Sequence[str]) -> list[str]:
        """Normalise names, and replace that of a flattened column by the names of its parts."""
        expanded = []
        for name in map(normalize_name, names):
            expanded += [name] if name in self.sheets[0].columns else self._parts(name) or [name]
        return list(dict.fromkeys(expanded))

    def require_columns(self, names: Sequence[str], wanted_by: str) -> None:
        """Refuse a table that lacks a column. `wanted_by` completes "…, which …"."""
        missing = [name for name in self.expand_names(names) if name not in self.sheets[0].columns]
        require(
            not missing,
            f"{self.sheets[0].path} has no column {missing}, which {wanted_by}. It has: "
            f"{', '.join(self.names)[:2000]}.",
        )

    def _parts(self, name: str) -> list[str]:
        return [part for part in self.names if part.startswith((f"{name}.", f"{name}["))]
