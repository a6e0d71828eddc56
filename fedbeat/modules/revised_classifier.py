"""Forward correction with a learnt revision of T, as in BLTM."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier
from fedbeat.noise.likelihood import forward_corrected_losses


class RevisedClassifier(Classifier):
    """Fits batches of `(x, noisy_label, T(x))`, and one matrix that is added to every T(x).

    Args:
        network: Maps a batch to logits of the true classes.
        optimizer: Called with the parameters, the revision among them.
        num_classes: C.
    """

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        *,
        num_classes: int,
    ) -> None:
        super().__init__(network, optimizer)
        self.revision = nn.Parameter(torch.zeros(num_classes, num_classes))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label, transition = batch
        revised = nn.functional.normalize((transition + self.revision).abs(), p=1, dim=2)
        columns = revised[torch.arange(len(x), device=x.device), :, noisy_label.long()]
        loss = forward_corrected_losses(self(x), columns.clamp(min=1e-12).log()).mean()
        self.log("loss", loss)
        return loss
