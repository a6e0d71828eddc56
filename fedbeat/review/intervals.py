"""A target's main metrics with 95% intervals, by a jackknife that keeps groups of rows together."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit
from torch import Tensor

from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.population import Population
from fedbeat.federation.metrics import Counts, Tally, as_lists
from fedbeat.reports.cells import INTERVAL
from fedbeat.reports.metric_names import IN_OUTCOME_UNITS, format_metric
from fedbeat.targets.ranking import Z_95, wilson_interval
from fedbeat.targets.target import Detail, Target

BLOCKS = 20
# By the kind of target, the metrics by which sets of rows are compared. The first needs no
# threshold and no calibration.
MAIN_METRICS = {
    "classes": ("auroc", "test_accuracy"),
    "number": ("rmse", "mae", "coverage"),
    "survival": ("concordance",),
    "labels": ("mean_average_precision", "mean_auroc"),
}
Interval = tuple[float, float, float]  # The value, and its lower and upper bound.


def estimate_metrics(
    target: Target, outputs: Tensor, labels: Tensor, units: Tensor, positive: int
) -> dict[str, Interval]:
    """Return those main metrics that the rows define, with their intervals.

    Args:
        units: The number of each row's group, from 0, [N]. Blocks of groups are left out in turn.
    """

    def measure(*sums: Counts) -> Mapping[str, float]:
        tally = Tally(target)
        for part in sums:
            tally.add(part)
        return tally.metrics(positive).overall

    def sum_up(is_chosen: Tensor) -> Counts:
        detail: Detail = "full" if "auroc" in MAIN_METRICS[target.kind] else "standard"
        return as_lists(target.metric_sums(outputs[is_chosen], labels[is_chosen], detail))

    total, negated_blocks, blocks = Tally(), [], units % BLOCKS
    for block in blocks.unique():
        sums = sum_up(blocks == block)
        total.add(sums)
        negated_blocks.append({name: tuple(map(_negate, pair)) for name, pair in sums.items()})
    values = measure(sum_up(blocks >= 0))  # Concordance is more exact when summed in one piece.
    replicates = [measure(total.counts, block) for block in negated_blocks]
    degrees, estimates = len(replicates) - 1, {}
    for name in values.keys() & MAIN_METRICS[target.kind]:
        value = values[name]
        error = math.sqrt(degrees * np.var([other.get(name, value) for other in replicates]))
        error *= stdtrit(degrees, 0.975) / Z_95
        if name in IN_OUTCOME_UNITS:
            factor = math.exp(Z_95 * error / value) if value else 1.0
            estimates[name] = value, value / factor, value * factor
        else:  # A share, on as many independent rows as would give this error.
            count = value * (1 - value) / error**2 if 0 < value < 1 and error > 1e-9 else None
            estimates[name] = value, *wilson_interval(value, count or int(units.max()) + 1)
    return estimates


def interval_cells(
    population: Population,
    target: Target,
    rows: Tensor,
    outputs: Tensor,
    labels: Tensor,
    positive: int,
    names: Sequence[str],
) -> list[str]:
    """Return a table's cells for these metrics, unless they would tell of a few rows' outcomes."""
    units = population.units(rows)
    commonest = target.label_sums(labels).flatten().sort().values[-2:]
    if len(units.unique()) < MIN_COUNT or commonest.min() < MIN_COUNT:
        return ["too few"] * len(names)
    estimates = estimate_metrics(target, outputs, labels, units, positive)
    return [
        INTERVAL.format(*(format_metric(name, value) for value in estimates[name]))
        if name in estimates
        else "not defined"
        for name in names
    ]


def _negate(value: Any) -> Any:
    return None if value is None else np.negative(value)
