"""Training through a known transition matrix: forward correction."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.errors import UserError
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.noise.likelihood import forward_corrected_losses


class CorrectedClassifier(Classifier):
    """Fits batches of `(x, noisy_label)` through a frozen estimator of T(x).

    A batch may instead bring `log T(x)[:, noisy_label]` as its third tensor. Since T is frozen,
    that can be computed once, and no estimator is needed.

    Args:
        network: Maps a batch to logits of the true classes.
        optimizer: Called with the network's parameters.
        estimator: It is frozen, in place.
    """

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        estimator: TransitionEstimator | None = None,
    ) -> None:
        super().__init__(network, optimizer)
        self.estimator = estimator.requires_grad_(False).eval() if estimator else None

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.network.train(mode)  # The estimator's batch norm stays as it is.
        return self

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label, *precomputed = batch
        logits = self(x)
        log_columns = precomputed[0] if precomputed else self._estimate_log_columns(x, noisy_label)
        loss = forward_corrected_losses(logits, log_columns).mean()
        self.log("loss", loss)
        return loss

    @torch.no_grad()
    def _estimate_log_columns(self, x: Tensor, noisy_label: Tensor) -> Tensor:
        if self.estimator is None:
            raise UserError("CorrectedClassifier needs an estimator, or T's columns in batches.")
        return self.estimator.log_columns(x, noisy_label)
