"""Training on the labels as they are."""

from collections.abc import Sequence

from torch import Tensor, nn

from fedbeat.blueprint import Buildable, instantiate
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier


class NoisyClassifier(Classifier):
    """Fits batches of `(x, noisy_label)`. A label may also be a row of probabilities.

    Args:
        network: Maps a batch to logits.
        optimizer: Called with the parameters.
        proximal: FedProx's μ. It adds (μ/2)·‖w − w₀‖², with w₀ the weights when training starts.
        loss: A module from logits and labels to a mean loss.
    """

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        proximal: float = 0.0,
        loss: nn.Module | Buildable = nn.CrossEntropyLoss,
    ) -> None:
        super().__init__(network, optimizer)
        self.proximal = proximal
        self.loss = instantiate(loss, nn.Module)
        self._start_weights: list[Tensor] = []

    @property
    def is_plain(self) -> bool:
        """Whether the loss is plain cross-entropy, which gives way to a network's own loss."""
        is_cross_entropy = type(self.loss) is nn.CrossEntropyLoss and not self.proximal
        return type(self) is NoisyClassifier and is_cross_entropy

    def on_train_start(self) -> None:
        if self.proximal:
            self._start_weights = [weight.detach().clone() for weight in self.parameters()]

    def on_train_end(self) -> None:
        self._start_weights.clear()  # A client would store them with a subclass's attributes.

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label = batch
        loss = self.loss(self(x), noisy_label if noisy_label.ndim == 2 else noisy_label.long())
        self.log("loss", loss)
        if self.proximal:
            pairs = zip(self.parameters(), self._start_weights, strict=True)
            squared_distance = sum((weight - start).square().sum() for weight, start in pairs)
            loss = loss + self.proximal / 2 * squared_distance
        return loss
