"""The spread of numbers or times under differential privacy, as made-up outcomes.

Noised counts on a fixed logarithmic grid, within any declared range, show where the values lie.
They are counted twice more, each time between the quantiles of the counts before. Outcomes that
are made up from the last counts then stand in for the real ones, and the target is built as usual.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedbeat.errors import require
from fedbeat.privacy.scaling import EDGES, Measure
from fedbeat.targets.target import Target

PASSES = 3
# In deviations of the noise: a count that shows one of a hundred bins to be in use, and the count
# that a bin between quantiles should have.
MIN_COUNT_Z, BIN_COUNT_Z = 4.5, 8.0
MAX_BINS = 24
MAX_MADE_UP = 20_000


def make_up_outcomes(
    measure: Measure, kind: type[Target], declared: Sequence[float] | None
) -> list[str]:
    """Return outcomes that are spread as the clients' are, from `PASSES` releases, on the server."""
    assert kind.least_value is not None
    low, high = declared or (-np.inf, np.inf)
    edges = np.unique(EDGES.numpy().clip(max(low, kind.least_value), high))

    def count(edges: np.ndarray) -> tuple[np.ndarray, float]:
        shape = len(kind.suffixes), len(edges) - 1
        counts, noise = measure("outcomes", {"edges": edges.tolist()}, shape)
        return counts.numpy(), noise * len(kind.suffixes) ** 0.5

    counts, noise = count(edges)
    totals = counts.sum(0)
    totals[totals < MIN_COUNT_Z * noise] = 0
    require(
        declared or totals.any(),
        "The noise hides how large the outcomes are. Give a larger ε, or declare their bounds as "
        "the `range` of their column in a --data.schema, as in `range: [0, 3650]`.",
    )
    if not totals.any():
        totals = np.diff(edges)
    for _ in range(PASSES - 1):
        bins = int(np.clip(counts.sum() / (BIN_COUNT_Z * noise), 2, MAX_BINS))
        edges = np.unique(_quantiles(edges, totals, np.linspace(0, 1, bins + 1)))
        counts, noise = count(edges)
        totals = counts.sum(0).clip(min=noise)

    counts = counts.clip(min=noise / 4)
    counts *= min(1, MAX_MADE_UP / counts.sum())
    outcomes = []
    for suffix, suffix_counts in zip(kind.suffixes, counts, strict=True):
        size = int(np.ceil(suffix_counts.sum()))
        values = _quantiles(edges, suffix_counts, (np.arange(size) + 0.5) / size)
        outcomes += [f"{value!r}{suffix}" for value in values.tolist()]
    return outcomes


def count_in_bins(
    kind: type[Target], outcomes: Sequence[str], rows: Tensor, weights: Tensor, edges: Tensor
) -> Tensor:
    """Count a client's rows by suffix and by bin, [suffixes, bins]. Each adds its weight to one.

    `rows` are positions in `outcomes`. A value beyond the `edges` counts in the nearest bin.
    """
    numerals = [outcome.rstrip("".join(kind.suffixes)) for outcome in outcomes]
    pairs = zip(outcomes, numerals, strict=True)
    suffixes = torch.tensor([kind.suffixes.index(text[len(numeral) :]) for text, numeral in pairs])
    values = torch.tensor(list(map(float, numerals)), dtype=torch.float64)
    bins = len(edges) - 1
    cells = suffixes * bins + torch.bucketize(values, edges[1:-1])
    return cells[rows].bincount(weights.double(), len(kind.suffixes) * bins).view(-1, bins)


def _quantiles(edges: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the values at these shares, if each bin's count is spread evenly over its width."""
    used = np.flatnonzero(counts)
    kept = counts[used[0] : used[-1] + 1]
    cumulative = np.append(0, kept.cumsum()) / kept.sum()
    return np.interp(shares, cumulative, edges[used[0] : used[-1] + 2])
