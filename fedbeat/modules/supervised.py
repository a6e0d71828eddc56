"""Training on any kind of outcome, by the loss of its `Target`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier
from fedbeat.targets.kinds import target_from_plain
from fedbeat.targets.target import Target


class Supervised(Classifier):
    """Fits batches of `(x, labels)`, where the labels are what `Target.encode` gives.

    Args:
        network: Maps a batch to the target's outputs, [N, W].
        optimizer: Called with the parameters.
        proximal: FedProx's μ. It adds (μ/2)·‖w − w₀‖², with w₀ the weights when training starts.
        outcome: The target's kind and fields, as `Description.outcome` has them, such as
            `{"kind": "labels", "names": ["calm", "sad"]}`. None stands for one class for each row.
    """

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        proximal: float = 0.0,
        outcome: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(network, optimizer)
        self.proximal = proximal
        self._target = target_from_plain(outcome) if outcome else None
        self._start_weights: list[Tensor] = []

    @property
    def is_plain(self) -> bool:
        """Whether the loss is the target's alone, which gives way to a network's own loss."""
        return type(self) is Supervised and not self.proximal

    def mean_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of a batch, without the proximal term."""
        return self._target_for(outputs).losses(outputs, labels).mean()

    def on_train_start(self) -> None:
        if self.proximal:
            self._start_weights = [weight.detach().clone() for weight in self.parameters()]

    def on_train_end(self) -> None:
        self._start_weights.clear()  # A client would store them with a subclass's attributes.

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, labels = batch
        loss = self.mean_loss(self(x), labels)
        self.log("loss", loss)
        if self.proximal:
            pairs = zip(self.parameters(), self._start_weights, strict=True)
            squared_distance = sum((weight - start).square().sum() for weight, start in pairs)
            loss = loss + self.proximal / 2 * squared_distance
        return loss

    def _target_for(self, outputs: Tensor) -> Target:
        return self._target or super()._target_for(outputs)
