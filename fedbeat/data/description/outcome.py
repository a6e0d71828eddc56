"""Agreeing on the `Target`, from counts of the clients' outcomes on a fixed grid."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import Histogram, count_in_bins
from fedbeat.data.description.small_counts import MIN_COUNT, Ask
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.labels import Labels
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival
from fedbeat.targets.survival_grid import round_up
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
        events, censored = (
            {float(time): count for time, count in counts.get(side, {}).items()}
            for side in ("events", "censored")
        )
        target = Survival.from_counts(events, censored, MIN_COUNT)
    return target_to_plain(target)


def count_outcomes(kind: str, outcomes: Sequence[str], rows: np.ndarray) -> dict[str, Any]:
    """Count a client's values or times in bins. `rows` are positions in `outcomes`."""
    if kind == "number":
        return {"all": count_in_bins(np.array(list(map(float, outcomes)))[rows])}
    times, events = Survival().encode(outcomes).numpy()[rows].T
    sides = {"events": times[events > 0], "censored": times[events == 0]}
    return {side: Counter(map(str, round_up(sides[side]).tolist())) for side in sides}
