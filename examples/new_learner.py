"""Add a model of your own to those that Auto stacks.

A learner is a model that is fitted from sums. It never calls the server: it says what to ask, and
Auto puts all learners' questions into the same exchanges. Like every learner, this one fits a model
without each cross-validation fold, and a last one on all rows. Give it a table with a `label`:

    python examples/new_learner.py patients.csv

A learner that needs gradients finds the loss and its derivatives in `self.problem.target`.
"""

import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fedbeat as fb


@dataclass(frozen=True)
class Means:
    """The server's state, which is saved after every round."""

    means: torch.Tensor | None = None  # [models, classes, inputs]


class NearestMean(fb.Learner):
    """Gives a row the class whose mean input is nearest."""

    name, title, state_type = "means", "the nearest mean", Means

    # On the server

    def start(self, seed):
        return Means()

    def query(self, state, is_first_of_round):
        """Ask for each class's count and sum of inputs, once. Returning None ends the fit."""
        if state.means is not None:
            return None
        description = self.problem.description
        sums = torch.zeros(self.model_count, description.num_classes, 1 + description.shape[0])
        return fb.Query(fb.Message(), like={"sums": sums})

    def update(self, state, totals):
        counts, input_sums = totals["sums"][..., :1], totals["sums"][..., 1:]
        return Means(input_sums / counts.clamp(min=1))

    def model(self, state):
        """Return what `out_of_fold` needs."""
        return fb.Message({"means": state.means})

    def network(self, state):
        """Return the model of all rows, as the arguments and weights of a linear layer."""
        means = state.means[-1]
        arguments = {"input_shape": [means.shape[1]], "num_classes": len(means)}
        return arguments, {"linear.weight": means, "linear.bias": -means.square().sum(1) / 2}

    # On a client

    def statistics(self, rows, query):
        """Return sums over the rows that each model may train on.

        Sums of floats agree only up to rounding when the number of workers changes. Sums of
        integers would give the same bits.
        """
        x = F.pad(torch.cat(list(rows.batches())), (1, 0), value=1)  # The leading 1 counts a row.
        is_class = F.one_hot(rows.labels, rows.description.num_classes).float()
        return {"sums": torch.einsum("mn,nc,nd->mcd", rows.is_training.float(), is_class, x)}

    def out_of_fold(self, rows, model):
        """Return each row's logits, by the model that was fitted without the row's fold."""
        x = torch.cat(list(rows.batches()))
        means = model.tensors["means"][rows.folds]
        return (means * (x[:, None] - means / 2)).sum(2)


class AutoWithMeans(fb.Auto):
    def learners(self, problem):
        return [*super().learners(problem), NearestMean(problem)]


def main(source):
    run = fb.FederatedTrainer().fit(AutoWithMeans(trees=False), fb.FederatedData(source))
    print(run.figure("out_of_fold_loss"))


if __name__ == "__main__":
    main(sys.argv[1])
