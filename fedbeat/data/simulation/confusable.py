"""Label noise that follows the sample: what is hard to tell apart gets the wrong label."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedbeat.data.simulation.linear_classifier import fit_linear_classifier
from fedbeat.data.simulation.noise import CleanData, Noise, TransitionRows
from fedbeat.errors import require_between


@dataclass(frozen=True)
class Confusable(Noise):
    """The samples that a linear classifier finds hardest get their runner-up class.

    The classifier learns the true labels of all clients. A sample is the harder, the less its true
    class leads the best other one. This follows Chen et al. (2021) and Zhang et al. (2021).

    Args:
        rate: The share of wrong labels.
    """

    rate: float = 0.3

    def __post_init__(self) -> None:
        require_between("rate", self.rate, 0, 1)

    def transition(self, clean: CleanData) -> TransitionRows:
        rows = torch.cat(list(clean.shares.values())).sort().values
        predict = fit_linear_classifier(clean, rows)
        leads, _ = _lead_and_runner_up(predict(rows), clean.labels[rows])
        # The threshold lies between two leads, so that rounding moves no sample across it.
        bounds = pad(leads.sort().values, (1, 1), value=torch.inf)
        bounds[0] = -torch.inf
        wrong_count = round(self.rate * len(rows))
        threshold = bounds[wrong_count : wrong_count + 2].mean()

        def transition_rows(rows: Tensor, true: Tensor) -> Tensor:
            lead, runner_up = _lead_and_runner_up(predict(rows), true)
            return one_hot(runner_up.where(lead < threshold, true), clean.num_classes).float()

        return transition_rows


def _lead_and_runner_up(logits: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    """Return the true class's logit less the best other one, [N], and that other class, [N]."""
    best_other, runner_up = logits.scatter(1, true[:, None], -torch.inf).max(1)
    return logits.gather(1, true[:, None])[:, 0] - best_other, runner_up
