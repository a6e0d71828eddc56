"""A linear model and boosted trees side by side, as one network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def binned(x: Tensor, coding: Tensor, edges: Tensor) -> Tensor:
    """Each feature's bin, [N, F]. `coding`, [D, F], turns a category's slots into one number."""
    return ((x @ coding)[:, :, None] > edges).sum(2)


def descend(bins: Tensor, features: Tensor, goes_right: Tensor, levels: int) -> Tensor:
    """The node of each tree that a sample reaches after so many levels, [N, T], from 0.

    Args:
        bins: [N, F].
        features: [T, nodes]: the feature that each node looks at, level by level.
        goes_right: [T, nodes, B]: for each node, the bins that go to its right.
    """
    trees, nodes, width = goes_right.shape
    roots = torch.arange(trees, device=bins.device) * nodes
    place = torch.zeros_like(bins[:, :1]) * roots
    for level in range(levels):
        node = roots + (2**level - 1) + place
        own = bins.gather(1, features.flatten()[node])
        place = 2 * place + goes_right.flatten()[node * width + own].long()
    return place


def leaf_values(bins: Tensor, features: Tensor, goes_right: Tensor, leaves: Tensor) -> Tensor:
    """[N, T, O], from `leaves` of [T, 2^depth, O]."""
    trees, count, _ = leaves.shape
    place = descend(bins, features, goes_right, count.bit_length() - 1)
    return leaves.flatten(0, 1)[torch.arange(trees, device=bins.device) * count + place]


def as_logits(scores: Tensor, axis: int = -1) -> Tensor:
    """For two classes, trees give one score: the second class's lead."""
    return torch.cat([-scores, scores], axis) / 2 if scores.shape[axis] == 1 else scores


class Blend(nn.Module):
    """The network that `Auto` hands over. Its trees are grown, and no gradient trains them.

    Args:
        input_shape: It is taken from the data.
        num_classes: It is taken from the data.
        trees: The number of trees.
        depth: Their levels.
        features: The number of features that they look at. A category is one.
        bins: The number of bins of each feature.
    """

    coding: Tensor
    edges: Tensor
    features: Tensor
    goes_right: Tensor
    leaves: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        trees: int = 0,
        depth: int = 1,
        features: int = 1,
        bins: int = 2,
    ) -> None:
        super().__init__()
        self.linear, self.trees = nn.Linear(input_shape[0], num_classes), trees
        if trees:
            nodes, outputs = 2**depth - 1, 1 if num_classes == 2 else num_classes
            self.register_buffer("coding", torch.zeros(input_shape[0], features))
            self.register_buffer("edges", torch.zeros(features, bins - 1))
            self.register_buffer("features", torch.zeros(trees, nodes, dtype=torch.long))
            self.register_buffer("goes_right", torch.zeros(trees, nodes, bins, dtype=torch.uint8))
            self.register_buffer("leaves", torch.zeros(trees, nodes + 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        if not self.trees:
            return self.linear(x)
        with torch.autocast(x.device.type, enabled=False):  # Rounding would move samples' bins.
            bins = binned(x.float(), self.coding, self.edges)
        scores = leaf_values(bins, self.features, self.goes_right, self.leaves).sum(1)
        return self.linear(x) + as_logits(scores)
