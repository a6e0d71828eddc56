"""What clients measure, added up for the logs."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

import numpy as np

from fedbeat.targets.ranking import positive_class, ranking_metrics

TRAFFIC = ("bytes_down", "bytes_up")

# By name, a total and the count to divide it by. Both may be nested lists; no count means a sum.
Counts = Mapping[str, tuple[Any, Any]]

# Metrics that follow from an array only once it is added up over all clients.
_SUMMARIES: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "class_recall": ("mean_recall", fmean),
    "class_f1": ("macro_f1", fmean),
    "calibration_gaps": ("calibration_error", lambda gaps: sum(map(abs, gaps))),
    "class_shares": ("guess_accuracy", max),
}


@dataclass(frozen=True)
class Metrics:
    """The measurements of one round, or of a finished stage.

    Args:
        overall: Numbers over all clients.
        clients: Each client's own numbers.
        arrays: Lists and matrices over all clients, such as the recall of each class.
    """

    overall: dict[str, float] = field(default_factory=dict)
    clients: dict[str, dict[str, float]] = field(default_factory=dict)
    arrays: dict[str, list[Any]] = field(default_factory=dict)

    def updated(self, newer: "Metrics") -> "Metrics":
        clients = {
            name: self.clients.get(name, {}) | newer.clients.get(name, {})
            for name in self.clients | newer.clients
        }
        return Metrics(self.overall | newer.overall, clients, self.arrays | newer.arrays)

    def with_traffic_of(self, other: "Metrics") -> "Metrics":
        """The same, with the other's bytes added."""
        return self.updated(Metrics({n: self.overall[n] + other.overall[n] for n in TRAFFIC}))

    def with_median(self, name: str) -> "Metrics":
        """Add `median_<name>` over the clients, if any of them reported that metric."""
        values = [own[name] for own in self.clients.values() if name in own]
        return self.updated(Metrics({f"median_{name}": median(values)})) if values else self


class Tally:
    """Running totals and counts, overall and by client."""

    def __init__(self) -> None:
        self.counts: dict[str, tuple[Any, Any]] = {}
        self._clients: dict[str, dict[str, tuple[Any, Any]]] = defaultdict(dict)

    def fits(self, counts: Counts) -> bool:
        """Whether these can be added to what is there."""
        return all(
            _form(*pair) == _form(*self.counts[name])
            for name, pair in counts.items()
            if name in self.counts
        )

    def add(self, counts: Counts, client: str | None = None) -> None:
        for name, (total, count) in counts.items():
            accumulate(self.counts, name, _numeric(total), _numeric(count))
            if client is not None and not isinstance(total, list):
                accumulate(self._clients[client], name, total, count)

    def metrics(self, positive: int | None = None) -> Metrics:
        """Divide the totals. With only some of a run's rows, give the run's `positive` class."""
        values = _ratios(self.counts)
        positive = positive_class(values) if positive is None else positive
        for name in [each for each in values if each.endswith("score_counts")]:
            ranking = ranking_metrics(np.array(values[name]), positive)
            values |= {name.removesuffix("score_counts") + own: v for own, v in ranking.items()}
        for name, entries in list(values.items()):
            for ending, (summary, reduce) in _SUMMARIES.items():
                if name.endswith(ending) and (known := [e for e in entries if e is not None]):
                    values[name.removesuffix(ending) + summary] = reduce(known)
        return Metrics(
            overall={name: each for name, each in values.items() if not isinstance(each, list)},
            clients={client: _ratios(counts) for client, counts in self._clients.items()},
            arrays={name: each for name, each in values.items() if isinstance(each, list)},
        )


def accumulate(counts: dict[str, tuple[Any, Any]], name: str, total: Any, count: Any) -> None:
    if name in counts:
        total = total + counts[name][0]
        count = None if count is None else count + counts[name][1]
    counts[name] = total, count


def as_lists(counts: Counts) -> dict[str, Any]:
    """With tensors as lists and numbers, as they travel."""
    return {
        name: [each.tolist() if hasattr(each, "tolist") else each for each in pair]
        for name, pair in counts.items()
    }


def _form(total: Any, count: Any) -> tuple[Any, ...]:
    return tuple(
        None if each is None else () if isinstance(each, int | float) else np.shape(each)
        for each in (total, count)
    )


def _numeric(value: Any) -> Any:
    return np.array(value) if isinstance(value, list) else value


def _ratios(counts: Counts) -> dict[str, Any]:
    """Totals over counts. With a count of zero, a number is left out and an entry is None."""
    ratios = {}
    for name, (total, count) in counts.items():
        if isinstance(total, np.ndarray):
            ratios[name] = (total if count is None else np.ma.divide(total, count)).tolist()
        elif count != 0:
            ratios[name] = total if count is None else total / count
    return ratios
