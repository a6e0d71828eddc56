"""One class for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.errors import require
from fedbeat.targets.class_metrics import class_counts, overall_counts, ranking_counts
from fedbeat.targets.target import Derivatives, Detail, MetricSums, PredictionOptions, Target


def two_class_logits(log_odds: Tensor, dim: int) -> Tensor:
    """Return two logits that sum to zero along `dim`, from the log-odds of the second class."""
    return torch.cat([-log_odds, log_odds], dim) / 2


@dataclass(frozen=True)
class Classes(Target):
    """Labels are class numbers, [N], and the loss is cross-entropy.

    Raw predictions are logits. For two classes there is only one: the log-odds of the second.
    """

    count: int

    kind = "classes"
    prediction_options = ("probabilities", "threshold")

    def encode(self, outcomes: Sequence[str]) -> Tensor:
        """Return each class's number. The readers hand over all classes, in order."""
        return torch.arange(len(outcomes))

    @property
    def width(self) -> int:
        return self.count

    @property
    def outputs(self) -> int:
        return 1 if self.count == 2 else self.count

    def label_sums(self, labels: Tensor) -> Tensor:
        return labels.bincount(minlength=self.count)

    def baseline(self, label_sums: Tensor) -> Tensor:
        log_counts = (label_sums + 1.0).log()
        return log_counts.diff() if self.count == 2 else log_counts - log_counts.mean()

    def derivatives(self, raw: Tensor, labels: Tensor) -> Derivatives:
        probabilities = self.probabilities(raw)
        label_probability = probabilities.gather(0, labels.expand(1, *raw.shape[1:]))[0]
        is_label = labels == torch.arange(self.count)[-self.outputs :, None, None]
        predicted = probabilities[-self.outputs :]
        loss = -label_probability.clamp_(min=1e-30).log_()
        return Derivatives(loss, predicted - is_label.float(), predicted * (1 - predicted))

    def probabilities(self, raw: Tensor) -> Tensor:
        """Return the softmax, [C, M, N], of raw predictions, [O, M, N]."""
        logits = two_class_logits(raw, 0) if self.count == 2 else raw.contiguous()
        odds = (logits - logits.amax(0)).exp_()
        return odds.div_(sum_over_classes(odds))

    def network_outputs(self, raw: Tensor) -> Tensor:
        return two_class_logits(raw, -1) if self.count == 2 else raw

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, labels, reduction="none")

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.count].softmax(1)

    def prediction_columns(
        self, outputs: Tensor, options: PredictionOptions
    ) -> dict[str, list[Any]]:
        """Return the `label`, its probability as `confidence`, and on request `p_<class>`."""
        probabilities = self.predict(outputs)
        labels = probabilities.argmax(1)
        if options.threshold is not None:
            require(self.count == 2, f"A threshold needs two classes, and there are {self.count}.")
            labels = (probabilities[:, 1] >= options.threshold).long()
        rounded = probabilities.double().round(decimals=6)
        columns = {
            "label": [options.classes[label] for label in labels.tolist()],
            "confidence": rounded.gather(1, labels[:, None])[:, 0].tolist(),
        }
        if options.probabilities:
            names = (f"p_{name}" for name in options.classes)
            columns |= zip(names, rounded.T.tolist(), strict=True)
        return columns

    def metric_sums(self, outputs: Tensor, labels: Tensor, detail: Detail) -> MetricSums:
        logits = outputs[:, : self.count]  # FedMD's networks also score the public data's classes.
        sums = overall_counts(logits, labels)
        if detail != "brief":
            sums |= class_counts(logits, labels)
        if detail == "full":
            sums |= ranking_counts(logits, labels)
        return sums


def sum_over_classes(values: Tensor) -> Tensor:
    """Sum [C, M, N] to [M, N], so that a row's result does not depend on its place among the rows.

    NumPy does the sum, since torch adds up a tensor's last few rows in another order than the rest.
    """
    return torch.from_numpy(values.numpy().sum(0))
