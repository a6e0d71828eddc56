"""What a client answers while the description is agreed. Every answer is counts to be summed.

The name of a category is sent only after its count, summed under a hash, has reached ten.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor

from fedbeat.data.description.outcome import count_outcomes
from fedbeat.data.description.quantiles import GAP_BIN, count_in_bins, find_bins
from fedbeat.data.description.small_counts import count_holders, count_token_holders
from fedbeat.data.inputs.tabular import MAX_CATEGORIES, Column, Records
from fedbeat.data.population import Population
from fedbeat.data.samples import Samples

# By column, and then by hash, name or bin.
Counts = dict[str, dict[str, int]]


def answer(population: Population, client: str, question: Mapping[str, Any]) -> dict[str, Any]:
    """Answer a question about one client's training rows."""
    samples, arguments = population.clients[client].train, dict(question)
    respondent = Respondent(samples, population.groups_of(samples.rows))
    tasks: dict[str, Any] = {
        "count_numbers": respondent.count_numbers,
        "count_unusual": respondent.count_unusual,
        "count_categories": respondent.count_categories,
        "name_categories": respondent.name_categories,
        "count_unlisted": respondent.count_unlisted,
        "count_tokens": respondent.count_tokens,
        "count_outcomes": partial(_count_outcomes, population, samples.rows),
    }
    return tasks[arguments.pop("task")](**arguments)


def _count_outcomes(population: Population, rows: Tensor, origin: float) -> Counts:
    """Count these rows' values, or their times and events, in bins from the origin."""
    positions = population.checks.labels[rows].numpy()
    values, events = (part[positions] for part in population.source.numbers_and_events)
    has_events = population.source.target == "survival"
    return count_outcomes(
        values, origin, events if has_events else None, population.groups_of(rows)
    )


@dataclass(frozen=True)
class Respondent:
    """A client's training samples, and the group of each, [N], if rows are grouped."""

    samples: Samples
    groups: np.ndarray | None

    def count_numbers(self, origins: Mapping[str, float]) -> Counts:
        """Count each of these columns in bins, measured from its origin. Gaps have a bin too."""
        return {
            name: count_in_bins(self._column(name)[1], origin, self.groups)
            for name, origin in origins.items()
        }

    def count_unusual(self, usual: Mapping[str, Sequence[float]]) -> Counts:
        """Count the rows that have a value, and those that have one outside a column's usual bin.

        Args:
            usual: By column, its origin and the usual value's distance from that.
        """
        counts = {}
        for name, (origin, distance) in usual.items():
            bins = find_bins(self._column(name)[1], origin)
            is_known = bins != GAP_BIN
            is_unusual = is_known & (bins != find_bins(np.array([distance]), 0.0))
            counts[name] = {"known": self._count(is_known), "unusual": self._count(is_unusual)}
        return counts

    def count_categories(self, columns: Sequence[str], salt: str) -> Counts:
        """Count each category under a hash of its name."""
        return {
            column: {
                _hash(name, salt): count for name, count in self._category_counts(column).items()
            }
            for column in columns
        }

    def name_categories(self, hashes: Mapping[str, Sequence[str]], salt: str) -> Counts:
        """Count under their names those categories whose hashes are asked for."""
        named: Counts = {}
        for column, asked in hashes.items():
            counts, wanted = self._category_counts(column), set(asked)
            named[column] = {n: count for n, count in counts.items() if _hash(n, salt) in wanted}
        return named

    def count_unlisted(self, categories: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """Count for each column the rows that have a gap, or none of these categories."""
        counts = {}
        for name, listed in categories.items():
            positions = Column(name, listed).positions_of(*self._column(name))
            counts[name] = self._count(np.isnan(positions))
        return counts

    def count_tokens(self) -> dict[str, int]:
        """Count the texts that hold each token id, which is a word's hash."""
        counts = count_token_holders(self.samples, self.groups)
        return {str(token): count for token, count in counts.items()}

    def _count(self, is_chosen: np.ndarray) -> int:
        """Count the chosen rows, [N], or the groups that have any."""
        return count_holders(is_chosen, self.groups).get(True, 0)

    def _column(self, name: str) -> tuple[Column, np.ndarray]:
        column, values = cast(Records, self.samples.inputs).column(name)
        return column, values[self.samples.rows.numpy()]

    def _category_counts(self, name: str) -> dict[str, int]:
        """Count a column's categories. With only gaps, it may have been read as numbers."""
        column, values = self._column(name)
        counts = count_holders(np.fmax(values, -1).astype(int), self.groups)
        names = column.categories or ()
        return most_common({names[code]: count for code, count in counts.items() if code >= 0})


def most_common(counts: Mapping[str, int]) -> dict[str, int]:
    """Keep as many categories as a column may have, the commonest first."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MAX_CATEGORIES])


def _hash(name: str, salt: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=8, key=bytes.fromhex(salt)).hexdigest()
