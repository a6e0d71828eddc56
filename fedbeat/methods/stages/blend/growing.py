"""The arithmetic of boosted trees: bins from summed counts, and splits from summed histograms."""

from itertools import accumulate

import torch
from torch import Tensor

from fedbeat.data.description import Description

# Prepared numbers are counted on a fixed grid, in steps of 1/128 from −16 to 16.
GRID_STEPS, GRID_SIZE = 128, 4097
UNUSED_EDGE = 1e30
L2, LEAST_CURVATURE = 2.0, 0.1
# A category's mean gradient is shrunk by this much curvature, before categories are sorted by it.
CATEGORY_PRIOR = 5.0


def coding_of(description: Description) -> tuple[Tensor, Tensor]:
    """[D, F], which makes one feature of each column's slots, and which features are categories."""
    widths = [each.width for each in description.columns if each.width]
    widths += [1] * (description.shape[0] - sum(widths))
    # What a slot's 1 has become once it is prepared. Each category gets a cell of the grid.
    ones = description.prepare(torch.ones(1, len(description.mean)))[0]
    starts = accumulate(widths, initial=0)
    blocks = [
        torch.arange(1.0, width + 1)[:, None] / GRID_STEPS / ones[at]
        if width > 1
        else torch.ones(1)
        for width, at in zip(widths, starts, strict=False)
    ]
    return torch.block_diag(*blocks), torch.tensor(widths) > 1


def grid_counts(values: Tensor) -> Tensor:
    """[F, grid], from [N, F]."""
    cells = (values * GRID_STEPS).round().long().add(GRID_SIZE // 2).clamp(0, GRID_SIZE - 1)
    return torch.zeros(values.shape[1], GRID_SIZE).scatter_add_(
        1, cells.T, torch.ones_like(values.T)
    )


def edges_of(counts: Tensor, bins: int) -> Tensor:
    """[F, bins − 1]: quantiles, but a value that fills many bins' worth takes only one.

    Each lies between two cells of the grid that hold samples.
    """
    edges = torch.full((len(counts), bins - 1), UNUSED_EDGE)
    for feature, own in enumerate(counts):
        cells = own.nonzero()[:, 0]
        after = torch.arange(max(len(cells) - 1, 0))
        if len(cells) > bins:
            mass = own[cells].clamp(max=own.sum() / bins).cumsum(0)
            after = torch.searchsorted(mass, mass[-1] * torch.arange(1, bins) / bins)
            after = after.clamp(max=len(cells) - 2).unique()
        middles = (cells[after] + cells[after + 1]) // 2 + 0.5
        edges[feature, : len(after)] = (middles - GRID_SIZE // 2) / GRID_STEPS
    return edges


def category_bins(edges: Tensor, is_category: Tensor) -> Tensor:
    """[F]: how many bins each category has in use, and 0 for a number."""
    return (1 + (edges < UNUSED_EDGE).sum(1)) * is_category


def best_splits(histograms: Tensor, categories: Tensor, turn: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each node, the split that lowers the loss most.

    Args:
        histograms: [2, O, nodes, F, B]: sums of gradients and of curvatures, for O outputs.
        categories: See `category_bins`. They are tried in the order of one output's mean gradient.
        turn: Picks that output.

    Returns:
        The feature, [nodes]; the bins that go right, [nodes, B]; and the sums of the two children,
        [2, O, nodes, 2]. A node that no split improves sends everything left.
    """
    _, outputs, nodes, _, bins = histograms.shape
    ranks = torch.arange(bins, dtype=torch.int16).expand(histograms.shape[2:]).clone()
    left = histograms.cumsum(-1)
    for feature in categories.nonzero()[:, 0].tolist():
        own = histograms[..., feature, : (used := int(categories[feature]))]
        gradient, curvature = own[:, turn % outputs]
        order = (gradient / (curvature + CATEGORY_PRIOR)).argsort(dim=-1, stable=True)
        ranks[:, feature, :used] = order.argsort(-1)
        left[..., feature, :used] = (sums := own.gather(-1, order.expand_as(own)).cumsum(-1))
        left[..., feature, used:] = sums[..., -1:]
    whole = left[..., -1:]
    right = whole - left
    is_allowed = torch.minimum(left[1].sum(0), right[1].sum(0)) >= LEAST_CURVATURE
    gain, best = ((_worth(left) + _worth(right) - _worth(whole)) * is_allowed).flatten(1).max(1)
    feature, cut, each = (
        best // bins,
        torch.where(gain > 1e-6, best % bins, bins - 1),
        torch.arange(nodes),
    )
    children = torch.stack([side[:, :, each, feature, cut] for side in (left, right)], -1)
    return feature, ranks[each, feature] > cut[:, None], children


def leaves_of(sums: Tensor) -> Tensor:
    """A Newton step, from the sums of gradients and of curvatures along the first axis."""
    return -sums[0] / (sums[1] + L2)


def _worth(sums: Tensor) -> Tensor:
    return (sums[0].square() / (sums[1] + L2)).sum(0)
