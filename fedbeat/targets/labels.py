"""Any number of labels for each row, such as the tags of a text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedbeat.targets.target import Derivatives, Detail, MetricSums, Target

# It stands between a row's labels, and alone for a row that has none.
SEPARATOR = "|"


@dataclass(frozen=True)
class Labels(Target):
    """Labels are a 0 or 1 for each of the `names`, [N, L]. Raw predictions are their log-odds."""

    names: Sequence[str] = ()

    kind = "labels"

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        rows = [outcome.split(SEPARATOR) for outcome in outcomes]
        has_label = [[name in row for name in self.names] for row in rows]
        return torch.tensor(has_label).float().view(-1, self.outputs)

    @property
    def outputs(self) -> int:
        return len(self.names)

    def label_sums(self, labels: Tensor) -> Tensor:
        return torch.stack([(1 - labels).sum(0), labels.sum(0)]).long()

    def baseline(self, label_sums: Tensor) -> Tensor:
        return (label_sums + 1.0).log().diff(dim=0)[0]

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        predicted, has_label = raw.sigmoid(), labels.T[:, None]
        loss = (nn.functional.softplus(raw) - has_label * raw).sum(0)
        return Derivatives(loss, predicted - has_label, predicted * (1 - predicted))

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (nn.functional.softplus(outputs) - labels * outputs).sum(1)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        return {"test_loss": (self.losses(outputs, labels).sum(), len(labels))}
