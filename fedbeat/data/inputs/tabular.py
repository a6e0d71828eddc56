"""The rows of a table as vectors: a slot for each number, and one for each category."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.inputs.batches import Kind
from fedbeat.errors import require

# A column keeps this many of its commonest categories. Any other counts as a gap.
MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Column:
    """A feature. It is a number if `categories` is None."""

    name: str
    categories: Sequence[str] | None = None

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


@dataclass(frozen=True)
class Records:
    """`values`, float32 [N, columns], holds numbers and categories' positions. NaN is a gap."""

    columns: Sequence[Column]
    values: np.ndarray
    kind: Kind = "vector"

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Tensor) -> Tensor:
        """A missing number stays NaN. A missing category leaves all of its slots at zero."""
        column, category = self._slots
        values = torch.from_numpy(self.values).index_select(0, rows)[:, column]
        return torch.where(category < 0, values, values == category)

    def laid_out_as(self, columns: Sequence[Column]) -> "Records":
        """The same rows with these columns, whose categories may be other ones."""
        position = {column.name: index for index, column in enumerate(self.columns)}
        values = self.values[:, [position[column.name] for column in columns]]
        for index, column in enumerate(columns):
            if column.categories is not None:
                new = {name: code for code, name in enumerate(column.categories)}
                old = self.columns[position[column.name]].categories or ()
                codes = np.array([*(new.get(name, np.nan) for name in old), np.nan])
                values[:, index] = codes[np.nan_to_num(values[:, index], nan=-1).astype(int)]
        return Records(columns, values)

    def account(self, rows: Tensor) -> dict[str, Any]:
        """By column, the count of each category, or the count, mean and variance of its numbers."""
        accounts: dict[str, Any] = {}
        for column, values in zip(self.columns, self.values[rows.numpy()].T, strict=True):
            known = values[~np.isnan(values)].astype(np.float64)
            if column.categories is not None:
                counts = Counter(column.categories[int(code)] for code in known)
                accounts[column.name] = dict(_commonest(counts))
            else:
                moments = [known.mean(), known.var()] if len(known) else [0, 0]
                accounts[column.name] = [len(known), *map(float, moments)]
        return accounts

    def written(self, row: int) -> str:
        cells = (
            (column.name, column.categories[int(value)] if column.categories else f"{value:g}")
            for column, value in zip(self.columns, self.values[row], strict=True)
            if not np.isnan(value)
        )
        return ", ".join(f"{name}: {cell}" for name, cell in cells)

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        """Each slot's column, and its category or -1."""
        slots = [
            (index, category)
            for index, column in enumerate(self.columns)
            for category in ([-1] if column.categories is None else range(column.width))
        ]
        column, category = torch.tensor(slots).T
        return column, category


def agreed_columns(accounts: Mapping[str, Mapping[str, Any]]) -> list[Column]:
    """The features, in the first client's order, from each client's `Records.account`."""
    (reference, first), columns = next(iter(accounts.items())), []
    for client, own in accounts.items():
        odd = sorted(
            name for name in {*first, *own} if type(own.get(name)) is not type(first.get(name))
        )
        require(
            not odd,
            f"Clients {client} and {reference} disagree on the columns {odd}: one lacks them, or "
            "has text where the other has numbers. Set --data.features or --data.categorical.",
        )
    for name, account in first.items():
        if isinstance(account, dict):
            counts = sum((Counter(own[name]) for own in accounts.values()), Counter[str]())
            columns.append(Column(name, sorted(dict(_commonest(counts)))))
        else:
            columns.append(Column(name))
    return columns


def _commonest(counts: Counter[str]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda each: (-each[1], each[0]))[:MOST_CATEGORIES]
