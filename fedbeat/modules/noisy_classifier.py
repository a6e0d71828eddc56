"""Training on the labels as they are."""

from torch import Tensor, nn

from fedbeat.blueprint import Buildable, instantiate
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER
from fedbeat.modules.supervised import Supervised


class NoisyClassifier(Supervised):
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
        super().__init__(network, optimizer, proximal)
        self.loss = instantiate(loss, nn.Module)

    @property
    def is_plain(self) -> bool:
        """Whether the loss is plain cross-entropy, which gives way to a network's own loss."""
        is_cross_entropy = type(self.loss) is nn.CrossEntropyLoss and not self.proximal
        return type(self) is NoisyClassifier and is_cross_entropy

    def mean_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(outputs, labels if labels.ndim == 2 else labels.long())
