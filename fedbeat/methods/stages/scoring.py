"""Scoring a classifier where the data is."""

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import (
    multiclass_confusion_matrix,
    multiclass_stat_scores,
)

from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client

CALIBRATION_BINS = 15
# Each class's log-odds are counted from −10 to 10, in so many bins over all classes.
SCORE_RANGE, SCORE_BINS = 20, 400
MOST_CLASSES_RANKED = 20


def class_logits(client: Client, module: nn.Module, samples: Samples) -> Tensor:
    """The logits of the clients' classes, without those that only the public data has."""
    return client.predict(module, samples)[:, : client.description.num_classes]


def report_test(
    client: Client,
    module: nn.Module,
    samples: Samples,
    by_class: bool = True,
    with_ranking: bool = True,
) -> None:
    logits = class_logits(client, module, samples)
    loss = nn.functional.cross_entropy(logits, samples.labels, reduction="sum")
    client.report("test_accuracy", (logits.argmax(1) == samples.labels).sum(), len(samples))
    client.report("test_loss", loss, len(samples))
    if by_class and samples:
        _report_by_class(client, "", logits, samples.labels)
        if with_ranking:
            _report_ranking(client, "", logits, samples.labels)


def report_agreement(client: Client, name: str, module: nn.Module, samples: Samples) -> int:
    """Report the share of samples whose label the module predicts, and return their number."""
    agreed = int((class_logits(client, module, samples).argmax(1) == samples.labels).sum())
    client.report(name, agreed, len(samples))
    return agreed


def report_own(client: Client, module: nn.Module) -> None:
    """All scores of a finished model on the client's own test and held-out samples."""
    report_agreement(client, "client_accuracy", module, client.test)
    report_holdout_by_class(client, module, with_agreement=True)


def report_holdout_by_class(
    client: Client, module: nn.Module, with_agreement: bool = False
) -> None:
    if samples := client.holdout:
        logits = class_logits(client, module, samples)
        if with_agreement:
            agreed = int((logits.argmax(1) == samples.labels).sum())
            client.report("holdout_agreement", agreed, len(samples))
        _report_by_class(client, "holdout_", logits, samples.labels)
        _report_ranking(client, "holdout_", logits, samples.labels)
        loss = nn.functional.cross_entropy(logits, samples.labels, reduction="sum")
        client.report("holdout_loss", loss, len(samples))


def _report_by_class(client: Client, prefix: str, logits: Tensor, labels: Tensor) -> None:
    """The counts behind each class's recall and F1, and behind the calibration error."""
    confidence, predicted = logits.softmax(1).max(1)
    right = predicted == labels
    # Taken as one sample of many labels, since torchmetrics otherwise builds a C×C table.
    hits, false_alarms, _, misses, support = multiclass_stat_scores(
        predicted[None], labels[None], logits.shape[1], None, 1, "samplewise", validate_args=False
    )[0].T
    client.report(f"{prefix}class_recall", hits, support)
    client.report(f"{prefix}class_f1", 2 * hits, 2 * hits + false_alarms + misses)
    bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = torch.zeros(CALIBRATION_BINS).index_add_(0, bins, confidence - right.float())
    client.report(f"{prefix}calibration_gaps", gaps, len(labels))


def _report_ranking(client: Client, prefix: str, logits: Tensor, labels: Tensor) -> None:
    """The counts behind AUROC, average precision, the confusion matrix and the best guess."""
    is_class, predicted = nn.functional.one_hot(labels, logits.shape[1]), logits.argmax(1)
    client.report(f"{prefix}brier", (logits.softmax(1) - is_class).square().sum(), len(labels))
    client.report(f"{prefix}class_shares", is_class.sum(0), len(labels))
    client.report(f"{prefix}scored", len(labels))
    if logits.shape[1] <= MOST_CLASSES_RANKED:
        confusion = multiclass_confusion_matrix(
            predicted, labels, logits.shape[1], validate_args=False
        )
        client.report(f"{prefix}confusion", confusion)
        client.report(f"{prefix}score_counts", _score_counts(logits, is_class))


def _score_counts(logits: Tensor, is_class: Tensor) -> Tensor:
    """[2, C, bins]: for each class, the samples of other classes and its own, by their log-odds."""
    classes, log_beliefs = logits.shape[1], logits.log_softmax(1)
    log_odds = (log_beliefs - (-log_beliefs.exp()).log1p()).nan_to_num()
    width = SCORE_BINS // classes
    bins = ((log_odds / SCORE_RANGE + 0.5) * width).clamp(0, width - 1).long()
    cells = (is_class * classes + torch.arange(classes)) * width + bins
    return cells.flatten().bincount(minlength=2 * classes * width).view(2, classes, -1)
