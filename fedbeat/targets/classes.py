"""One class for each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.targets.class_metrics import class_counts, overall_counts, ranking_counts
from fedbeat.targets.target import Derivatives, MetricSums


@dataclass(frozen=True)
class Classes:
    """Labels are class numbers, [N], and the loss is cross-entropy.

    Raw predictions are logits. For two classes there is only one: the log-odds of the second.
    """

    count: int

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
        of_label = probabilities.gather(0, labels.expand(1, *raw.shape[1:]))[0]
        is_label = labels == torch.arange(self.count)[-self.outputs :, None, None]
        modelled = probabilities[-self.outputs :]
        loss = -of_label.clamp_(min=1e-30).log_()
        return Derivatives(loss, modelled - is_label.float(), modelled * (1 - modelled))

    def probabilities(self, raw: Tensor) -> Tensor:
        """Return the softmax, [C, M, N], of raw predictions, [O, M, N].

        A row's result must not depend on its place among the rows. NumPy sums the classes, since
        torch adds up the last few rows of a tensor in another order than the rest.
        """
        logits = torch.cat([-raw, raw]) / 2 if self.count == 2 else raw.contiguous()
        odds = (logits - logits.amax(0)).exp_()
        return odds.div_(torch.from_numpy(odds.numpy().sum(0)))

    def network_outputs(self, raw: Tensor) -> Tensor:
        return torch.cat([-raw, raw], -1) / 2 if self.count == 2 else raw

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.count].softmax(1)

    def metric_sums(self, outputs: Tensor, labels: Tensor, in_full: bool) -> MetricSums:
        sums = overall_counts(outputs, labels)
        if in_full and len(labels):
            sums |= class_counts(outputs, labels) | ranking_counts(outputs, labels)
        return sums
