"""The terms of a regression, and how they follow from a table's columns.

A row is first expanded into *cells*: a 1, then for each column its centred and scaled number, or a
flag for each of its categories and one for any other. Each term is a linear function of the cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedbeat.data.description.small_counts import MIN_COUNT, is_small
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.schema import Schema

OTHER = "(other)"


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


def expand_rows(schema: Schema, records: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows' cells, [N, cells], and their gaps and rare categories, both [N, columns].

    The cells of a gap are filled in as `predict` fills them in.
    """
    cells, gaps, rare = [np.ones((len(records), 1))], [], []
    for column, centre, spread, _ in features_of(schema):
        as_read, values = records.column(column.name)
        gaps.append(np.isnan(values))
        if column.categories is None:
            cells.append(np.nan_to_num((values[:, None] + (as_read.origin - centre)) / spread))
            rare.append(np.zeros(len(values), bool))
        else:
            codes = np.nan_to_num(column.positions_of(as_read, values), nan=column.width)
            cells.append(codes[:, None] == np.arange(column.width + 1))
            listed = Column(column.name, column.categories).positions_of(as_read, values)
            rare.append(np.isnan(listed) & ~gaps[-1])
    return np.hstack(cells), np.column_stack(gaps), np.column_stack(rare)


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
    """The terms, and what a reader must be told about them."""

    terms: list[Term] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    pooled: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)

    @classmethod
    def choose(
        cls, schema: Schema, holders: np.ndarray, has_rare: np.ndarray, is_grouped: bool
    ) -> "Design":
        """Apply the small-count rule again, to the rows without gaps. The intercept comes first.

        Args:
            holders: For each cell, how many of those rows, or groups, have it other than 0.
            has_rare: For each column, whether any has a category that the schema does not list.
        """
        features, unit = list(features_of(schema)), np.eye(len(holders))
        is_taken = any(feature.column.name == "intercept" for feature in features)
        design = cls([Term("(intercept)" if is_taken else "intercept", unit[0])])
        design.withheld += schema.withheld
        for (column, centre, spread, cells), is_rare in zip(features, has_rare, strict=True):
            counts = holders[cells]
            if column.categories is not None and counts.max() >= MIN_COUNT:
                design._add_levels(column, counts, unit[cells], unit[0], is_rare, is_grouped)
            elif column.categories or (is_small(counts[0]) and holders[0] - counts[0] >= MIN_COUNT):
                design.withheld.append(column.name)
            else:
                design.terms.append(Term(column.name, unit[cells[0]], centre, spread))
        return design

    def _add_levels(
        self,
        column: Column,
        counts: np.ndarray,
        flags: np.ndarray,
        constant: np.ndarray,
        has_rare: bool,
        is_grouped: bool,
    ) -> None:
        """Add a term for each level but the first. Rare ones are pooled, or join the commonest."""
        names, levels = [*(column.categories or ()), OTHER], np.arange(len(counts))
        is_rare = (counts < MIN_COUNT) | (levels == levels[-1])
        # One group may hold several rare categories, so counts of groups do not add up.
        pool_size = counts[is_rare].max() if is_grouped else counts[is_rare].sum()
        levels[is_rare] = home = levels[-1] if pool_size >= MIN_COUNT else counts.argmax()
        homes = [names[home]] * bool(pool_size) + [column.fallback] * bool(has_rare)
        self.pooled += [f"{column.name}={name}" for name in dict.fromkeys(homes) if name]
        reference, *others = np.unique(levels)
        self.references.append(f"{column.name}={names[reference]}")
        for level in others:
            share = counts[levels == level].sum() / counts.sum()
            weights = flags[levels == level].sum(0) - share * constant
            self.terms.append(Term(f"{column.name}={names[level]}", weights, share))

    @property
    def notes(self) -> list[str]:
        """Sentences on the reference levels, and on what the small-count rule has changed."""
        few = f"fewer than {MIN_COUNT} rows or groups"
        lists = {
            "The reference levels are": self.references,
            f"Categories that {few} hold are pooled into": self.pooled,
            f"These columns would single out {few}, and are left out:": self.withheld,
        }
        return [f"{start} {', '.join(names)}." for start, names in lists.items() if names]
