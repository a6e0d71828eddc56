"""Estimating and adjusting the transition matrix T."""

import math

import torch
from torch import Tensor

# T's diagonal stays at least this share of the way from chance to certainty. Counts cannot tell a
# weak classifier's errors from wrong labels, and it would stop learning if all were excused.
MIN_TRUST = 0.45


def confusion_counts(logits: Tensor, labels: Tensor, out: Tensor | None = None) -> Tensor:
    """Return a table, [C, C], whose entry [i, j] counts the rows predicted as i and labelled j.

    Args:
        logits: [N, C].
        labels: [N].
        out: A table to add the counts to, in place.
    """
    classes = logits.shape[1]
    counts = logits.new_zeros(classes, classes) if out is None else out
    return counts.index_put_((logits.argmax(1), labels), counts.new_ones(()), accumulate=True)


def agreement_rate(counts: Tensor) -> float:
    """Return the share of the rows in `confusion_counts` whose prediction is their label."""
    return float(counts.trace() / counts.sum().clamp(min=1e-6))


def estimate_transition(counts: Tensor) -> Tensor:
    """Estimate T, [C, C], from `confusion_counts`, taking each prediction for the true class.

    Each row gets one made-up right label, which keeps an empty row near the identity.
    """
    classes = len(counts)
    identity = torch.eye(classes, device=counts.device)
    diagonal = (counts.diagonal() + 1) / (counts.sum(1) + 1.01)
    diagonal = diagonal.clamp(min=1 / classes + MIN_TRUST * (1 - 1 / classes))[:, None]
    mistakes = (counts + 1 / classes) * (1 - identity)
    return diagonal * identity + (1 - diagonal) * mistakes / mistakes.sum(1, keepdim=True)


def shift_diagonal_odds(transition: Tensor, shift: float, min_ratio: float = 1.0) -> Tensor:
    """Return T, [C, C], with `shift` added to each row's log-odds that a label is right.

    No diagonal entry is lowered below `min_ratio` times the mean of its row's other entries.
    """
    diagonal = transition.diagonal()
    floor = torch.minimum(diagonal, min_ratio * (1 - diagonal) / (len(diagonal) - 1))
    shifted = transition.diagonal_scatter(torch.maximum(diagonal * math.exp(shift), floor))
    return shifted / shifted.sum(1, keepdim=True)
