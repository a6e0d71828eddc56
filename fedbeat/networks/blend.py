"""A linear model and boosted trees side by side, as one network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbeat.targets.classes import two_class_logits


class Blend(nn.Module):
    """A linear model, plus trees if there are any. Trees are grown, and no gradient trains them.

    Args:
        input_shape: It is taken from the data.
        num_classes: It is taken from the data.
        trees: The number of trees, T.
        depth: Their levels.
        features: The number of features that they look at, F. A category is one.
        bins: The number of bins of each feature, B.
        is_packed: Whether `goes_right` holds eight bins in a byte, the first in its highest bit.
        leaf_size: The values in a leaf, O. By default it is as for classes, where two classes have
            one: the log-odds of the second.

    Attributes:
        coding: Turns D inputs into features, with one number for all slots of a category, [D, F].
        edges: Each feature's cut points, [F, B − 1].
        features: The feature that each node looks at, level by level, [T, nodes].
        goes_right: For each node, the bins that go to its right, [T, nodes, B or B/8].
        leaves: [T, nodes + 1, O].
    """

    coding: Tensor
    edges: Tensor
    features: Tensor
    goes_right: Tensor
    leaves: Tensor
    bits: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        trees: int = 0,
        depth: int = 1,
        features: int = 1,
        bins: int = 2,
        is_packed: bool = False,
        leaf_size: int | None = None,
    ) -> None:
        super().__init__()
        self.linear, self.trees, self.depth = nn.Linear(input_shape[0], num_classes), trees, depth
        if not trees:
            return
        nodes, outputs = 2**depth - 1, leaf_size or (1 if num_classes == 2 else num_classes)
        bins_per_byte = 8 if is_packed else 1
        sides = torch.zeros(trees, nodes, bins // bins_per_byte, dtype=torch.uint8)
        self.register_buffer("coding", torch.zeros(input_shape[0], features))
        self.register_buffer("edges", torch.zeros(features, bins - 1))
        self.register_buffer("features", torch.zeros(trees, nodes, dtype=torch.long))
        self.register_buffer("goes_right", sides)
        self.register_buffer("leaves", torch.zeros(trees, nodes + 1, outputs))
        # Each byte's bits, as a table, since ONNX has no shifts of signed numbers.
        bits = torch.arange(256)[:, None] >> torch.arange(bins_per_byte).flip(0) & 1
        self.register_buffer("bits", bits, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.trees:
            return self.linear(x)
        with torch.autocast(x.device.type, enabled=False):  # Rounding would move samples' bins.
            scores = self.sum_leaves(x.float() @ self.coding)
        return self.linear(x) + self.tree_logits(scores)

    def tree_logits(self, scores: Tensor) -> Tensor:
        """Return what summed leaves, [N, O], add to the outputs. Two classes share one score."""
        is_log_odds = self.leaves.shape[2] < self.linear.out_features
        return two_class_logits(scores, 1) if is_log_odds else scores

    def sum_leaves(self, features: Tensor) -> Tensor:
        """Return the sum of the leaves that each sample reaches, [N, O], from features, [N, F]."""
        bins = (features[:, :, None] > self.edges).sum(2)
        return self.leaves.flatten(0, 1)[self._leaf_numbers(bins)].sum(1)

    def _leaf_numbers(self, bins: Tensor) -> Tensor:
        """Return the leaf of each tree that a sample reaches, [N, T], counted through all trees."""
        (_, nodes, width), bins_per_byte = self.goes_right.shape, self.bits.shape[1]
        trees = torch.arange(self.trees, device=bins.device)
        place = torch.zeros_like(bins[:, :1]) * trees
        for level in range(self.depth):
            node = trees * nodes + (2**level - 1) + place
            bin_ = bins.gather(1, self.features.flatten()[node])
            byte = self.goes_right.flatten()[node * width + bin_ // bins_per_byte].long()
            place = 2 * place + self.bits.flatten()[byte * bins_per_byte + bin_ % bins_per_byte]
        return trees * (nodes + 1) + place
