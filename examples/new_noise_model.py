"""Simulate wrong labels of your own kind.

A `Noise` says how likely each label is for each sample, and fedbeat draws the labels by the run's
seed. To set the labels yourself, also override `corrupt`.
"""

from dataclasses import dataclass

import torch

import fedbeat as fb


@dataclass(frozen=True)
class OneBadHabit(fb.Noise):
    """The first client labels a share of the first class as the second class."""

    rate: float = 0.5

    def transition(self, clean):
        """Return a function from row ids and true classes, both [N], to label chances, [N, C].

        `clean` has the true `labels`, the `shares` of row ids by client, `inputs.take(rows)` and
        `source.column(name)`. This is called more than once, so seed any draw by `clean.seed`.
        """
        right, wrong = torch.eye(clean.num_classes), torch.eye(clean.num_classes)
        wrong[0, :2] = torch.tensor([1 - self.rate, self.rate])
        first_client_rows = next(iter(clean.shares.values()))

        def transition_rows(rows, true_classes):
            has_habit = torch.isin(rows, first_client_rows)[:, None]
            return torch.where(has_habit, wrong[true_classes], right[true_classes])

        return transition_rows


def main():
    data = fb.FederatedData("digits", clients=2, noise=OneBadHabit())
    run = fb.FederatedTrainer().fit(fb.FedAvg(fb.Plan(rounds=1)), data, "MLP")
    print(run.summary["noise_rate"])


if __name__ == "__main__":
    main()
