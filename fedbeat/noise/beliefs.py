"""What to believe of a sample's true class, given its label."""

import torch
from torch import Tensor, nn

LOG_NEVER = -50.0


def posterior(logits: Tensor, log_columns: Tensor) -> Tensor:
    """P(true | x, noisy) ∝ f(x) · T(x)[:, noisy], [N, C]."""
    return (logits.double() + log_columns).softmax(1)


def disputed_share(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) != labels).float().mean())


def even_transition(classes: int, rate: float) -> Tensor:
    return torch.full((classes, classes), rate / (classes - 1)).fill_diagonal_(1 - rate)


def even_columns(labels: Tensor, classes: int, rate: float) -> Tensor:
    """log T[:, noisy], [N, C], if labels go wrong evenly: at this rate, from 1% up to chance."""
    rate = min(max(rate, 0.01), 1 - 1 / classes)
    is_label = nn.functional.one_hot(labels, classes).bool()
    return torch.where(is_label, 1 - rate, rate / (classes - 1)).log()


def with_trust(log_columns: Tensor, labels: Tensor, is_trusted: Tensor) -> Tensor:
    """log T[:, noisy], [N, C], but the identity's for the labels that are known to be right."""
    is_other = torch.arange(log_columns.shape[1], device=labels.device) != labels[:, None]
    return torch.where(is_trusted[:, None], is_other * LOG_NEVER, log_columns)


def doubted_columns(columns: Tensor, labels: Tensor, doubt: float) -> Tensor:
    """T[:, noisy], [N, C], moved towards the identity's: all the way at a doubt of 0."""
    return nn.functional.one_hot(labels, columns.shape[1]).to(columns).lerp(columns, doubt)


class Tempered(nn.Module):
    """A network whose logits are divided by a temperature."""

    def __init__(self, network: nn.Module, temperature: float) -> None:
        super().__init__()
        self.network, self.temperature = network, temperature

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x) / self.temperature
