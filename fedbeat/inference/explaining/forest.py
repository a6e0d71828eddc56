"""Boosted trees on known rows, which walk again only the paths that a changed column lies on."""

import numpy as np
import torch
from torch import Tensor

from fedbeat.networks.blend import Blend


class Forest:
    """The T trees of a `Blend`, with the leaves that prepared `inputs`, [N, D], reach.

    A path holds at most `depth` features, so the walks for all columns together cost as much as
    `depth` predictions, however many columns there are.
    """

    def __init__(self, blend: Blend, inputs: Tensor) -> None:
        self._blend, self._features = blend, blend.features.numpy()
        sides, is_packed = blend.goes_right.numpy(), blend.bits.shape[1] == 8
        self._goes_right = sides if is_packed else np.packbits(sides, 2)
        self._leaves = blend.leaves.flatten(0, 1)
        self._bins = _to_bins(inputs @ blend.coding, blend.edges)
        trees = np.arange(len(self._features))
        blocks = np.array_split(np.arange(len(inputs)), 1 + len(inputs) // 64)
        reached = [self._walk(self._bins, *np.broadcast_arrays(b[:, None], trees)) for b in blocks]
        self._reached = np.concatenate(reached)
        self._scores = torch.cat([self._leaves[torch.from_numpy(r)].sum(1) for r in reached])

    def logits_with(self, rows: Tensor, slots: Tensor, values: Tensor) -> Tensor:
        """Return what the trees add to M rows' outputs, with one column's slots set to `values`."""
        coding = self._blend.coding[slots]
        changed = coding.any(0).nonzero()[:, 0]
        bins = self._bins[rows.numpy()]
        bins[:, changed.numpy()] = _to_bins(values @ coding[:, changed], self._blend.edges[changed])

        is_changed = np.isin(self._features, changed.numpy(), kind="sort")
        trees = np.flatnonzero(is_changed.any(1))
        is_affected = np.zeros((len(trees), 1), bool)  # By node, and in the end by leaf.
        for level in range(self._blend.depth):
            nodes = is_changed[trees, 2**level - 1 : 2 ** (level + 1) - 1]
            is_affected = (is_affected | nodes).repeat(2, 1)
        old_leaves = self._reached[np.ix_(rows.numpy(), trees)]
        offsets = (np.arange(len(trees)) - trees) * is_affected.shape[1]
        pairs = np.flatnonzero(is_affected.take(old_leaves + offsets))
        pair_rows, pair_trees = np.divmod(pairs, max(len(trees), 1))

        leaves = self._leaves.numpy()
        new_leaves = self._walk(bins, pair_rows, trees[pair_trees])
        changes = leaves.take(new_leaves, 0) - leaves.take(old_leaves.take(pairs), 0)
        sums = np.stack([np.bincount(pair_rows, change, len(rows)) for change in changes.T], 1)
        return self._blend.tree_logits(self._scores[rows] + torch.from_numpy(sums).float())

    def _walk(self, bins: np.ndarray, rows: np.ndarray, trees: np.ndarray) -> np.ndarray:
        """Return the leaf, counted through all trees, for each pair of a row and a tree.

        `Blend` walks every tree for every row, by operations that ONNX has. Here only some pairs
        are wanted.
        """
        _, nodes, width = self._goes_right.shape
        row_starts, roots = rows * bins.shape[1], trees * nodes
        place = np.zeros(rows.shape, np.int16)
        for _ in range(self._blend.depth):
            node = roots + place
            bin_ = bins.take(row_starts + self._features.take(node))
            byte = self._goes_right.take(node * width + (bin_ >> 3))
            place = 2 * place + 1 + (byte >> (7 - (bin_ & 7)) & 1)
        return roots + trees + (place - nodes)


def _to_bins(features: Tensor, edges: Tensor) -> np.ndarray:
    """Return each row's bin of each feature, [N, F]."""
    return torch.searchsorted(edges, features.T.contiguous()).T.short().contiguous().numpy()
