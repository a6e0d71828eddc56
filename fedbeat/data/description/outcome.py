"""Agreeing on the `Target`, from counts of the clients' outcomes on a fixed grid."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import MAX_PASSES, Histogram, count_in_bins
from fedbeat.data.description.small_counts import MIN_COUNT, Ask
from fedbeat.errors import require
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.labels import Labels
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival
from fedbeat.targets.survival.grid import round_up


def agree_on_outcome(kind: str, tags: Sequence[str], ask: Ask) -> dict[str, Any] | None:
    """Return the schema's `outcome`, which classes do not need."""
    if kind == "classes":
        return None
    if kind == "labels":
        return target_to_plain(Labels(list(tags)))
    return target_to_plain(_agree_on_number(ask) if kind == "number" else _agree_on_survival(ask))


def count_outcomes(
    values: np.ndarray, origin: float, events: np.ndarray | None, groups: np.ndarray | None
) -> dict[str, dict[str, int]]:
    """Count a client's values, [N], in bins from `origin`, or with `events` its rounded times.

    A group counts once in a bin of values, so that one person's rows cannot have it counted finely.
    """
    if events is None:
        return {"values": count_in_bins(values, origin, groups)}
    times = round_up(values)
    return {
        "events": dict(Counter(map(str, times[events].tolist()))),
        "censored": dict(Counter(map(str, times[~events].tolist()))),
        "sizes": {"rows": len(values), "groups": len(values if groups is None else set(groups))},
    }


def _agree_on_number(ask: Ask) -> Number:
    """Find the median and the spread. Values that crowd into one bin are counted again from it."""
    origin = 0.0
    for _ in range(MAX_PASSES):
        values = Histogram.of(ask({"task": "count_outcomes", "origin": origin})["values"], origin)
        if not values.is_coarse:
            break
        origin = values.median
    return Number(values.median, values.spread)


def _agree_on_survival(ask: Ask) -> Survival:
    """Choose the time grid, each of whose intervals holds the rows of about ten groups or more."""
    counts = ask({"task": "count_outcomes", "origin": 0.0})
    events, censored = (
        {float(time): count for time, count in counts.get(side, {}).items()}
        for side in ("events", "censored")
    )
    require(
        events,
        "No training row has an event, so there is nothing to learn. If another code than 1 "
        "marks the event, give it as --data.event_value.",
    )
    rows_per_group = counts["sizes"]["rows"] / counts["sizes"]["groups"]
    return Survival.from_counts(events, censored, MIN_COUNT * rows_per_group)
