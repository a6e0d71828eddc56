"""A client's side of boosting: its rows' way down the trees, their scores, and histograms.

It is in NumPy, whose indexing is several times quicker than torch's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedbeat.federation.message import Tensors
from fedbeat.learners.exact import sum_in_units
from fedbeat.learners.rows import FOLDS, Rows
from fedbeat.learners.trees.binning import BINS, Buckets
from fedbeat.targets.target import Derivatives, Target

TREE_TENSORS = ("features", "goes_right", "leaves")


class Walk:
    """Rows on their way down one tree of each fold.

    Args:
        bins: [F, N].
        folds: Whose tree each row takes, [N], or [FOLDS, 1] if it takes them all.

    Attributes:
        nodes: Where the rows are. The nodes of a level are numbered through, fold after fold.
    """

    def __init__(self, bins: np.ndarray, folds: np.ndarray) -> None:
        self._bins, self._rows = bins, np.arange(bins.shape[1])
        self.nodes, self.level = (folds + np.zeros_like(self._rows)).astype(np.int16), 0

    def descend_to(self, level: int, features: np.ndarray, goes_right: np.ndarray) -> None:
        """Follow the splits, whose shapes are those of one tree in `Forests.trees`."""
        while self.level < level:
            parents = slice(2**self.level - 1, 2 ** (self.level + 1) - 1)
            self.level += 1
            starts = features[:, parents].astype(np.intp) * len(self._rows)
            sides = np.unpackbits(goes_right[:, parents], axis=-1)
            places = self.nodes.astype(np.intp)
            cells = starts.take(places)
            cells += self._rows
            places *= BINS
            places += self._bins.take(cells)
            self.nodes = 2 * self.nodes + sides.take(places)

    def leaf_values(
        self, features: np.ndarray, goes_right: np.ndarray, leaves: np.ndarray
    ) -> Tensor:
        """Descend to the leaves, [FOLDS, leaves, O], and return each row's, [O, ...]."""
        self.descend_to(features.shape[1].bit_length(), features, goes_right)
        return torch.from_numpy(leaves.reshape(-1, leaves.shape[2]).T.take(self.nodes, 1))


class Booster:
    """What a client keeps between exchanges. All of it follows from the rows and the trees.

    The rows are sorted into `subsets`, of which each exchange sums up one.

    Attributes:
        trees: The number of finished trees that the scores include.
    """

    def __init__(self, rows: Rows, bins: np.ndarray, baseline: Tensor, subsets: int) -> None:
        subset = (rows.draws * FOLDS % 1 * subsets).long().masked_fill(~rows.is_counted, subsets)
        order = subset.argsort(stable=True)[: int(rows.is_counted.sum())]
        self._ends = [0, *subset.bincount(minlength=subsets).cumsum(0).tolist()]
        self._bins, self._labels = np.ascontiguousarray(bins[:, order.numpy()]), rows.labels[order]
        self._is_training = rows.is_training[:FOLDS, order]
        self._scores = baseline[:, None, None].repeat(1, FOLDS, len(order))
        self._walks: dict[int, Walk] = {}
        self.trees = 0

    def add_trees(self, trees: Tensors) -> None:
        """Add finished trees one by one, so that no sum depends on how many came at once."""
        for tree in zip(*(trees[name].numpy() for name in TREE_TENSORS), strict=True):
            self._scores += self._walk(self.trees).leaf_values(*tree)
            del self._walks[self.trees]
            self.trees += 1

    def validation_loss(self, derivatives: Derivatives) -> Tensor:
        """Return the out-of-fold loss in units, and the number of rows."""
        total = sum_in_units(derivatives.loss.masked_fill(self._is_training, 0).sum(0))
        return torch.stack([total, torch.tensor(len(self._labels))])

    def derivatives(self, target: Target) -> Derivatives:
        return target.derivatives(self._scores, self._labels)

    def pack(self, derivatives: Derivatives, subset: int, unit: float) -> np.ndarray:
        """Return each row's Hessian and gradient in one int64, [O, FOLDS · rows of the subset].

        Both are in whole units, and zero where a fold must not see the row. One addition sums
        both: the Hessian is the lower half, and is never negative, so nothing carries over.
        """
        rows = slice(*self._ends[subset : subset + 2])
        scale = self._is_training[:, rows] / unit
        hessian = (derivatives.hessian[..., rows] * scale).ceil_().long()
        gradient = (derivatives.gradient[..., rows] * scale).round_().long()
        return (gradient * 2**32 + hessian).flatten(1).numpy()

    def nodes(self, tree: int, level: int, splits: Sequence[np.ndarray], subset: int) -> np.ndarray:
        """Return where a subset's rows are on that level of a growing tree, [FOLDS, rows]."""
        if self._walk(tree).level > level:  # The round is being played again.
            del self._walks[tree]
        self._walk(tree).descend_to(level, *splits)
        return self._walk(tree).nodes[:, slice(*self._ends[subset : subset + 2])]

    def histograms(
        self, packed: np.ndarray, nodes: np.ndarray, level: int, buckets: Buckets, subset: int
    ) -> Tensor:
        """Sum Hessians and gradients by node and bucket, [O, FOLDS · 2^level, all buckets, 2].

        The features' buckets stand end to end.
        """
        rows, all_buckets = slice(*self._ends[subset : subset + 2]), buckets.widths.sum()
        sums = np.zeros((len(packed), FOLDS * 2**level * all_buckets), np.int64)
        node_starts = nodes.astype(np.intp) * all_buckets
        starts = buckets.widths.cumsum() - buckets.widths
        for feature, of_bin, start in zip(buckets.features, buckets.of_bin, starts, strict=True):
            cells = (node_starts + of_bin.take(self._bins[feature, rows])).ravel()
            for output_sums, values in zip(sums, packed, strict=True):
                np.add.at(output_sums[start:], cells, values)
        return torch.from_numpy(sums.view(np.int32)).view(len(packed), -1, all_buckets, 2)

    def _walk(self, tree: int) -> Walk:
        if tree not in self._walks:
            self._walks[tree] = Walk(self._bins, np.arange(FOLDS)[:, None])
        return self._walks[tree]
