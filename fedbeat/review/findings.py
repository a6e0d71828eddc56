"""Summarising an audit for one client: how many labels to check, and how labels go wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedbeat.inference.label_scores import ScoredLabels
from fedbeat.noise.likelihood import disputed_share
from fedbeat.targets.ranking import wilson_interval

# A label is worth checking if it is more likely wrong than right.
WORTH_CHECKING = 0.5
# A client's commonest mistake is named only if its expected count and share reach both of these.
MIN_MISTAKE_COUNT, MIN_MISTAKE_SHARE = 3, 0.01


@dataclass(frozen=True)
class ClientFinding:
    """The audit's summary of one client.

    Args:
        labels: The number of the client's labels.
        worth_checking: How many labels are more likely wrong than right.
        low: The share of wrong labels that there is evidence for.
        high: The share of labels that the model disputes, which includes the model's own errors.
            `low` and `high` are widened by their sampling error.
        commonest_mistake: As (true class, label), or None if all mistakes are rare.
        is_outvoted: Whether the client's labels were left out of training.
    """

    labels: int
    worth_checking: int
    low: float
    high: float
    commonest_mistake: tuple[str, str] | None
    is_outvoted: bool

    @classmethod
    def of(cls, scored: ScoredLabels, classes: Sequence[str]) -> "ClientFinding":
        count = len(scored.labels)
        noise_rate = float(scored.scores.mean())
        low, high = sorted([noise_rate, disputed_share(scored.logits, scored.labels)])
        return cls(
            labels=count,
            worth_checking=int((scored.scores > WORTH_CHECKING).sum()),
            low=max(wilson_interval(low, count)[0], 0),
            high=min(wilson_interval(high, count)[1], 1),
            commonest_mistake=_find_commonest_mistake(scored, classes),
            is_outvoted=scored.is_outvoted,
        )


def _find_commonest_mistake(scored: ScoredLabels, classes: Sequence[str]) -> tuple[str, str] | None:
    # The table has a row only for each label that the client uses, since C×C may be too large.
    used_labels, label_indices = scored.labels.unique(return_inverse=True)
    expected_counts = torch.zeros(len(used_labels), len(classes))
    expected_counts.index_add_(0, label_indices, scored.mistake_probabilities.float())
    if expected_counts.max() < max(MIN_MISTAKE_COUNT, MIN_MISTAKE_SHARE * len(scored.labels)):
        return None
    label_index, true_class = divmod(int(expected_counts.argmax()), len(classes))
    return classes[true_class], classes[used_labels[label_index]]
