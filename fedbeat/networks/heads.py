"""Heads that turn features into the logits of a C×C transition matrix.

A head takes `(in_features, num_classes)` and maps [N, F] to [N, C, C]. It should start at zero,
which the estimator reads as close to the identity. With a method `rows(features, classes)`, which
gives one row per sample, training never forms the whole matrix.
"""

import torch
from torch import Tensor, nn


class DenseHead(nn.Module):
    """One linear layer with C² outputs, as in the FedBeat paper."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.linear = nn.Linear(in_features, num_classes**2)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features).unflatten(1, (self.num_classes, self.num_classes))


class LowRankHead(nn.Module):
    """A table for all samples plus U·diag(h(x))·V, for many classes.

    Args:
        in_features: The backbone's width. It is filled in.
        num_classes: It is filled in.
        rank: The length of h(x).
    """

    def __init__(self, in_features: int, num_classes: int, rank: int = 16) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(num_classes, num_classes))
        self.true_factors = nn.Parameter(torch.zeros(num_classes, rank))
        self.noisy_factors = nn.Parameter(torch.randn(rank, num_classes) / rank**0.5)
        self.mix = nn.Linear(in_features, rank)

    def forward(self, features: Tensor) -> Tensor:
        return self.table + (self.true_factors * self.mix(features)[:, None]) @ self.noisy_factors

    def rows(self, features: Tensor, classes: Tensor) -> Tensor:
        """Return the logits, [N, C], of the row of each sample's class."""
        mixed = self.true_factors[classes] * self.mix(features)
        return self.table[classes] + mixed @ self.noisy_factors


def remove_head(network: nn.Module, num_classes: int) -> int:
    """Remove a classifier's last linear layer, in place, and return the width of its features.

    A network that does not end in one is left whole, and its logits serve as features.
    """
    linear_layers = [
        (name, layer)
        for name, layer in network.named_modules()
        if name and isinstance(layer, nn.Linear)
    ]
    if not linear_layers:
        return num_classes
    name, head = linear_layers[-1]
    if head.out_features != num_classes:
        return num_classes
    network.set_submodule(name, nn.Identity())
    return head.in_features
