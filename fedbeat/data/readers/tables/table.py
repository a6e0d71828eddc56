"""From sheets with the same columns to texts, images or features, with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedbeat.data.readers.layout import key
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import listed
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

    @cached_property
    def names(self) -> list[str]:
        return list(self.sheets[0].columns)

    def is_nested(self, name: str) -> bool:
        kind = self.sheets[0].columns[name].type
        return kind.num_fields > 0 or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def texts(self, name: str) -> np.ndarray:
        require(not self.is_nested(name), f"The column '{name}' needs one value in each row.")
        return np.concatenate([sheet.texts(name) for sheet in self.sheets])

    def numbers(self, name: str, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
        values, odd = zip(*(sheet.numbers(name, decimal) for sheet in self.sheets), strict=True)
        return np.concatenate(values), np.concatenate(odd)

    def where(self, row: int) -> str:
        index = int(np.searchsorted(self._starts, row, "right")) - 1
        return self.sheets[index].where(row - self._starts[index])

    def require(self, names: Sequence[str], wanted_by: str) -> None:
        missing = [name for name in map(key, names) if name not in self.sheets[0].columns]
        require(
            not missing,
            f"{self.sheets[0].path} has no column {missing}, which {wanted_by}. It has: "
            f"{listed(self.names, len(self.names))}.",
        )

    @cached_property
    def _starts(self) -> list[int]:
        return np.cumsum([0, *map(len, self.sheets)]).tolist()
