"""Conformal intervals from counts of errors on rows that the model was not trained on.

An error is divided by any size that the model gives it, and then by the usual error at its
prediction, so that intervals widen where the model is less sure. The quantile of those scores is
rounded up to the grid on which they were counted.
"""

import math

import torch
from torch import Tensor

from fedbeat.targets.number.grid import count_by_cell, interpolate_quantile, pool_neighbours

COVERAGE = 0.9
# The bins of an error span so many doublings on each side of the spread, with 16 bins in each.
DOUBLINGS, BINS_PER_DOUBLING = 12, 16
# Labels are stored as float32. An error that is this share above an edge still counts as on it.
ROUNDING = 1e-4
# From this many rows on, a client's own errors set the width of its intervals.
MIN_CLIENT_ROWS = 100
# Under ε, errors are counted between these edges, in spreads. The end bins hold all beyond them.
NOISED_EDGES = 2 ** torch.arange(-6, 4.5, 0.5)
# An interval then needs this many rows for each deviation of the noise.
MIN_ROWS_PER_NOISE = 25


def error_edges(spread: float) -> Tensor:
    """Return the upper edges of the bins of an absolute error, in the user's units.

    Every whole number up to 32 is an edge. The last bin is open, so its edge is infinite.
    """
    doublings = torch.arange(-DOUBLINGS, DOUBLINGS, dtype=torch.float64) + round(math.log2(spread))
    steps = 1 + torch.arange(BINS_PER_DOUBLING) / BINS_PER_DOUBLING
    edges = (2 ** doublings[:, None] * steps).flatten()
    edges[-1] = math.inf
    return edges


def count_errors(predictions: Tensor, errors: Tensor, edges: Tensor) -> Tensor:
    """Count absolute errors, [N], by the cell of their scaled prediction, [C, bins]."""
    return count_by_cell(predictions, errors / (1 + ROUNDING), edges)


def conformal_factor(counts: Tensor, edges: Tensor, usual_errors: Tensor) -> float:
    """Return the score of rank ⌈0.9(n + 1)⌉, which is infinite if there are too few rows.

    Args:
        counts: What `count_errors` gives, summed over clients.
        edges: What `error_edges` gives.
        usual_errors: What each cell's errors are divided by to give their scores, [C].
    """
    rows = int(counts.sum())
    rank = math.ceil(round(COVERAGE * (rows + 1), 6))
    if rank > rows:
        return math.inf
    scores, order = (edges / usual_errors[:, None]).flatten().sort()
    return float(scores[(counts.flatten()[order].cumsum(0) < rank).sum()])


def shared_half_widths(counts: Tensor, edges: Tensor) -> Tensor:
    """Return the half-width of the interval in each cell, [C], from all clients' counts."""
    finite_edges = torch.cat([edges[:1], edges[:-1], edges[-2:-1]])
    usual_errors = interpolate_quantile(pool_neighbours(counts), finite_edges, COVERAGE)
    return usual_errors * conformal_factor(counts, edges, usual_errors)


def client_half_widths(counts: Tensor, edges: Tensor, shared: Tensor) -> Tensor:
    """Scale the shared half-widths, [C], to one client's counts.

    A small client keeps the shared ones, unless its errors refute them by two standard errors.
    """
    rows, covered = int(counts.sum()), int(counts[edges <= shared[:, None]].sum())
    is_refuted = abs(covered - COVERAGE * rows) > 2 * math.sqrt(rows * COVERAGE * (1 - COVERAGE))
    factor = conformal_factor(counts, edges, shared)
    is_rescaled = math.isfinite(factor) and (rows >= MIN_CLIENT_ROWS or is_refuted)
    return factor * shared if is_rescaled else shared


def noised_half_width(counts: Tensor, noise: float) -> float:
    """Return the error that 90% of the rows keep to, from noised counts between `NOISED_EDGES`.

    It is infinite if the noise is too large for so few rows, or the errors too large for the bins.
    """
    rows = float(counts.sum())
    below = torch.cat([counts.new_zeros(1), counts.cumsum(0)]) - COVERAGE * rows
    end = int((below > 0).int().argmax())
    if rows < MIN_ROWS_PER_NOISE * noise or end == len(counts):
        return math.inf
    return float(
        NOISED_EDGES[end - 1].lerp(NOISED_EDGES[end], float(-below[end - 1] / counts[end - 1]))
    )
