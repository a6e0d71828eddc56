"""The terms of a regression, and how they follow from a table's columns.

A row is first expanded into *cells*: a 1, then for each column its centred and scaled number, or a
flag for each of its categories and one for any other. Each term is a linear function of the cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedbeat.data.description.small_counts import MIN_COUNT, is_small
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.schema import Schema

OTHER = "(other)"
FEW = f"fewer than {MIN_COUNT} rows or groups"


class Feature(NamedTuple):
    """A column, with its centre, its spread and the positions of its cells."""

    column: Column
    centre: float
    spread: float
    cells: range


class Term(NamedTuple):
    """An input of the regression: `(value - centre) / spread`, which is `cells @ weights`."""

    name: str
    weights: np.ndarray
    centre: float = 0.0
    spread: float = 1.0


def features_of(schema: Schema) -> Iterator[Feature]:
    """Yield a table's columns. The entries of a vector are named x0, x1 and so on."""
    scaling = enumerate(zip(schema.mean, schema.deviation, strict=True))
    start = 1
    for column, centre, spread in schema.scales or [(Column(f"x{i}"), *at) for i, at in scaling]:
        end = start + column.width + (column.categories is not None)
        yield Feature(column, centre, spread, range(start, end))
        start = end


def expand_rows(schema: Schema, records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' cells, [N, cells], with gaps filled in, and the gaps, [N, columns]."""
    cells, gaps = [np.ones((len(records), 1))], []
    for column, centre, spread, _ in features_of(schema):
        as_read, values = records.column(column.name)
        gaps.append(np.isnan(values))
        if column.categories is None:
            cells.append(np.nan_to_num((values[:, None] + (as_read.origin - centre)) / spread))
        else:
            listed = replace(column, fallback=None).positions_of(as_read, values)
            codes = np.where(gaps[-1], column.positions_of(as_read, values), listed)
            cells.append(np.nan_to_num(codes, nan=column.width)[:, None] == range(column.width + 1))
    return np.hstack(cells), np.column_stack(gaps)


def linear_layer(schema: Schema, cell_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn weights on cells, [cells, W], into the weight and the bias for prepared inputs."""
    bias, weights = cell_weights[0].copy(), []
    for column, _, _, cells in features_of(schema):
        other = 0 if column.categories is None else cell_weights[cells[-1]]  # It has no input.
        bias += other
        weights.append(cell_weights[cells[: column.width]] - other)
    weight = np.vstack(weights)
    return np.pad(weight, ((0, schema.shape[0] - len(weight)), (0, 0))).T, bias


@dataclass
class Design:
    """The terms, and what a reader must be told about them.

    Args:
        rare_cells: The categories too rare even for a shared level. Their rows must be left out.
    """

    terms: list[Term] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    pooled: list[str] = field(default_factory=list)
    rare_cells: list[int] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)

    @classmethod
    def choose(cls, schema: Schema, holders: np.ndarray, is_grouped: bool) -> "Design":
        """Apply the small-count rule again, to the rows that are used. The intercept comes first.

        Args:
            holders: For each cell, how many of those rows, or groups, have it other than 0.
        """
        features, unit = list(features_of(schema)), np.eye(len(holders))
        is_taken = any(feature.column.name == "intercept" for feature in features)
        design = cls([Term("(intercept)" if is_taken else "intercept", unit[0])])
        design.withheld += schema.withheld
        for column, centre, spread, cells in features:
            counts = holders[cells]
            if column.categories is not None and counts.max() >= MIN_COUNT:
                design._add_levels(column, np.array(cells), counts, unit, is_grouped)
            elif column.categories or (is_small(counts[0]) and holders[0] - counts[0] >= MIN_COUNT):
                design.withheld.append(column.name)
            else:
                design.terms.append(Term(column.name, unit[cells[0]], centre, spread))
        return design

    def _add_levels(
        self, column: Column, cells: np.ndarray, counts: np.ndarray, unit: np.ndarray, grouped: bool
    ) -> None:
        """Add a term for each level but the first. Rare ones share a level, if that reaches ten."""
        names, levels = [*(column.categories or ()), OTHER], np.arange(len(counts))
        is_rare = (counts < MIN_COUNT) | (levels == levels[-1])
        levels[is_rare] = levels[-1]
        # One group may hold several rare categories, so counts of groups do not add up.
        pool_size = counts[is_rare].max() if grouped else counts[is_rare].sum()
        if is_small(pool_size):
            self.rare_cells += cells[is_rare & (counts > 0)].tolist()
        elif pool_size:
            self.pooled.append(f"{column.name}={OTHER}")
        reference, *others = np.unique(levels[counts > 0])
        self.references.append(f"{column.name}={names[reference]}")
        for level in others:
            share = counts[levels == level].sum() / counts.sum()
            weights = unit[cells[levels == level]].sum(0) - share * unit[0]
            self.terms.append(Term(f"{column.name}={names[level]}", weights, share))

    def terms_for(self, has_intercept: bool) -> list[Term]:
        """Return the terms of a family with or without an intercept."""
        return self.terms if has_intercept else self.terms[1:]

    @property
    def notes(self) -> list[str]:
        """Sentences on the reference levels, and on what the small-count rule has changed."""
        lists = {
            "The reference levels are": self.references,
            f"Categories that {FEW} hold are pooled into": self.pooled,
            f"These columns would single out {FEW}, and are left out:": self.withheld,
        }
        return [f"{start} {', '.join(names)}." for start, names in lists.items() if names]
