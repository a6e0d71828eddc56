"""Losses that bear wrong labels better than cross-entropy: from logits and labels to a mean."""

from torch import Tensor, nn

# What stands for log 0 in the reverse cross-entropy: Wang et al.'s A.
LOG_ZERO = -4.0


class GeneralisedCrossEntropy(nn.Module):
    """(1 − p^q) / q, where p is the label's probability (Zhang and Sabuncu, 2018)."""

    def __init__(self, q: float = 0.7) -> None:
        super().__init__()
        self.q = q

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        log_p = -nn.functional.cross_entropy(logits, label, reduction="none")
        return -(self.q * log_p).expm1().mean() / self.q


class SymmetricCrossEntropy(nn.Module):
    """α · (−log p) + β · 4 · (1 − p): cross-entropy and its reverse (Wang et al., 2019)."""

    def __init__(self, alpha: float = 0.1, beta: float = 1.0) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        log_p = -nn.functional.cross_entropy(logits, label, reduction="none")
        return (-self.alpha * log_p + self.beta * LOG_ZERO * log_p.expm1()).mean()
