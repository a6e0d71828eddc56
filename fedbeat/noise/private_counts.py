"""Testing for wrong labels, and counting T, under differential privacy.

The likelihood test of `evidence.py` takes many exchanges, each of which would spend budget. These
functions need one release of counts, to which Gaussian noise of deviation `noise_std` was added.
"""

import torch
from torch import Tensor

CONFIDENCE_BINS = 20
# Labels count as noisy if the model disputes more than 15% of them among its surest 20% of rows.
SUREST_SHARE, MAX_DISPUTED_SHARE = 0.2, 0.15


def count_by_class_and_confidence(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return two tables as one vector, [C² + 2 · bins], each of which holds every row once.

    The first is `label_counts`. The second counts disputed and agreed labels by confidence.

    Args:
        logits: [N, C].
        labels: [N].
        weights: What each row counts for, [N].
    """
    classes = logits.shape[1]
    confidence, predicted = logits.softmax(1).nan_to_num().max(1)
    bins = (confidence * CONFIDENCE_BINS).long().clamp(0, CONFIDENCE_BINS - 1)
    by_class = (predicted * classes + labels).bincount(weights, classes**2)
    by_confidence = (2 * bins + (predicted == labels)).bincount(weights, 2 * CONFIDENCE_BINS)
    return torch.cat([by_class, by_confidence])


def has_evidence_of_noise(by_confidence: Tensor, noise_std: float) -> bool:
    """Return whether the model disputes many labels even where it is surest.

    `by_confidence`, [bins, 2], counts the disputed and the agreed labels, by rising confidence.
    """
    from_surest = by_confidence.flip(0).cumsum(0)
    has_too_few_rows = from_surest.sum(1) < SUREST_SHARE * by_confidence.sum()
    last_bin = min(int(has_too_few_rows.cumprod(0).sum()), len(by_confidence) - 1)
    disputed, agreed = from_surest[last_bin].tolist()
    margin = 2 * noise_std * (last_bin + 1) ** 0.5
    return disputed - margin > MAX_DISPUTED_SHARE * (disputed + agreed)


def shrink_counts(counts: Tensor, noise_std: float) -> Tensor:
    """Pull each mistake's count, [C, C], to its row's mean, as far as the noise explains it."""
    is_mistake = ~torch.eye(len(counts), dtype=torch.bool)
    mistakes = counts[is_mistake].view(len(counts), -1)
    row_means = mistakes.mean(1, keepdim=True)
    deviations = mistakes - row_means
    kept_share = (1 - noise_std**2 / deviations.square().clamp(min=1e-9)).clamp(min=0)
    return counts.masked_scatter(is_mistake, row_means + kept_share * deviations).clamp(min=0)
