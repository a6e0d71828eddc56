"""What a cohort keeps in memory while its candidate models are blended."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fedbeat.federation.client.cohort import Cohort
from fedbeat.federation.message import Message, Tensors
from fedbeat.methods.stages.blend.likelihood import Labels, for_each, logits_of, transitions_of
from fedbeat.methods.stages.blend.regression import out_of_fold_logits
from fedbeat.methods.stages.blend.scores import out_of_fold_scores
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.modules.beliefs import with_trust


class Candidates:
    """Each round begins by renewing it, so none of it needs to be on disk.

    Attributes:
        logits: Out of fold, [N, candidates, C].
        columns: For each sample, the column of its client's T that its label picks, [C, N].
    """

    logits: Tensor

    def __init__(self, cohort: Cohort) -> None:
        self.labels = Labels(
            cohort.joined(lambda client: client.train.labels),
            cohort.sizes,
            cohort.by_row(lambda client: not is_outvoted(client, "vote")),
            cohort.joined(lambda client: client.trusted),
        )
        self.columns: Tensor | None = None
        self._of_trees: list[Tensor] = []

    def renew(self, cohort: Cohort, message: Message, with_linear: bool) -> None:
        """The trees never change, so they are followed once."""
        if not self._of_trees and (binning := message.group("binning")):
            self._of_trees = [out_of_fold_scores(cohort, binning, message.group("trees"))]
        linear = [out_of_fold_logits(cohort, message)] if with_linear else []
        self.logits = torch.stack([*linear, *self._of_trees], 1)

    def judged(self, mixture: Tensors) -> tuple[Sequence[Tensor], Iterable[Tensor | None]]:
        """For each client, the mixture's logits, and its T if labels go wrong."""
        own, sizes = for_each(mixture, self.labels), list(self.labels.sizes)
        logits = logits_of(own, self.logits, self.labels)
        is_noisy = "noise" in mixture
        return logits.split(sizes), (
            transitions_of(own, logits, self.labels) if is_noisy else [None] * len(sizes)
        )

    def settle(self, mixture: Tensors) -> None:
        own, labels = for_each(mixture, self.labels), self.labels
        transitions = transitions_of(own, logits_of(own, self.logits, labels), labels)
        pairs = zip(transitions, labels.values.split(list(labels.sizes)), strict=True)
        log_columns = torch.cat([transition.T[given] for transition, given in pairs]).log()
        self.columns = (
            with_trust(log_columns, labels.values, labels.is_trusted).exp().T.contiguous()
        )

    def shifts(self, mixture: Tensors) -> Tensor:
        """What to add to the logits, [N, C], for the beliefs to add up to each client's counts."""
        labels, everyone = self.labels, self.labels.is_counted
        logits = logits_of(for_each(mixture, labels), self.logits, labels)
        is_label = labels.values[:, None] == torch.arange(logits.shape[1])
        counts = labels.summed(is_label, everyone)
        steps = torch.tensor([2 * math.ceil(math.log2(2 + size)) for size in labels.sizes])
        shifts = torch.zeros(counts.shape)
        for step in range(int(steps.max())):
            expected = labels.summed((logits + labels.spread(shifts)).softmax(1), everyone)
            shifts += ((counts + 1) / (expected + shifts.exp())).log() * (step < steps)[:, None]
        return labels.spread(shifts)
