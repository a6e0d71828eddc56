"""What the classifying modules have in common."""

from collections.abc import Sequence

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics.functional.classification import multiclass_accuracy

from fedbeat.blueprint import Blueprint, Buildable, built

DEFAULT_OPTIMIZER = Blueprint(torch.optim.SGD, lr=0.01, momentum=0.9)


def optimizer_of(module: nn.Module, make: Blueprint) -> Optimizer:
    """A part with an attribute `lr_factor` learns at that share of the rate."""
    # `hasattr` on a module raises an error inside for each miss, which a tiny client would feel.
    parts = [p for p in module.modules() if "lr_factor" in vars(p) or hasattr(type(p), "lr_factor")]
    apart = {id(each) for part in parts for each in part.parameters()}
    optimizer = make([p for p in module.parameters() if p.requires_grad and id(p) not in apart])
    for part in parts:
        rate = optimizer.defaults["lr"] * part.lr_factor
        optimizer.add_param_group({"params": list(part.parameters()), "lr": rate})
    return optimizer


class Classifier(LightningModule):
    """A network with its optimiser. A subclass adds `training_step`.

    Args:
        network: Maps a batch to logits. It may also be given as `{class_path, init_args}`.
        optimizer: Called with the parameters, as `functools.partial(Adam, lr=1e-3)` can be.
    """

    def __init__(
        self, network: nn.Module | Buildable, optimizer: Buildable = DEFAULT_OPTIMIZER
    ) -> None:
        super().__init__()
        self.network = built(network, nn.Module)
        self.make_optimizer = Blueprint.of(optimizer)

    def forward(self, x: Tensor) -> Tensor:
        """Logits in float32, so that losses stay finite under half precision."""
        return self.network(x).float()

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score("val", *batch[:2])

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score("test", *batch[:2])

    def configure_optimizers(self) -> Optimizer:
        return optimizer_of(self, self.make_optimizer)

    def _score(self, part: str, x: Tensor, label: Tensor) -> None:
        logits = self(x)
        accuracy = multiclass_accuracy(logits, label.long(), logits.shape[1], average="micro")
        self.log(f"{part}_accuracy", accuracy)
        self.log(f"{part}_loss", nn.functional.cross_entropy(logits, label.long()))
