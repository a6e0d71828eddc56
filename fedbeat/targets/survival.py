"""A time to an event, which for some rows had not happened when they were last seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.targets.target import Derivatives, Detail, MetricSums, Target

# It follows the time of a row whose event was not seen, as in "245+".
CENSORED = "+"


@dataclass(frozen=True)
class Survival(Target):
    """Labels are a time and whether the event happened then, [N, 2]. Hazards are proportional.

    The raw prediction is the log of a row's hazard over the baseline hazard.

    Args:
        times: The shared grid, ascending.
        hazards: The baseline's cumulative hazard at those times.
    """

    times: Sequence[float] = (1.0,)
    hazards: Sequence[float] = (1.0,)

    kind = "survival"

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        pairs = [(float(text.removesuffix(CENSORED)), text[-1] != CENSORED) for text in outcomes]
        return torch.tensor(pairs).view(-1, 2)

    @property
    def outputs(self) -> int:
        return 1

    def label_sums(self, labels: Tensor) -> Tensor:
        return torch.tensor([len(labels)])

    def baseline(self, label_sums: Tensor) -> Tensor:
        return torch.zeros(1)

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        expected, event = raw.exp() * self._cumulative_hazard(labels[:, 0]), labels[:, 1]
        loss = (expected - event * raw)[0]
        return Derivatives(loss, (expected - event).clamp(max=1), expected.clamp(max=1))

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        risk = outputs[:, 0]
        return risk.exp() * self._cumulative_hazard(labels[:, 0]) - labels[:, 1] * risk

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        return {"test_loss": (self.losses(outputs, labels).sum(), len(labels))}

    def _cumulative_hazard(self, times: Tensor) -> Tensor:
        steps = torch.searchsorted(times.new_tensor(self.times), times.contiguous())
        return times.new_tensor(self.hazards)[steps.clamp(max=len(self.times) - 1)]
