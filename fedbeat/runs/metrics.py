"""What is measured in a round or a stage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

TRAFFIC = ("bytes_down", "bytes_up")
# By the kind of target, its main metric on test rows, and that on held-out rows.
HEADLINES = {
    "classes": ("test_accuracy", "holdout_agreement"),
    "number": ("rmse", "holdout_rmse"),
    "survival": ("concordance", "holdout_concordance"),
    "labels": ("mean_average_precision", "holdout_mean_average_precision"),
}


class Headline(NamedTuple):
    """A run's main metric: that on its test rows if it has any, and else that on held-out rows."""

    name: str
    value: float | None

    @classmethod
    def of(cls, target: str, figure: Callable[[str], float | None]) -> "Headline":
        """Choose the metric for a kind of target. `figure` gives a metric's value by its name."""
        on_test, on_holdout = HEADLINES[target]
        name = on_holdout if figure(on_test) is None else on_test
        return cls(name, figure(name))


def target_kind(description: Mapping[str, Any]) -> str:
    """Return the kind of target that a stored description is of."""
    return (description.get("outcome") or {"kind": "classes"})["kind"]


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

    def merge(self, newer: "Metrics") -> "Metrics":
        """Return both sets of metrics in one. Where both have a value, the newer one counts."""
        clients = {
            name: self.clients.get(name, {}) | newer.clients.get(name, {})
            for name in self.clients | newer.clients
        }
        return Metrics(self.overall | newer.overall, clients, self.arrays | newer.arrays)

    def with_traffic_of(self, other: "Metrics") -> "Metrics":
        """Return these metrics with the other's byte counts added to their own."""
        traffic = {name: self.overall[name] + other.overall[name] for name in TRAFFIC}
        return self.merge(Metrics(traffic))

    def with_median(self, name: str) -> "Metrics":
        """Add `median_<name>` over the clients, if any of them reported that metric."""
        values = [metrics[name] for metrics in self.clients.values() if name in metrics]
        return self.merge(Metrics({f"median_{name}": median(values)})) if values else self


def without_prefix(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the metrics whose names start with the prefix, under the rest of their names."""
    return {name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)}
