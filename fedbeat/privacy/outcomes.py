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

PASSES = 3
# In deviations of the noise: a count that shows one of a hundred bins to be in use, and the count
# that a bin between quantiles should have.
MIN_COUNT_Z, BIN_COUNT_Z = 4.5, 6.0
MAX_BINS = 24
MAX_MADE_UP = 20_000


def make_up_outcomes(
    measure: Measure, declared: Sequence[float] | None, are_times: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return values that are spread as the clients' are, [N], and whether each is uncensored.

    It runs on the server, and takes `PASSES` releases. Only times are censored, or surely positive.
    """
    low, high = declared or (-np.inf, np.inf)
    edges = np.unique(EDGES.numpy().clip(max(low, 0) if are_times else low, high))
    sides = 2 if are_times else 1

    def count(edges: np.ndarray) -> tuple[np.ndarray, float]:
        counts, noise = measure("outcomes", {"edges": edges.tolist()}, (2, len(edges) - 1))
        return counts[:sides].numpy(), noise * sides**0.5

    counts, noise = count(edges)
    totals = counts.sum(0)
    totals[totals < MIN_COUNT_Z * noise] = 0
    require(
        declared or totals.any(),
        "The noise hides how large the outcomes are. Give a larger ε, or declare their bounds as "
        "the `range` of their column in a --data.schema, as in `range: [0, 3650]`.",
    )
    bins = int(np.clip(totals.sum() / (BIN_COUNT_Z * noise), 3, MAX_BINS))
    if not totals.any():
        totals = np.diff(edges)
    for _ in range(PASSES - 1):
        edges = np.unique(_quantiles(edges, totals, np.linspace(0, 1, bins + 1)))
        counts, noise = count(edges)
        totals = counts.sum(0).clip(min=noise / 4)

    counts = counts.clip(min=noise / 4)
    sizes = np.ceil(counts.sum(1) * min(1, MAX_MADE_UP / counts.sum())).astype(int)
    values = [
        _quantiles(edges, side_counts, (np.arange(size) + 0.5) / size)
        for side_counts, size in zip(counts, sizes, strict=True)
    ]
    return np.concatenate(values), np.arange(sizes.sum()) < sizes[0]


def count_between(edges: Tensor, values: Tensor, is_uncensored: Tensor, weights: Tensor) -> Tensor:
    """Count a client's uncensored and its censored values, [N], between the edges, [2, bins].

    Each row adds its weight to one count. A value beyond the edges is clipped to them.
    """
    bins = len(edges) - 1
    cells = ~is_uncensored * bins + torch.bucketize(values, edges[1:-1])
    return cells.bincount(weights.double(), 2 * bins).view(2, bins)


def _quantiles(edges: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the values at these shares, if each bin's count is spread evenly over its width."""
    first, last = np.flatnonzero(counts)[[0, -1]]
    cumulative = np.append(0, counts[first : last + 1].cumsum()) / counts.sum()
    return np.interp(shares, cumulative, edges[first : last + 2])
