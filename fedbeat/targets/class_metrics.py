"""A classifier's metrics as sums, which clients can add up. Logits are [N, C], and labels [N]."""

import torch
from torch import Tensor, nn

from fedbeat.targets.ranking import SCORE_RANGE
from fedbeat.targets.target import MetricSums

CALIBRATION_BINS = 15
SCORE_BINS = 400  # They are shared out among the classes.
MAX_CLASSES_RANKED = 20


def overall_counts(logits: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums for accuracy and log loss."""
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    hits = (logits.argmax(1) == labels).sum()
    return {"test_accuracy": (hits, len(labels)), "test_loss": (loss, len(labels))}


def class_counts(logits: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums for each class's recall and F1, and for the calibration error."""
    # Counting here spares a report the seconds that importing torchmetrics takes.
    confidence, predicted = logits.softmax(1).max(1)
    is_hit = predicted == labels
    hits, support, chosen = (
        classes.bincount(minlength=logits.shape[1])
        for classes in (labels[is_hit], labels, predicted)
    )
    bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = torch.zeros(CALIBRATION_BINS).index_add_(0, bins, confidence - is_hit.float())
    return {
        "class_recall": (hits, support),
        "class_f1": (2 * hits, chosen + support),
        "calibration_gaps": (gaps, len(labels)),
    }


def ranking_counts(logits: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums for the Brier score, class shares, confusion matrix, AUROC and precision."""
    classes = logits.shape[1]
    one_hot = nn.functional.one_hot(labels, classes)
    # With two classes both terms are equal, and the conventional Brier score counts one.
    squared_errors = (logits.softmax(1) - one_hot).square().sum() / (2 if classes == 2 else 1)
    sums: MetricSums = {
        "brier": (squared_errors, len(labels)),
        "class_shares": (one_hot.sum(0), len(labels)),
        "scored": (len(labels), None),
    }
    if classes > MAX_CLASSES_RANKED:
        return sums
    confusion = (labels * classes + logits.argmax(1)).bincount(minlength=classes**2)
    return sums | {
        "confusion": (confusion.view(classes, classes), None),
        "score_counts": (_score_histograms(logits, one_hot), None),
    }


def _score_histograms(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Count each class's negative rows and its positive rows by their log-odds, [2, C, bins]."""
    log_probabilities = logits.log_softmax(1)
    log_odds = log_probabilities - (-log_probabilities.exp()).log1p()
    return count_by_log_odds(log_odds, one_hot, SCORE_BINS // logits.shape[1])


def count_by_log_odds(log_odds: Tensor, is_positive: Tensor, bin_count: int) -> Tensor:
    """Count each column's negative and positive rows by their log-odds, [2, C, bins].

    Args:
        log_odds: [N, C].
        is_positive: 1 or 0, [N, C].
    """
    columns = is_positive.shape[1]
    places = (log_odds.nan_to_num() / SCORE_RANGE + 0.5) * bin_count
    bins = places.clamp(0, bin_count - 1).long()
    cells = (is_positive.long() * columns + torch.arange(columns)) * bin_count + bins
    return cells.flatten().bincount(minlength=2 * columns * bin_count).view(2, columns, bin_count)
