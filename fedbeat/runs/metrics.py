"""What is measured in a round or a stage."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any

TRAFFIC = ("bytes_down", "bytes_up")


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
