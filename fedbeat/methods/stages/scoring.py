"""Scoring a classifier where the data is."""

import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_stat_scores

from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client

CALIBRATION_BINS = 15


def class_logits(client: Client, module: nn.Module, samples: Samples) -> Tensor:
    """The logits of the clients' classes, without those that only the public data has."""
    return client.predict(module, samples)[:, : client.description.num_classes]


def report_test(client: Client, module: nn.Module, samples: Samples, by_class: bool = True) -> None:
    logits = class_logits(client, module, samples)
    loss = nn.functional.cross_entropy(logits, samples.labels, reduction="sum")
    client.report("test_accuracy", (logits.argmax(1) == samples.labels).sum(), len(samples))
    client.report("test_loss", loss, len(samples))
    if by_class and samples:
        _report_by_class(client, "", logits, samples.labels)


def report_agreement(client: Client, name: str, module: nn.Module, samples: Samples) -> int:
    """Report the share of samples whose label the module predicts, and return their number."""
    agreed = int((class_logits(client, module, samples).argmax(1) == samples.labels).sum())
    client.report(name, agreed, len(samples))
    return agreed


def report_holdout_by_class(client: Client, module: nn.Module) -> None:
    if samples := client.holdout:
        _report_by_class(client, "holdout_", class_logits(client, module, samples), samples.labels)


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
