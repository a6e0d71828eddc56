"""Cutting each feature into bins, from counts on a fixed grid that clients can add up."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.description import Description

# Prepared numbers are counted in steps of 1/128, from −16 to 16.
GRID_STEPS, GRID_SIZE = 128, 4097
# A feature has at most so many bins, so that a row's bin is one byte.
BINS = 256
UNUSED_EDGE = 1e30


class Coding(NamedTuple):
    """How D inputs become F features, with one feature for all one-hot inputs of a category.

    Args:
        matrix: What to multiply the inputs by, [D, F].
        is_category: [F].
    """

    matrix: Tensor
    is_category: Tensor


def feature_coding(description: Description) -> Coding:
    widths = [column.width for column in description.columns if column.width]
    widths += [1] * (description.shape[0] - sum(widths))
    # What a slot's 1 has become once it is prepared. Each category gets a cell of the grid.
    ones = description.prepare(torch.ones(1, len(description.mean)))[0]
    blocks = [
        torch.arange(1.0, width + 1)[:, None] / GRID_STEPS / ones[start]
        if width > 1
        else torch.ones(1)
        for width, start in zip(widths, accumulate(widths, initial=0), strict=False)
    ]
    return Coding(torch.block_diag(*blocks), torch.tensor(widths) > 1)


def count_on_grid(features: Tensor) -> Tensor:
    """Count the rows of [N, F] in each cell of the grid, [F, GRID_SIZE]."""
    cells = (features * GRID_STEPS).round().long().add(GRID_SIZE // 2).clamp(0, GRID_SIZE - 1).T
    counts = torch.zeros(len(cells), GRID_SIZE, dtype=torch.int32)
    return counts.scatter_add_(1, cells, torch.ones_like(cells, dtype=torch.int32))


def bin_edges(grid_counts: Tensor) -> Tensor:
    """Return each feature's cut points, [F, BINS − 1], filled up with `UNUSED_EDGE`.

    Cuts follow the quantiles of the rows and those of the distinct values in equal parts, so a
    long tail gets bins too. Each lies midway between two cells of the grid that hold rows.
    """
    edges = np.full((len(grid_counts), BINS - 1), UNUSED_EDGE, np.float32)
    for feature, counts in enumerate(grid_counts.numpy()):
        cells = np.flatnonzero(counts)
        before_cut = np.arange(max(len(cells) - 1, 0))
        if len(cells) > BINS:
            rows = np.minimum(counts[cells], counts.sum() / BINS)
            mass = (rows / rows.sum() + 1 / len(cells)).cumsum() / 2
            quantiles = mass.searchsorted(np.arange(1, BINS) / BINS)
            before_cut = np.unique(quantiles.clip(0, len(cells) - 2))
        middles = (cells[before_cut] + cells[before_cut + 1]) // 2 + 0.5
        edges[feature, : len(middles)] = (middles - GRID_SIZE // 2) / GRID_STEPS
    return torch.from_numpy(edges)


def bins_in_use(edges: Tensor) -> np.ndarray:
    """Return the number of each feature's bins, [F]."""
    return 1 + (edges.numpy() < UNUSED_EDGE).sum(1)


def to_bins(features: Tensor, edges: Tensor) -> np.ndarray:
    """Return each row's bin of each feature, [F, N] as uint8, from [N, F]."""
    return torch.searchsorted(edges, features.T.contiguous()).to(torch.uint8).numpy()


class Buckets(NamedTuple):
    """The K features that one level of a tree tries, with neighbouring bins merged into buckets.

    Histograms count buckets, to be small. Each level cuts them at other bins, so that the trees
    together can still split between any two bins.

    Args:
        features: [K], with the categories last.
        of_bin: Each bin's bucket, [K, BINS].
        widths: The number of each feature's buckets, [K].
        categories: How many of the features are categories. Their bins are not merged.
    """

    features: np.ndarray
    of_bin: np.ndarray
    widths: np.ndarray
    categories: int

    @classmethod
    def draw(
        cls,
        random: np.random.Generator,
        bins: np.ndarray,
        is_category: np.ndarray,
        features: int,
        buckets: int,
    ) -> "Buckets":
        """Draw so many features, of so many buckets at most. `bins` and `is_category` are [F]."""
        drawn = random.permutation(len(bins))[:features]
        drawn = drawn[is_category[drawn].argsort(kind="stable")]
        bins, is_category = bins[drawn, None], is_category[drawn, None]
        bins_per_bucket = np.where(is_category | (bins <= buckets), 1, bins / (buckets - 1))
        shift = random.random(bins.shape)
        of_bin = (np.minimum(np.arange(BINS), bins - 1) / bins_per_bucket + shift).astype(np.intp)
        return cls(drawn, of_bin, of_bin[:, -1] + 1, int(is_category.sum()))
