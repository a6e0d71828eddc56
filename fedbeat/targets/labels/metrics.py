"""The metrics of L tags, from counts of a fixed shape that clients can add up."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from fedbeat.targets.class_metrics import count_by_log_odds
from fedbeat.targets.ranking import SCORE_RANGE, ranking_metrics
from fedbeat.targets.target import MetricSums

# The bins of log-odds are shared out among the tags, within these limits for each.
SCORE_BINS, MIN_BINS, MAX_BINS = 4000, 100, 400


def count_by_score(log_odds: Tensor, labels: Tensor) -> Tensor:
    """Count the rows without and with each tag by their log-odds, [2, L, bins], from [N, L]."""
    bin_count = min(max(SCORE_BINS // labels.shape[1], MIN_BINS), MAX_BINS)
    return count_by_log_odds(log_odds, labels, bin_count)


def bin_centres(bin_count: int) -> np.ndarray:
    """Return the log-odds in the middle of each bin of `count_by_score`."""
    return ((np.arange(bin_count) + 0.5) / bin_count - 0.5) * SCORE_RANGE


def decision_counts(is_predicted: Tensor, has_tag: Tensor) -> MetricSums:
    """Return the sums for each tag's precision, recall and F1, and for micro F1, from [N, L]."""
    hits, predicted, tagged = (is_predicted & has_tag).sum(0), is_predicted.sum(0), has_tag.sum(0)
    return {
        "label_precision": (hits, predicted),
        "label_recall": (hits, tagged),
        "label_f1": (2 * hits, predicted + tagged),
        "micro_f1": (2 * hits.sum(), (predicted + tagged).sum()),
    }


def ranking_counts(log_odds: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums for AUROC and average precision, from [N, L].

    The mean average precision is that of these rows alone, for the results by client. Over all
    clients, `summarize_tags` replaces it.
    """
    counts = count_by_score(log_odds, labels)
    precisions = _without_none(_rank_by_tag(counts.numpy())["average_precision"])
    return {
        "raw_tag_counts": (counts, None),
        "mean_average_precision": (math.fsum(precisions), len(precisions)),
    }


def summarize_tags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics that follow from all clients' sums, by tag and as means over the tags.

    A tag that no scored row has gets None, and is left out of the means.
    """
    counts = np.array(values["raw_tag_counts"])
    support = counts[1].sum(1).round().astype(int).tolist()
    f1_scores = [f1 if rows else None for f1, rows in zip(values["label_f1"], support, strict=True)]
    metrics: dict[str, Any] = {"label_support": support}
    for name, scores in (_rank_by_tag(counts) | {"f1": f1_scores}).items():
        metrics[f"label_{name}"] = scores
        if defined := _without_none(scores):
            metrics["macro_f1" if name == "f1" else f"mean_{name}"] = fmean(defined)
    return metrics


def _rank_by_tag(counts: np.ndarray) -> dict[str, list[float | None]]:
    """Return each tag's AUROC and average precision, from `count_by_score`.

    A tag that no row has gets neither. One that every row has gets no AUROC, and a precision of 1.
    """
    rankings = [
        {"average_precision": 1.0} | ranking_metrics(counts[:, [tag]]) if is_present else {}
        for tag, is_present in enumerate(counts[1].any(1))
    ]
    names = "auroc", "average_precision"
    return {name: [ranking.get(name) for ranking in rankings] for name in names}


def _without_none(scores: list[float | None]) -> list[float]:
    return [score for score in scores if score is not None]
