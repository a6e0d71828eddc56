"""An audit in a few numbers: how many labels to check, whose they are, and how they go wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedbeat.inference.judging import Judged
from fedbeat.targets.ranking import wilson_interval

# A label is worth checking if it is more likely wrong than right.
WORTH_CHECKING = 0.5
# A client's commonest mistake is named if it is expected so often, and in this share of its labels.
HABIT_COUNT, HABIT_SHARE = 3, 0.01


@dataclass(frozen=True)
class ClientFinding:
    """What an audit finds of one client.

    Args:
        labels: The number of its labels.
        worth_checking: How many of them are more likely wrong than right.
        low: The share of wrong labels that there is evidence for.
        high: The share of labels that the model disputes, which includes the model's own errors.
            Both ends are widened by their sampling error.
        habit: Its commonest mistake, as the true class and the label given, if it has one.
        is_outvoted: Whether its labels were left out of training.
    """

    labels: int
    worth_checking: int
    low: float
    high: float
    habit: tuple[str, str] | None
    is_outvoted: bool

    @classmethod
    def of(cls, own: Judged, classes: Sequence[str]) -> "ClientFinding":
        count = len(own.labels)
        low, high = sorted([own.scores.mean(), (own.predicted != own.labels).double().mean()])
        given, places = own.labels.unique(return_inverse=True)
        wrong = own.belief.scatter(1, own.labels[:, None], 0)
        mistakes = torch.zeros(len(given), len(classes)).index_add_(0, places, wrong.float())
        place, true = divmod(int(mistakes.argmax()), len(classes))
        is_habit = mistakes.max() >= max(HABIT_COUNT, HABIT_SHARE * count)
        return cls(
            labels=count,
            worth_checking=int((own.scores > WORTH_CHECKING).sum()),
            low=max(wilson_interval(float(low), count)[0], 0),
            high=min(wilson_interval(float(high), count)[1], 1),
            habit=(classes[true], classes[given[place]]) if is_habit else None,
            is_outvoted=own.is_outvoted,
        )
