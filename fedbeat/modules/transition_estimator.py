"""Learning the instance-dependent transition matrix T(x)."""

import math
from collections.abc import Sequence

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbeat.blueprint import Blueprint, Buildable, instantiate
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, build_optimizer
from fedbeat.networks.heads import DenseHead, remove_head

# The diagonal of T while the head gives zeros. A row that no sample trains stays there.
UNTRAINED_DIAGONAL = 0.9
# The most matrix entries to hold at once.
MAX_MATRIX_ENTRIES = 2**24


class TransitionEstimator(LightningModule):
    """Fits batches of `(x, noisy_label, pseudo_label)`, by equation 5 of the FedBeat paper.

    Args:
        network: A classifier's architecture. Its last linear layer is cut off, in place.
        num_classes: C.
        optimizer: Called with the parameters.
        head: A class that takes `(in_features, num_classes)`. See `DenseHead` and `LowRankHead`.
    """

    product = "estimator"  # What a stage that trains it hands over.

    def __init__(
        self,
        network: nn.Module | Buildable,
        num_classes: int,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        head: Buildable = DenseHead,
    ) -> None:
        super().__init__()
        self.network = instantiate(network, nn.Module)
        self.num_classes = num_classes
        self.make_optimizer = Blueprint.of(optimizer)
        width = remove_head(self.network, num_classes)
        blueprint = Blueprint.of(head).with_arguments(in_features=width, num_classes=num_classes)
        self.head = instantiate(blueprint, nn.Module)
        # A constant, not a bias, so that weight decay pulls T towards the identity.
        self._diagonal_logit = math.log(
            UNTRAINED_DIAGONAL / (1 - UNTRAINED_DIAGONAL) * (num_classes - 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return T(x), [N, C, C]. Entry [i, j] is P(noisy = j | true = i, x)."""
        return self._log_matrices(self.network(x)).exp()

    def log_rows(self, x: Tensor, true_label: Tensor) -> Tensor:
        """Return log T(x)[true_label, :], [N, C]."""
        features = self.network(x)
        true_label = true_label.long()
        if callable(compute_rows := getattr(self.head, "rows", None)):
            logits = compute_rows(features, true_label)
        else:
            logits = self.head(features)[_sample_indices(x), true_label]
        is_diagonal = nn.functional.one_hot(true_label, self.num_classes)
        return (logits.float() + self._diagonal_logit * is_diagonal).log_softmax(1)

    def log_columns(self, x: Tensor, noisy_label: Tensor) -> Tensor:
        """Return log T(x)[:, noisy_label], [N, C], which is all that forward correction needs."""
        chunk_size = max(1, MAX_MATRIX_ENTRIES // self.num_classes**2)
        feature_chunks = self.network(x).split(chunk_size)
        label_chunks = noisy_label.long().split(chunk_size)
        columns = [
            self._log_matrices(features)[_sample_indices(features), :, labels]
            for features, labels in zip(feature_chunks, label_chunks, strict=True)
        ]
        return torch.cat(columns)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label, pseudo_label = batch
        loss = nn.functional.nll_loss(self.log_rows(x, pseudo_label), noisy_label.long())
        self.log("loss", loss)
        return loss

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def configure_optimizers(self) -> Optimizer:
        return build_optimizer(self, self.make_optimizer)

    def _log_matrices(self, features: Tensor) -> Tensor:
        identity = torch.eye(self.num_classes, device=features.device)
        return (self.head(features).float() + self._diagonal_logit * identity).log_softmax(2)


def _sample_indices(batch: Tensor) -> Tensor:
    return torch.arange(len(batch), device=batch.device)
