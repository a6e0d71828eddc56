"""A cohort's side of boosting: its samples' way down the trees, their scores, and histograms.

It is in NumPy, whose indexing is several times quicker than torch's.
"""

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor

from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.message import Tensors
from fedbeat.methods.stages.blend import exact
from fedbeat.methods.stages.blend.rows import FOLDS, vectors_of
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.networks.blend import as_logits

PARTS = ("features", "goes_right", "leaves")


class Walk:
    """Samples on their way down one tree of each fold.

    Args:
        bins: [N, F].
        folds: Whose tree each sample takes, [N], or [folds, 1] for all of them.

    Attributes:
        nodes: Where they are. The nodes of a level are numbered through, fold after fold.
    """

    def __init__(self, bins: np.ndarray, folds: np.ndarray) -> None:
        self._bins, self._starts = bins, np.arange(len(bins)) * bins.shape[1]
        self.nodes, self._level = folds + np.zeros(len(bins), np.intp), 0

    def to_level(self, level: int, features: Tensor, goes_right: Tensor) -> None:
        """The trees are as `Blend` has them, [folds, nodes, ...]."""
        while self._level < level:
            above = slice(2**self._level - 1, 2 ** (self._level + 1) - 1)
            self._level += 1
            looked_at, sides = (each[:, above].cpu().numpy() for each in (features, goes_right))
            bins = self._bins.take(looked_at.take(self.nodes) + self._starts)
            self.nodes = 2 * self.nodes + sides.take(self.nodes * sides.shape[2] + bins)

    def to_leaves(self, features: Tensor, goes_right: Tensor, leaves: Tensor) -> Tensor:
        """The values there, [O, ...]."""
        self.to_level(features.shape[1].bit_length(), features, goes_right)
        return torch.from_numpy(leaves.cpu().flatten(0, 1).T.numpy().take(self.nodes, 1))


class Scores:
    """The forests' scores so far, [O, folds, N], of the samples of clients that are not outvoted.

    Attributes:
        walk: Down the trees that are being grown.
        loss: The out-of-fold loss in units, and the number of samples.
    """

    _slopes: np.ndarray | None

    def __init__(self, cohort: Cohort, binning: Tensors) -> None:
        is_counted = cohort.by_row(lambda client: not is_outvoted(client, "vote"))
        self._bins, self._prior = (
            _binned(cohort, binning)[is_counted.numpy()],
            binning["prior"].cpu(),
        )
        self._labels = cohort.joined(lambda client: client.train.labels)[is_counted]
        folds = cohort.joined(lambda client: client.folds(FOLDS))[is_counted]
        self._is_seen = folds != torch.arange(FOLDS)[:, None]
        self.reset()

    def reset(self) -> None:
        self._values = self._prior[:, None, None].repeat(1, FOLDS, len(self._bins))
        self.trees = self.round = 0
        self._start_tree()

    def add(self, trees: Tensors) -> None:
        """One by one, so that the sum does not depend on how many came at once."""
        for tree in zip(*(trees[name] for name in PARTS), strict=True):
            self._values += self.walk.to_leaves(*tree)
            self.trees += 1
            self._start_tree()

    def histograms(self, nodes: Tensor, features: Tensor, bins: int) -> Tensor:
        """[nodes, features, bins, 2, O], in units, of the samples that each fold may see."""
        if self._slopes is None:
            self._slopes = self._slopes_and_loss()
        slots = np.full(max(2 * len(nodes), FOLDS), -1, np.int32)
        slots[nodes.cpu().numpy()] = np.arange(len(nodes))
        slots = slots.take(self.walk.nodes)
        chosen = np.flatnonzero((slots >= 0) & self._is_seen.numpy())
        tried = self._bins.take(features.cpu().numpy(), 1).take(chosen % max(len(self._bins), 1), 0)
        cells = tried + np.arange(len(features), dtype=np.int32) * bins
        cells += slots.take(chosen)[:, None] * (len(features) * bins)
        starts = np.arange(len(chosen) + 1, dtype=np.int32) * len(features)
        shape = len(nodes) * len(features) * bins, len(chosen)
        is_in_cell = csc_array((np.ones(cells.size, np.int64), cells.ravel(), starts), shape)
        sums = torch.from_numpy(is_in_cell @ self._slopes.take(chosen, 0))
        return sums.view(len(nodes), len(features), bins, 2, -1)

    def _start_tree(self) -> None:
        self.walk = Walk(self._bins, np.arange(FOLDS)[:, None])
        self._slopes = None

    def _slopes_and_loss(self) -> np.ndarray:
        """Gradients and then curvatures, [folds · N, 2 · O], in units. It sets `loss` too."""
        outputs, logits = len(self._values), as_logits(self._values, axis=0)
        beliefs, losses = exact.beliefs_and_losses(logits, self._labels)
        unseen = exact.total((losses * ~self._is_seen).flatten())
        self.loss = torch.stack([unseen, torch.tensor(len(self._labels))])
        is_label = self._labels == torch.arange(len(logits))[-outputs:, None, None]
        beliefs = beliefs[-outputs:]
        slopes = exact.in_units(torch.cat([beliefs - is_label.float(), beliefs * (1 - beliefs)]))
        return slopes.flatten(1).numpy().T.astype(np.int64, order="C")


def out_of_fold_scores(cohort: Cohort, binning: Tensors, trees: Tensors) -> Tensor:
    """Logits for all of a cohort's training samples, [N, C]."""
    bins, folds = _binned(cohort, binning), cohort.joined(lambda client: client.folds(FOLDS))
    scores = binning["prior"].cpu()[:, None].repeat(1, len(bins))
    for tree in zip(*(trees[name] for name in PARTS), strict=True):
        scores += Walk(bins, folds.numpy()).to_leaves(*tree)
    return as_logits(scores.T)


def _binned(cohort: Cohort, binning: Tensors) -> np.ndarray:
    """[N, F] bytes, as `Blend` bins them."""
    values = cohort.joined(lambda client: vectors_of(client) @ binning["coding"].cpu())
    bins = torch.searchsorted(binning["edges"].cpu(), values.T.contiguous())
    return bins.T.to(torch.uint8).contiguous().numpy()
