"""Sheets with the same columns, as one table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedbeat.data.readers.layout import key
from fedbeat.data.readers.tables.sheet import Sheet, as_objects, place
from fedbeat.errors import require


@dataclass(frozen=True)
class Table:
    """Several files' rows, one after another."""

    sheets: Sequence[Sheet]

    def __post_init__(self) -> None:
        first = self.sheets[0]
        for sheet in self.sheets:
            odd = sorted(sheet.columns.keys() ^ first.columns.keys())
            require(not odd, f"Only one of {first.path} and {sheet.path} has the columns {odd}.")

    def __len__(self) -> int:
        return sum(map(len, self.sheets))

    @cached_property
    def names(self) -> list[str]:
        return list(self.sheets[0].columns)

    def is_nested(self, name: str) -> bool:
        kind = self.sheets[0].columns[name].type
        return kind.num_fields > 0 or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def written(self, name: str) -> pa.ChunkedArray:
        require(not self.is_nested(name), f"The column '{name}' needs one value in each row.")
        chunks = (chunk for sheet in self.sheets for chunk in sheet.written(name).chunks)
        return pa.chunked_array([chunk.cast(pa.large_string()) for chunk in chunks])

    def texts(self, name: str) -> np.ndarray:
        return as_objects(self.written(name))

    @cached_property
    def where(self) -> Callable[[int], str]:
        """Says where a row stands. It holds no cell, so keeping it does not keep the table."""
        starts = np.cumsum([0, *map(len, self.sheets)])
        files = [(sheet.path, sheet.lines) for sheet in self.sheets]

        def where(row: int) -> str:
            index = int(np.searchsorted(starts, row, "right")) - 1
            return place(*files[index], int(row - starts[index]))

        return where

    def named(self, names: Sequence[str]) -> list[str]:
        """These columns, with the parts of one that held lists or objects in its place."""
        found = [
            [name] if name in self.sheets[0].columns else self._parts(name) or [name]
            for name in map(key, names)
        ]
        return list(dict.fromkeys(part for parts in found for part in parts))

    def require(self, names: Sequence[str], wanted_by: str) -> None:
        missing = [name for name in self.named(names) if name not in self.sheets[0].columns]
        require(
            not missing,
            f"{self.sheets[0].path} has no column {missing}, which {wanted_by}. It has: "
            f"{', '.join(self.names)[:2000]}.",
        )

    def _parts(self, name: str) -> list[str]:
        return [each for each in self.names if each.startswith((f"{name}.", f"{name}["))]
