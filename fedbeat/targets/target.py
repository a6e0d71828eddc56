"""The loss and the metrics that a learner needs of an outcome. Only classes are implemented."""

from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

# By the name of a metric: a total, and the count to divide it by, or None for a plain sum.
MetricSums = dict[str, tuple[Any, Any]]
# brief: the loss and the main metric. standard: those of every round. full: those of a report.
Detail = Literal["brief", "standard", "full"]


class Derivatives(NamedTuple):
    """The loss of M models on N rows, and its derivatives by their O raw predictions.

    The derivatives must keep to these ranges, since trees sum them as 32-bit integers.

    Args:
        loss: [M, N].
        gradient: [O, M, N], from -1 to 1.
        hessian: The Hessian's diagonal, [O, M, N], from 0 to 1.
    """

    loss: Tensor
    gradient: Tensor
    hessian: Tensor


class Target(Protocol):
    """A kind of outcome. Its `labels` are a tensor whose first axis is the rows.

    A *raw prediction* is what a linear model or a tree adds to, such as the log-odds. Raw
    predictions have their outputs on the first axis, since sums over a short last axis are slow.
    """

    @property
    def outputs(self) -> int:
        """The number of raw predictions for a row, O: 1 for two classes, and C for more."""

    def label_sums(self, labels: Tensor) -> Tensor:
        """Return the sums over rows from which `baseline` follows. Their shape is fixed."""

    def baseline(self, label_sums: Tensor) -> Tensor:
        """Return the best raw prediction that ignores the inputs, [O]."""

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        """Return the loss and its derivatives at `raw`, [O, M, N], row by row."""

    def network_outputs(self, raw: Tensor) -> Tensor:
        """Map raw predictions, [..., O], linearly to what a network gives, such as logits."""

    def predict(self, outputs: Tensor) -> Tensor:
        """Turn a network's outputs into what a user is told, such as probabilities."""

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        """Return the sums from which the metrics of a network's outputs, [N, ...], follow."""
