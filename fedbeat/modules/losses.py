"""Alternatives to cross-entropy. Each maps logits, [N, C], and labels, [N], to a mean loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# What stands for log 0 in the reverse cross-entropy: Wang et al.'s A.
LOG_ZERO = -4.0

# Added to each class's count, so that a class with no sample has a share.
UNSEEN_COUNT = 0.01


class GeneralisedCrossEntropy(nn.Module):
    """(1 − p^q) / q, where p is the label's probability (Zhang and Sabuncu, 2018)."""

    def __init__(self, q: float = 0.7) -> None:
        super().__init__()
        self.q = q

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        return self.per_sample(logits, label).mean()

    def per_sample(self, logits: Tensor, label: Tensor) -> Tensor:
        """Return each sample's loss, [N]."""
        log_p = -nn.functional.cross_entropy(logits, label, reduction="none")
        return -(self.q * log_p).expm1() / self.q


class SymmetricCrossEntropy(nn.Module):
    """α · (−log p) + β · 4 · (1 − p): cross-entropy and its reverse (Wang et al., 2019)."""

    def __init__(self, alpha: float = 0.1, beta: float = 1.0) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        return self.per_sample(logits, label).mean()

    def per_sample(self, logits: Tensor, label: Tensor) -> Tensor:
        """Return each sample's loss, [N]."""
        log_p = -nn.functional.cross_entropy(logits, label, reduction="none")
        return -self.alpha * log_p + self.beta * LOG_ZERO * log_p.expm1()


class LogitAdjustedCrossEntropy(nn.Module):
    """Cross-entropy with the class shares taken out (Menon et al., 2021).

    The log of each share is added to its logit in training, so the network need not learn them. It
    then predicts as if all classes were equally common.

    Args:
        class_counts: The samples of each class. FedMD fills in each client's counts. Logits
            beyond these classes are left as they are.
    """

    shift: Tensor

    def __init__(self, class_counts: Sequence[int]) -> None:
        super().__init__()
        counts = torch.tensor(class_counts) + UNSEEN_COUNT
        self.register_buffer("shift", (counts / counts.mean()).log(), persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        shift = nn.functional.pad(self.shift, (0, logits.shape[1] - len(self.shift)))
        return nn.functional.cross_entropy(logits + shift, labels)
