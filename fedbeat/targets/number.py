"""A number for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedbeat.targets.target import Derivatives, Detail, MetricSums, Target


@dataclass(frozen=True)
class Number(Target):
    """Labels and raw predictions are values less their `centre`, over their `spread`, [N]."""

    centre: float = 0.0
    spread: float = 1.0

    kind = "number"

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        values = torch.tensor(list(map(float, outcomes)), dtype=torch.float64)
        return ((values - self.centre) / self.spread).float()

    @property
    def outputs(self) -> int:
        return 1

    def label_sums(self, labels: Tensor) -> Tensor:
        return torch.tensor([len(labels)])

    def baseline(self, label_sums: Tensor) -> Tensor:
        return torch.zeros(1)

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        loss = nn.functional.huber_loss(raw[0], labels.expand_as(raw[0]), reduction="none")
        return Derivatives(loss, (raw - labels).clamp(-1, 1), torch.ones_like(raw))

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.huber_loss(outputs[:, 0], labels.to(outputs), reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return self.centre + self.spread * outputs

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        errors = self.spread * (outputs[:, 0] - labels)
        return {
            "test_loss": (self.losses(outputs, labels).sum(), len(labels)),
            "mae": (errors.abs().sum(), len(labels)),
        }
