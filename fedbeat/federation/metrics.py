"""What clients measure, added up for the logs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from fedbeat.runs.metrics import Metrics, without_prefix
from fedbeat.targets.ranking import positive_class, ranking_metrics
from fedbeat.targets.target import RAW_SUM_PREFIXES, Target

# By name, a total and the count to divide it by. Both may be nested lists; no count means a sum.
Counts = Mapping[str, tuple[Any, Any]]

# What a metric's name starts with: for test, held-out and training rows, and clients' test rows.
ROW_PREFIXES = ("", "holdout_", "out_of_fold_", "client_")

# Metrics that follow from an array only once it is added up over all clients.
SUMMARIES: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "class_recall": ("mean_recall", fmean),
    "class_f1": ("macro_f1", fmean),
    "calibration_gaps": ("calibration_error", lambda gaps: sum(map(abs, gaps))),
    "class_shares": ("guess_accuracy", max),
}


class Tally:
    """Running totals and counts, overall and by client.

    Args:
        target: The target whose `summarize` derives further metrics from the totals.
    """

    def __init__(self, target: Target | None = None) -> None:
        self._target = target
        self.counts: dict[str, tuple[Any, Any]] = {}
        self._clients: dict[str, dict[str, tuple[Any, Any]]] = defaultdict(dict)

    def can_add(self, counts: Counts) -> bool:
        """Return whether these metrics have the same shapes as those added so far."""
        return all(
            _shapes(*pair) == _shapes(*self.counts[name])
            for name, pair in counts.items()
            if name in self.counts
        )

    def add(self, counts: Counts, client: str | None = None) -> None:
        """Add to the overall totals and, for metrics that are single numbers, to the client's."""
        for name, (total, count) in counts.items():
            accumulate(self.counts, name, _as_array(total), _as_array(count))
            if client is not None and not isinstance(total, list):
                accumulate(self._clients[client], name, total, count)

    def metrics(self, positive: int | None = None) -> Metrics:
        """Return each total over its count, with the metrics that follow from summed arrays.

        Args:
            positive: The positive class for ranking metrics. Give the run's own if the tally holds
                only some of the run's rows. By default it follows from the tally.
        """
        values = self._values(self.counts)
        positive = positive_class(values) if positive is None else positive
        for name in [name for name in values if name.endswith("score_counts")]:
            prefix = name.removesuffix("score_counts")
            ranking = ranking_metrics(np.array(values[name]), positive)
            values |= {prefix + metric: value for metric, value in ranking.items()}
        for name, entries in list(values.items()):
            for suffix, (summary, reduce) in SUMMARIES.items():
                if not name.endswith(suffix):
                    continue
                if defined := [entry for entry in entries if entry is not None]:
                    values[name.removesuffix(suffix) + summary] = reduce(defined)
        return Metrics(
            overall={name: value for name, value in values.items() if not isinstance(value, list)},
            clients={client: self._values(counts) for client, counts in self._clients.items()},
            arrays={name: value for name, value in values.items() if isinstance(value, list)},
        )

    def _values(self, counts: Counts) -> dict[str, Any]:
        """Return the totals over their counts. What the target derives replaces its raw sums."""
        values = _divide_totals(counts)
        if self._target is None:
            return values
        for prefix in ROW_PREFIXES:
            summary = self._target.summarize(without_prefix(values, prefix))
            values |= {prefix + name: value for name, value in summary.items()}
        raw = tuple(rows + sums for rows in ROW_PREFIXES for sums in RAW_SUM_PREFIXES)
        return {name: value for name, value in values.items() if not name.startswith(raw)}


def accumulate(counts: dict[str, tuple[Any, Any]], name: str, total: Any, count: Any) -> None:
    """Add a total and its count to the metric of this name, in place."""
    if name in counts:
        total = total + counts[name][0]
        count = None if count is None else count + counts[name][1]
    counts[name] = total, count


def as_lists(counts: Counts) -> dict[str, Any]:
    """Return the counts with tensors turned into lists and numbers, which JSON can hold."""
    return {
        name: [value.tolist() if hasattr(value, "tolist") else value for value in pair]
        for name, pair in counts.items()
    }


def _shapes(total: Any, count: Any) -> tuple[Any, ...]:
    # `np.shape` is slow on plain numbers, which most metrics are.
    return tuple(
        None if value is None else () if isinstance(value, int | float) else np.shape(value)
        for value in (total, count)
    )


def _as_array(value: Any) -> Any:
    return np.array(value) if isinstance(value, list) else value


def _divide_totals(counts: Counts) -> dict[str, Any]:
    """Return totals over counts. A count of zero drops a number, and makes an array entry None."""
    ratios = {}
    for name, (total, count) in counts.items():
        if isinstance(total, np.ndarray):
            ratios[name] = (total if count is None else np.ma.divide(total, count)).tolist()
        elif count != 0:
            ratios[name] = total if count is None else total / count
    return ratios
