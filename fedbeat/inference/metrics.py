"""Metrics of a finished model, computed where the data is."""

from collections.abc import Iterable

from torch import Tensor

from fedbeat.federation.metrics import Tally, as_lists
from fedbeat.runs.metrics import HEADLINES, Metrics
from fedbeat.targets.target import Target


def score_outputs(
    target: Target, batches: Iterable[tuple[Tensor, Tensor]], positive: int | None = None
) -> Metrics:
    """Return all metrics over batches of a network's outputs and their labels.

    Args:
        positive: The run's positive class, for batches that hold too few rows to show it.
    """
    tally = Tally(target)
    for outputs, labels in batches:
        tally.add(as_lists(target.metric_sums(outputs, labels, "full")))
    return tally.metrics(positive)


def score_headline(target: Target, outputs: Tensor, labels: Tensor) -> float | None:
    """Return the target's main metric, or None where these rows leave it undefined."""
    return score_outputs(target, [(outputs, labels)]).overall.get(HEADLINES[target.kind][0])
