"""Training through a transition matrix, while counting how predictions and labels go together."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier
from fedbeat.noise.beliefs import with_trust

# T's diagonal stays at least this share of the way from chance to certainty. The counts cannot
# tell a weak classifier's errors from wrong labels, and it would stop learning if all were excused.
LEAST_TRUST = 0.45


def label_counts(logits: Tensor, noisy_label: Tensor, onto: Tensor | None = None) -> Tensor:
    """[C, C]: entry [i, j] counts the samples that are predicted as i and labelled j."""
    counts = logits.new_zeros(logits.shape[1], logits.shape[1]) if onto is None else onto
    return counts.index_put_((logits.argmax(1), noisy_label), counts.new_ones(()), accumulate=True)


def transition_of(counts: Tensor) -> Tensor:
    """Rows that sum to one. One made-up right label keeps an empty row near the identity."""
    classes = len(counts)
    identity = torch.eye(classes, device=counts.device)
    right = (counts.diagonal() + 1) / (counts.sum(1) + 1.01)
    right = right.clamp(min=1 / classes + LEAST_TRUST * (1 - 1 / classes))[:, None]
    wrong = (counts + 1 / classes) * (1 - identity)
    return right * identity + (1 - right) * wrong / wrong.sum(1, keepdim=True)


def with_odds(transition: Tensor, shift: float, least_lead: float = 1.0) -> Tensor:
    """Add `shift` to each row's log-odds that a label is right.

    A diagonal entry falls no further than to `least_lead` times the mean of its row's others.
    """
    right = transition.diagonal()
    floor = torch.minimum(right, least_lead * (1 - right) / (len(right) - 1))
    shifted = transition.diagonal_scatter(torch.maximum(right * math.exp(shift), floor))
    return shifted / shifted.sum(1, keepdim=True)


def sharpened_loss(logits: Tensor, log_columns: Tensor, sharpness: float) -> Tensor:
    """The mean of −(1/β) · log Σᵢ (f(x)ᵢ · T[i, noisy])^β / (C · mᵢ)^(β − 1).

    Its gradient is that of a cross-entropy towards the posterior raised to the power β. At β = 1 it
    is forward correction. mᵢ is the batch's mean of f(x)ᵢ, held constant: without it, the power
    would also sharpen the classes' shares, until the smaller classes vanish.
    """
    log_beliefs = logits.log_softmax(1)
    log_shares = log_beliefs.detach().logsumexp(0) + math.log(logits.shape[1] / len(logits))
    terms = sharpness * (log_beliefs + log_columns) - (sharpness - 1) * log_shares
    return -terms.logsumexp(1).mean() / sharpness


class JointClassifier(Classifier):
    """Fits batches of `(x, noisy_label)` through T, and gathers the counts for the next T.

    Under a stock `Trainer`, it starts with cross-entropy, and renews T after every epoch. A third
    tensor in a batch may mark the labels that are known to be right.

    Args:
        network: Maps a batch to logits of the true classes.
        optimizer: Called with the parameters.

    Attributes:
        transition: T, [C, C], or None for the identity.
        sharpness: β.
        to_count: How many more samples to count.
        counts: See `label_counts`.
    """

    def __init__(
        self, network: nn.Module | Buildable, optimizer: Buildable = DEFAULT_OPTIMIZER
    ) -> None:
        super().__init__(network, optimizer)
        self.transition: Tensor | None = None
        self.counts: Tensor | None = None
        self.sharpness, self.to_count = 1.0, math.inf

    def on_train_start(self) -> None:
        self.counts = None

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        logits, noisy_label = self(batch[0]), batch[1].long()
        if self.to_count > 0:
            self.counts = label_counts(logits, noisy_label, self.counts)
            self.to_count -= len(logits)
        if self.transition is None:
            loss = nn.functional.cross_entropy(logits, noisy_label)
        else:
            log_columns = self.transition.T[noisy_label].log()
            if len(batch) > 2:
                log_columns = with_trust(log_columns, noisy_label, batch[2])
            loss = sharpened_loss(logits, log_columns, self.sharpness)
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self) -> None:
        if self.counts is not None:
            self.transition, self.counts = transition_of(self.counts), None
