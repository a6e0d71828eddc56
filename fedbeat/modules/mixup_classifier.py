"""Training on blends of samples, as in FedCorr's first stage."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier


class MixupClassifier(Classifier):
    """Fits batches of `(x, noisy_label)` by mixup. Token ids cannot be blended, and are not.

    Args:
        network: Maps a batch to logits.
        optimizer: Called with the parameters.
        alpha: A batch's share of the blend is drawn from Beta(α, α).
        pull: Adds pull · ‖w − w₀‖, not squared, with w₀ the weights when training starts.
    """

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        alpha: float = 1.0,
        pull: float = 0.0,
    ) -> None:
        super().__init__(network, optimizer)
        self.share_distribution = torch.distributions.Beta(alpha, alpha)
        self.pull = pull
        self._start_weights: list[Tensor] = []

    def on_train_start(self) -> None:
        self._start_weights = [weight.detach().clone() for weight in self.parameters()]

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, label = batch[0], batch[1].long()
        partner = torch.randperm(len(x), device=x.device)
        share = 1.0
        if x.is_floating_point():
            share = float(self.share_distribution.sample())
            x = x[partner].lerp(x, share)
        logits = self(x)
        sample_loss = nn.functional.cross_entropy(logits, label)
        partner_loss = nn.functional.cross_entropy(logits, label[partner])
        loss = share * sample_loss + (1 - share) * partner_loss
        self.log("loss", loss)
        if self.pull:
            pairs = zip(self.parameters(), self._start_weights, strict=True)
            distance = torch.stack([(weight - start).norm() for weight, start in pairs]).norm()
            loss = loss + self.pull * distance
        return loss
