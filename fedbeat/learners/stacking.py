"""Stacking: weighing and calibrating the learners on their out-of-fold predictions.

The stack's logits are the learners' logits times their weights, plus a bias. Labels follow
softmax(logits) or, if they can be wrong, softmax(logits) @ T, where T is the noise transition
matrix. A *stack* is a dict of these few parameters:

weights            [learners].
bias               [C].
noise, spread      If labels can be wrong. See `noise/by_client.py`.
label_shift_scale  Only in the test for noise. It multiplies the offset of each client's logits
                   that matches its class frequencies, [1].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors
from fedbeat.learners.fisher import MAX_FULL_FISHER
from fedbeat.learners.weighing import stack_outputs
from fedbeat.noise import by_client
from fedbeat.noise.by_client import ClientLabels

# The L2 penalty on the deviations of the learners' weights from their mean.
WEIGHT_SHRINKAGE = 10.0
# The prior on each row of T: a number of made-up labels, and the share of them that are random.
PRIOR_LABELS, PRIOR_RANDOM_SHARE = 5.0, 0.25


def equal_weights(learners: int, classes: int) -> dict[str, Tensor]:
    return {"weights": torch.full((learners,), 1 / learners), "bias": torch.zeros(classes)}


@dataclass(frozen=True)
class Predictions:
    """What clients stack: their rows' out-of-fold logits, [N, learners, C], and their labels.

    Where there are `beliefs`, [N, C], they stand in for the labels. All sums are in float64, and
    the server rounds them.
    """

    out_of_fold: Tensor
    labelled: ClientLabels
    beliefs: Tensor | None = None

    def logits(self, stack: Tensors) -> Tensor:
        """Return the stack's logits, [N, C]."""
        logits = stack_outputs(self.out_of_fold, stack)
        if "label_shift_scale" in stack:
            return logits + stack["label_shift_scale"] * self._shifts
        return logits

    @torch.enable_grad()
    def statistics(self, stack: Tensors) -> Tensors:
        """Return the loss of all counted labels, its gradient, and the Fisher information."""
        stack = {name: part.double().clone().requires_grad_() for name, part in stack.items()}
        logits, labelled = self.logits(stack), self.labelled
        log_probabilities = logits.log_softmax(1)
        is_exact = labelled.is_counted & (labelled.is_checked if "noise" in stack else True)
        if self.beliefs is None:
            log_likelihoods = log_probabilities.gather(1, labelled.labels[:, None])[:, 0]
        else:
            log_likelihoods = (self.beliefs * log_probabilities).sum(1)
        loss = -(log_likelihoods * is_exact).sum()
        if "noise" in stack:
            noise = stack["noise"], stack.get("spread", torch.zeros(1))
            loss -= (
                by_client.log_likelihoods(log_probabilities.exp(), *noise, labelled)
                .logsumexp(1)
                .sum()
            )
        logit_gradients, *gradients = torch.autograd.grad(loss, [logits, *stack.values()])
        with torch.no_grad():
            fisher = self._fisher(stack, logit_gradients, log_probabilities.exp() - logit_gradients)
        gradient = torch.cat([part.flatten() for part in gradients])
        return {"loss": loss.detach(), "gradient": gradient, "fisher": fisher}

    def transitions(self, stack: Tensors) -> Iterator[Tensor]:
        """Yield each client's T under a stack that has noise."""
        noise = stack["noise"].double(), stack.get("spread", torch.zeros(1)).double()
        return by_client.client_transitions(self.logits(stack).softmax(1), *noise, self.labelled)

    def _fisher(self, stack: Tensors, logit_gradients: Tensor, posterior: Tensor) -> Tensor:
        """Return the empirical Fisher matrix or, for many parameters, its diagonal.

        Args:
            logit_gradients: [N, C].
            posterior: P(true class | input, label), [N, C].
        """
        labelled, classes = self.labelled, logit_gradients.shape[1]
        is_full = sum(part.numel() for part in stack.values()) <= MAX_FULL_FISHER
        by_row = {
            "weights": (self.out_of_fold * logit_gradients[:, None]).sum(2),
            "bias": logit_gradients,
        }
        if "label_shift_scale" in stack:
            by_row["label_shift_scale"] = (self._shifts * logit_gradients).sum(1, keepdim=True)
        if "spread" in stack:  # Clients inform it, and not rows: see `spread_information`.
            by_row["spread"] = logit_gradients.new_zeros(len(logit_gradients), 1)
        squares = {}
        if (noise := stack.get("noise")) is not None:
            is_noisy = (labelled.is_counted & ~labelled.is_checked)[:, None]
            if noise.ndim == 1:
                is_right = posterior.gather(1, labelled.labels[:, None])
                by_row["noise"] = (
                    by_client.chance_of_right_label(noise, classes) - is_right
                ) * is_noisy
            elif is_full:
                transition_gradients = (
                    noise.softmax(1) - nn.functional.one_hot(labelled.labels, classes)[:, None]
                )
                by_row["noise"] = (
                    (posterior * is_noisy)[:, :, None] * transition_gradients
                ).flatten(1)
            else:
                transition, mass = noise.softmax(1), (posterior * is_noisy).square().sum(0)
                squares["noise"] = (mass[:, None] * transition * (1 - transition)).flatten()
        spread_information = torch.cat(
            [
                torch.full((part.numel(),), labelled.client_count * (name == "spread"))
                for name, part in stack.items()
            ]
        )
        if is_full:
            gradients = torch.cat([by_row[name] for name in stack], 1)
            return gradients.T @ gradients + spread_information.diag()
        squares |= {name: part.square().sum(0) for name, part in by_row.items()}
        return torch.cat([squares[name] for name in stack]) + spread_information

    @cached_property
    def _shifts(self) -> Tensor:
        """Offsets of the logits, [N, C], under which each client's beliefs sum to its label counts.

        They come from iterative scaling, with one made-up row in each class. The number of steps
        depends on that client's size alone, so that batching clients changes no result.
        """
        labelled, logits = self.labelled, self.out_of_fold.mean(1)
        counts = labelled.sum_by_client(
            nn.functional.one_hot(labelled.labels, logits.shape[1]).double()
        )
        steps = 2 * (2 + labelled.clients.bincount(minlength=labelled.client_count)).log2().ceil()
        shifts = torch.zeros_like(counts)
        for step in range(int(steps.max())):
            expected = labelled.sum_by_client((logits + shifts[labelled.clients]).softmax(1))
            shifts += ((counts + 1) / (expected + shifts.exp())).log() * (step < steps)[:, None]
        return shifts[labelled.clients]


def negative_log_prior(stack: Tensors) -> Tensor:
    """Return the penalty that keeps a stack near equal weights, and its T near the identity."""
    weights, bias = stack["weights"], stack["bias"]
    cost = WEIGHT_SHRINKAGE * (weights - weights.mean()).square().sum() + bias.square().sum()
    # This keeps the weights' sum near 1, and above 0. A fold's model leans against that fold's own
    # class frequencies, so with a weak signal an inverted model would seem to fit.
    cost = cost + weights.sum().log().square().nan_to_num(math.inf)
    if "noise" not in stack:
        return cost
    return cost + by_client.negative_log_prior(
        stack["noise"], len(bias), PRIOR_LABELS, PRIOR_RANDOM_SHARE
    )
