"""Metrics of pseudo-labels and of an estimate of T. They reach the logs, and no decision."""

import torch
from torch import Tensor

from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.noise.evidence import MAX_CLASSES_FOR_FULL_T

# The arrays `*_by_threshold` have an entry for each of 0, 0.05, ..., 0.95.
THRESHOLDS = torch.arange(20) / 20


def report_extraction(
    client: Client, confidence: Tensor, pseudo_label: Tensor, threshold: Tensor | float
) -> None:
    """Report how many training samples pass the threshold, and how many of those are right."""
    is_kept = confidence >= threshold
    is_kept_by_threshold = confidence >= THRESHOLDS[:, None]
    client.report("extracted", is_kept.sum())
    client.report("extracted_by_threshold", is_kept_by_threshold.sum(1))
    if client.truth is not None:
        is_right = pseudo_label == client.truth.labels[client.train.rows]
        client.report("pseudo_label_accuracy", (is_kept & is_right).sum(), is_kept.sum())
        right_by_threshold = (is_kept_by_threshold & is_right).sum(1)
        client.report("accuracy_by_threshold", right_by_threshold, is_kept_by_threshold.sum(1))


def report_transition(client: Client, estimator: TransitionEstimator, extracted: Samples) -> None:
    """Report the mean estimated T(x) and, in a simulation, the true T and their distance.

    Each training sample counts with the row of its true class. Without true labels, each extracted
    one counts with the row of its pseudo-label. The distance is the total variation, from 0 to 1.
    """
    if client.truth is None:
        samples = extracted.with_targets(extracted.targets[1])
    else:
        samples = client.train.with_targets(client.truth.labels[client.train.rows])
    _report_rows(client, client.predict(estimator, samples, estimator.log_rows).exp(), samples)


def report_shared_transition(client: Client, transition: Tensor) -> None:
    """Do as `report_transition` does for one T, [C, C]. A label stands in for its pseudo-label."""
    samples = client.train
    if client.truth is not None:
        samples = samples.with_targets(client.truth.labels[samples.rows])
    _report_rows(client, transition[samples.labels], samples)


def _report_rows(client: Client, estimated: Tensor, samples: Samples) -> None:
    _report_mean_rows(client, "estimated_transition", estimated, samples.labels)
    if client.truth is not None:
        true = client.truth.transition(samples.rows, samples.labels)
        _report_mean_rows(client, "true_transition", true, samples.labels)
        client.report("transition_error", (estimated - true).abs().sum() / 2, len(samples))


def _report_mean_rows(client: Client, name: str, rows: Tensor, labels: Tensor) -> None:
    """Report the mean of the samples' rows of T, [N, C], for each label, as one matrix."""
    classes = client.description.num_classes
    if classes <= MAX_CLASSES_FOR_FULL_T:
        totals = torch.zeros(classes, classes).index_add_(0, labels, rows)
        client.report(name, totals, labels.bincount(minlength=classes)[:, None])
