"""Agreeing on the `Target`, from counts of the clients' outcomes on a fixed grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import Histogram, count_in_bins
from fedbeat.data.description.small_counts import Ask
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.labels import Labels
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival
from fedbeat.targets.target import Target


def agree_on_outcome(kind: str, names: Sequence[str], ask: Ask) -> dict[str, Any] | None:
    """Return the schema's `outcome`, which classes do not need."""
    target: Target
    if kind == "classes":
        return None
    if kind == "labels":
        target = Labels(list(names))
    elif kind == "number":
        values = Histogram.of(ask({"task": "count_outcomes"})["all"])
        target = Number(values.median, values.spread)
    else:
        counts = ask({"task": "count_outcomes"})
        times, events = Histogram.of(counts["all"]), Histogram.of(counts["events"])
        at_risk = times.counts[::-1].cumsum()[::-1][times.edges.searchsorted(events.edges)]
        target = Survival(events.edges.tolist(), (events.counts / at_risk).cumsum().tolist())
    return target_to_plain(target)


def count_outcomes(kind: str, outcomes: Sequence[str], rows: np.ndarray) -> dict[str, Any]:
    """Count a client's values or times in bins. `rows` are positions in `outcomes`."""
    if kind == "number":
        return {"all": count_in_bins(np.array(list(map(float, outcomes)))[rows])}
    times, events = Survival().encode(outcomes).numpy()[rows].T
    return {"all": count_in_bins(times), "events": count_in_bins(times[events > 0])}
