"""Learning from other networks' class scores."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from fedbeat.blueprint import Buildable
from fedbeat.errors import require
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier

Criterion = Literal["absolute", "kl"]


def distillation_loss(
    logits: Tensor, consensus: Tensor, criterion: Criterion, temperature: float = 1.0
) -> Tensor:
    """Return the distance from the student's logits to the consensus' logits. Both are [N, C].

    `absolute` is their mean absolute difference. `kl` is KL(consensus ‖ student) between the
    softmaxes at a temperature, times its square, which keeps gradients of one size.
    """
    if criterion == "absolute":
        return nn.functional.l1_loss(logits, consensus)
    student = (logits / temperature).log_softmax(1)
    teacher = (consensus / temperature).log_softmax(1)
    divergence = nn.functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return divergence * temperature**2


class DistillStudent(Classifier):
    """Fits batches of `(x, consensus)`: FedMD's digest.

    Args:
        network: Maps a batch to logits.
        optimizer: Called with the parameters.
        criterion: `absolute` or `kl`.
        temperature: For `kl`.
    """

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        criterion: Criterion = "absolute",
        temperature: float = 1.0,
    ) -> None:
        super().__init__(network, optimizer)
        require(
            criterion in ("absolute", "kl"),
            f"The criterion must be absolute or kl, not {criterion}.",
        )
        self.criterion, self.temperature = criterion, temperature

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, consensus = batch
        loss = distillation_loss(self(x), consensus, self.criterion, self.temperature)
        self.log("digest_loss", loss)
        return loss
