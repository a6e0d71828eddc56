"""What to believe of a sample's true class, given its label."""

import torch
from torch import Tensor


def posterior(logits: Tensor, log_columns: Tensor) -> Tensor:
    """P(true | x, noisy) ∝ f(x) · T(x)[:, noisy], [N, C]."""
    return (logits.double() + log_columns).softmax(1)


def disputed_share(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) != labels).float().mean())


def even_columns(labels: Tensor, classes: int, rate: float) -> Tensor:
    """log T[:, noisy], [N, C], if labels go wrong evenly: at this rate, from 1% up to chance."""
    rate = min(max(rate, 0.01), 1 - 1 / classes)
    is_label = torch.nn.functional.one_hot(labels, classes).bool()
    return torch.where(is_label, 1 - rate, rate / (classes - 1)).log()
