"""Training through a known transition matrix: forward correction."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.errors import require
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier
from fedbeat.modules.transition_estimator import TransitionEstimator


def forward_corrected_loss(logits: Tensor, log_columns: Tensor) -> Tensor:
    """Equation 7 of the FedBeat paper: the mean of −log Σᵢ f(x)ᵢ · T(x)[i, noisy], in log space.

    Args:
        logits: [N, C].
        log_columns: log T(x)[:, noisy], [N, C].
    """
    return -(logits.float().log_softmax(1) + log_columns).logsumexp(1).mean()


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
        x, noisy_label, *given = batch
        loss = forward_corrected_loss(self(x), given[0] if given else self._columns(x, noisy_label))
        self.log("loss", loss)
        return loss

    @torch.no_grad()
    def _columns(self, x: Tensor, noisy_label: Tensor) -> Tensor:
        require(
            self.estimator, "CorrectedClassifier needs an estimator, or T's columns in batches."
        )
        assert self.estimator is not None
        return self.estimator.log_columns(x, noisy_label)
