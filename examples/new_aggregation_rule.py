"""Replace the mean of the clients' updates with a trimmed mean, for any method that averages.

A `Step` acts on changes. A change is one vector: a client's trained weights minus those that it was
sent. Besides `merge`, a step may override `on_client` and `on_server`.
"""

from dataclasses import dataclass

import fedbeat as fb


@dataclass(frozen=True)
class TrimmedMean(fb.Step):
    """Leaves out the `trim` lowest and highest values of each weight."""

    trim: int = 1

    def merge(self, changes, shares):
        """Return one change from `changes`, [clients, weights]. The clients' shares go unused."""
        return changes.sort(0).values[self.trim : -self.trim].mean(0)


def main():
    trainer = fb.FederatedTrainer(steps=TrimmedMean())
    run = trainer.fit(fb.FedAvg(fb.Plan(rounds=3, lr=0.1)), fb.FederatedData("digits"), "MLP")
    print(run.test_accuracy)


if __name__ == "__main__":
    main()
