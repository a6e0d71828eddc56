"""A classifier's metrics as totals and counts, which clients can add up."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import (
    multiclass_confusion_matrix,
    multiclass_stat_scores,
)

from fedbeat.reports.standing import SCORE_RANGE

# By name, a total and the count to divide it by, or None for a sum.
Counts = dict[str, tuple[Any, Any]]

CALIBRATION_BINS = 15
SCORE_BINS = 400  # Over all classes.
MOST_CLASSES_RANKED = 20


def overall_counts(logits: Tensor, labels: Tensor) -> Counts:
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    hits = (logits.argmax(1) == labels).sum()
    return {"test_accuracy": (hits, len(labels)), "test_loss": (loss, len(labels))}


def class_counts(logits: Tensor, labels: Tensor) -> Counts:
    """Those behind each class's recall and F1, and behind the calibration error."""
    confidence, predicted = logits.softmax(1).max(1)
    right = predicted == labels
    # Taken as one sample of many labels, since torchmetrics otherwise builds a C×C table.
    hits, false_alarms, _, misses, support = multiclass_stat_scores(
        predicted[None], labels[None], logits.shape[1], None, 1, "samplewise", validate_args=False
    )[0].T
    bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = torch.zeros(CALIBRATION_BINS).index_add_(0, bins, confidence - right.float())
    return {
        "class_recall": (hits, support),
        "class_f1": (2 * hits, 2 * hits + false_alarms + misses),
        "calibration_gaps": (gaps, len(labels)),
    }


def ranking_counts(logits: Tensor, labels: Tensor) -> Counts:
    """Those behind AUROC, average precision, the confusion matrix and the best guess."""
    classes = logits.shape[1]
    is_class = nn.functional.one_hot(labels, classes)
    # With two classes both terms are equal, and the conventional Brier score counts one.
    squared_errors = (logits.softmax(1) - is_class).square().sum() / (2 if classes == 2 else 1)
    counts: Counts = {
        "brier": (squared_errors, len(labels)),
        "class_shares": (is_class.sum(0), len(labels)),
        "scored": (len(labels), None),
    }
    if classes > MOST_CLASSES_RANKED:
        return counts
    confusion = multiclass_confusion_matrix(logits.argmax(1), labels, classes, validate_args=False)
    return counts | {
        "confusion": (confusion, None),
        "score_counts": (_by_score(logits, is_class), None),
    }


def _by_score(logits: Tensor, is_class: Tensor) -> Tensor:
    """[2, C, bins]: for each class, the samples of other classes and its own, by their log-odds."""
    classes, log_beliefs = logits.shape[1], logits.log_softmax(1)
    log_odds = (log_beliefs - (-log_beliefs.exp()).log1p()).nan_to_num()
    width = SCORE_BINS // classes
    bins = ((log_odds / SCORE_RANGE + 0.5) * width).clamp(0, width - 1).long()
    cells = (is_class * classes + torch.arange(classes)) * width + bins
    return cells.flatten().bincount(minlength=2 * classes * width).view(2, classes, -1)
