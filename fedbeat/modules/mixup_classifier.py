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
        self.blend = torch.distributions.Beta(alpha, alpha)
        self.pull = pull
        self._anchor: list[Tensor] = []

    def on_train_start(self) -> None:
        self._anchor = [each.detach().clone() for each in self.parameters()]

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, label = batch[0], batch[1].long()
        share, partner = 1.0, torch.randperm(len(x), device=x.device)
        if x.is_floating_point():
            share = float(self.blend.sample())
            x = x[partner].lerp(x, share)
        logits, cross_entropy = self(x), nn.functional.cross_entropy
        own, other = cross_entropy(logits, label), cross_entropy(logits, label[partner])
        loss = share * own + (1 - share) * other
        self.log("loss", loss)
        if self.pull:
            pairs = zip(self.parameters(), self._anchor, strict=True)
            loss = loss + self.pull * torch.stack([(w - w0).norm() for w, w0 in pairs]).norm()
        return loss
