"""The base class of the modules that train a classifier."""

from collections.abc import Sequence

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbeat.blueprint import Blueprint, Buildable, instantiate
from fedbeat.targets.classes import Classes
from fedbeat.targets.target import Target

DEFAULT_OPTIMIZER = Blueprint(torch.optim.SGD, lr=0.01, momentum=0.9)


def build_optimizer(module: nn.Module, make_optimizer: Blueprint) -> Optimizer:
    """Return an optimiser in which a submodule with an `lr_factor` has that share of the rate."""
    # `hasattr` on a module raises an error inside for each miss, which a tiny client would feel.
    parts = list(module.modules())
    scaled_parts = [p for p in parts if "lr_factor" in vars(p) or hasattr(type(p), "lr_factor")]
    scaled_ids = {id(parameter) for part in scaled_parts for parameter in part.parameters()}
    # These are `module.parameters()`, in order and each once, without a second walk of the parts.
    parameters = {id(p): p for part in parts for p in part._parameters.values() if p is not None}
    unscaled = [p for key, p in parameters.items() if p.requires_grad and key not in scaled_ids]
    optimizer = make_optimizer(unscaled)
    for part in scaled_parts:
        learning_rate = optimizer.defaults["lr"] * part.lr_factor
        optimizer.add_param_group({"params": list(part.parameters()), "lr": learning_rate})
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
        self.network = instantiate(network, nn.Module)
        self.make_optimizer = Blueprint.of(optimizer)

    def forward(self, x: Tensor) -> Tensor:
        """Return logits in float32, so that losses stay finite under half precision."""
        return self.network(x).float()

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._log_metrics("val", *batch[:2])

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._log_metrics("test", *batch[:2])

    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Return the logits of a batch, which may be `x` or `(x, *targets)`."""
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def configure_optimizers(self) -> Optimizer:
        return build_optimizer(self, self.make_optimizer)

    def _target_for(self, outputs: Tensor) -> Target:
        """Return the kind of outcome that the outputs, [N, W], predict."""
        return Classes(outputs.shape[1])

    def _log_metrics(self, split: str, x: Tensor, labels: Tensor) -> None:
        """Log the target's metrics that are means over rows, such as `val_loss`."""
        outputs = self(x)
        target = self._target_for(outputs)
        labels = labels.long() if isinstance(target, Classes) else labels
        for name, (total, count) in target.metric_sums(outputs, labels, "brief").items():
            if torch.as_tensor(total).ndim == 0 and count:
                self.log(f"{split}_{name.removeprefix('test_')}", total / count)
