"""The rows of a table as vectors: a slot for each number, and one for each category."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.inputs.batches import Kind

# A column keeps this many of its commonest categories. Any other counts as a gap.
MAX_CATEGORIES = 1000
# Under differential privacy no name may leave, so a category is one of so many slots, by its hash.
HASHED, HASHED_SLOTS = "hashed", 128
# A category normally matches in any case and spacing. With this detail, only as it is spelt.
EXACT = "exact"
# The detail of a date that some files write with the day first, and others with the month first.
BOTH_ORDERS = "both_orders"
YES = ("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "si", "sí", "sim", "1")
NO = ("no", "n", "false", "f", "nein", "falsch", "non", "faux", "não", "nee", "0")


@dataclass(frozen=True)
class Column:
    """A feature. It is a number if `categories` is None.

    Args:
        type: category or, by how a number is written: number, amount, yes/no, date or time.
        detail: An amount's unit, whether a date has the day or the month first, or how a category
            is matched: `hashed` or `exact`.
        origin: What is subtracted from a number before it is rounded to float32.
        span: Its least and greatest value in training, roughly, and without outliers.
        has_gaps: Whether training saw gaps, so that the network is told where one is.
        fallback: The category that stands for a gap and for any category that is not listed.
    """

    name: str
    categories: Sequence[str] | None = None
    type: str = "number"
    detail: str | None = None
    origin: float = 0.0
    span: Sequence[float] | None = None
    has_gaps: bool = False
    fallback: str | None = None

    def __post_init__(self) -> None:
        if self.categories is not None:
            object.__setattr__(self, "type", "category")

    @classmethod
    def hashed(cls, name: str) -> "Column":
        """Return a column of categories that are hashed into a fixed number of slots."""
        return cls(name, [f"#{slot}" for slot in range(HASHED_SLOTS)], detail=HASHED)

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)

    @staticmethod
    def merge_details(details: Iterable[str | None]) -> str | None:
        """Return the first of several files' details, or that their dates have both orders."""
        given = [detail for detail in details if detail]
        is_mixed = BOTH_ORDERS in given or {"day_first", "month_first"} <= set(given)
        return BOTH_ORDERS if is_mixed else next(iter(given), None)

    def with_span_of(self, values: np.ndarray) -> "Column":
        """Return the column with the exact range of these values. That must not leave a site."""
        if self.categories is not None or np.isnan(values).all():
            return self
        return replace(self, span=[float(np.nanmin(values)), float(np.nanmax(values))])

    def is_like(self, other: "Column") -> bool:
        """Return whether both can be one feature. A number passes for an amount or a yes/no."""
        kinds = {self.type, other.type}
        if kinds == {"amount"}:
            return len({self.detail, other.detail} - {None, ""}) < 2
        return len(kinds) == 1 or kinds in ({"number", "amount"}, {"number", "yes/no"})

    def positions(self, names: Sequence[str]) -> np.ndarray:
        """Return each name's position among the categories, or NaN if it is none of them.

        Case and spacing matter only if they tell two categories apart, or the detail is `exact`.
        """
        categories = self.categories or ()
        normalized = [normalize_category(name) for name in names]
        if self.detail == HASHED:
            return np.array([zlib.crc32(name.encode()) % len(categories) for name in normalized])
        exact = {name: code for code, name in enumerate(categories)}
        loose: dict[str, float] = {}
        if self.detail != EXACT:
            for code, name in enumerate(map(normalize_category, categories)):
                loose[name] = np.nan if name in loose else code
        pairs = zip(names, normalized, strict=True)
        return np.array([exact.get(name, loose.get(key, np.nan)) for name, key in pairs])

    def positions_of(self, other: "Column", codes: np.ndarray) -> np.ndarray:
        """Translate codes, [N], from another column's categories to these. NaN is none."""
        positions = np.append(self.positions(other.categories or ()), np.nan)
        if self.fallback is not None and self.categories:
            positions[np.isnan(positions)] = self.categories.index(self.fallback)
        return positions[np.fmax(codes, -1).astype(int)]

    def format_value(self, value: float) -> str:
        """Format a value for a person to read. Dates are in days since 1970, times in hours."""
        if self.categories:
            return self.categories[int(value)]
        if self.type == "date":
            moment = np.datetime64(round(86_400 * value), "s")
            return str(moment).removesuffix("T00:00:00").replace("T", " ")
        if self.type == "time":
            return "{:02}:{:02}".format(*divmod(round(60 * value), 60))
        if self.type == "yes/no":
            return "yes" if value else "no"
        return f"{value:.{6 if abs(value) < 1e6 else 12}g} {self.detail or ''}".strip()


@dataclass(frozen=True)
class Records:
    """A table's features. `values`, [N, columns], holds numbers, category codes and NaN for gaps.

    Values are float64 as they are read, and float32 from each column's origin once laid out.
    """

    columns: Sequence[Column]
    values: np.ndarray
    kind: Kind = "vector"

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    def __len__(self) -> int:
        return len(self.values)

    def empty_rows(self) -> np.ndarray:
        """Return the rows that have nothing but gaps."""
        rows = np.arange(len(self))
        for values in self.values.T:
            rows = rows[np.isnan(values[rows])]
        return rows

    def take(self, rows: Tensor) -> Tensor:
        """Return [N, slots]. A missing number stays NaN, and a missing category is all zeros."""
        column, category = self.slots
        values = torch.from_numpy(self.values[rows.numpy()]).float()[:, column]
        return torch.where(category < 0, values, values == category)

    def laid_out_as(self, columns: Sequence[Column]) -> "Records":
        """Return the same rows with these columns, whose categories may be other ones."""
        values = np.empty((len(self), len(columns)), np.float32)
        for index, column in enumerate(columns):
            old_column, old_values = self.column(column.name)
            if column.categories is None:
                values[:, index] = old_values + (old_column.origin - column.origin)
            else:
                values[:, index] = column.positions_of(old_column, old_values)
        return Records(columns, values)

    def column(self, name: str) -> tuple[Column, np.ndarray]:
        index = self._positions[name]
        return self.columns[index], self.values[:, index]

    def cells(self, row: int) -> list[str]:
        """Return `name: value` for each of a row's cells that is not a gap."""
        return [
            f"{column.name}: {column.format_value(value + column.origin)}"
            for column, value in zip(self.columns, self.values[row].tolist(), strict=True)
            if not math.isnan(value)
        ]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {column.name: index for index, column in enumerate(self.columns)}

    @cached_property
    def slots(self) -> tuple[Tensor, Tensor]:
        """Each slot's column, and its category or -1."""
        slots = [
            (index, category)
            for index, column in enumerate(self.columns)
            for category in ([-1] if column.categories is None else range(column.width))
        ]
        column, category = torch.tensor(slots).T
        return column, category


def normalize_category(name: str) -> str:
    """Return a category without its case, its spacing and its leading zeros."""
    name = " ".join(normalize("NFKC", name).casefold().split())
    return "yes" if name in YES else "no" if name in NO else name.lstrip("0")
