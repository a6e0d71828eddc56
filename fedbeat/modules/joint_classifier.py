"""Training through a transition matrix, while counting how predictions and labels go together."""

import math
from collections.abc import Sequence

from lightning import Trainer
from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier
from fedbeat.noise.likelihood import select_log_columns, sharpened_loss
from fedbeat.noise.transition import confusion_counts, estimate_transition


class JointClassifier(Classifier):
    """Fits batches of `(x, noisy_label)` through T, and gathers the counts for the next T.

    Under a stock `Trainer`, it starts with cross-entropy, and renews T after every epoch. A third
    tensor in a batch may mark the labels that a person has checked.

    Args:
        network: Maps a batch to logits of the true classes.
        optimizer: Called with the parameters.

    Attributes:
        transition: T, [C, C], or None for the identity.
        sharpness: β in `sharpened_loss`.
        samples_to_count: How many more samples to count.
        counts: The `confusion_counts` so far, [C, C].
    """

    def __init__(
        self, network: nn.Module | Buildable, optimizer: Buildable = DEFAULT_OPTIMIZER
    ) -> None:
        super().__init__(network, optimizer)
        self.transition: Tensor | None = None
        self.counts: Tensor | None = None
        self.sharpness = 1.0
        self.samples_to_count = math.inf

    def on_train_start(self) -> None:
        self.counts = None

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        logits = self(batch[0])
        noisy_label = batch[1].long()
        if self.samples_to_count > 0:
            self.counts = confusion_counts(logits, noisy_label, self.counts)
            self.samples_to_count -= len(logits)
        if self.transition is None:
            loss = nn.functional.cross_entropy(logits, noisy_label)
        else:
            is_checked = batch[2] if len(batch) > 2 else None
            log_columns = select_log_columns(self.transition, noisy_label, is_checked)
            loss = sharpened_loss(logits, log_columns, self.sharpness)
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self) -> None:
        # On a client, the stage renews T from the counts of all clients.
        if self.counts is not None and isinstance(self.trainer, Trainer):
            self.transition = estimate_transition(self.counts)
            self.counts = None
