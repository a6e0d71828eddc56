"""A user's module has state beside its weights, which must not pass from one client to the next."""

from collections.abc import Mapping
from types import NoneType
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from fedbeat.federation.client.hooks import module_to_train, user_hooks
from fedbeat.runs.checkpoints import snapshot

# The attribute under which a module lists its torchmetrics, to spare each visit the search.
METRICS = "_metrics_on_clients"
_STOCK_ATTRIBUTES = frozenset(vars(LightningModule()))


class ModuleState:
    """The modes and the number or tensor attributes of a working copy, as it was built."""

    def __init__(self, module: nn.Module) -> None:
        self.trained = trained = module_to_train(module)
        # A stock Trainer leaves a part such as a teacher in eval mode. A plain network always
        # trains, though a pretrained one is built in eval mode.
        network = module._modules.get("network") if trained is module else None
        always_train = set(network.modules()) if network is not None else set()
        self._eval_parts = [
            part for part in trained.modules() if not part.training and part not in always_train
        ]
        self._first = {name: _copy(value) for name, value in self._attributes().items()}
        self._before_fit: dict[str, tuple[Any, int]] = {}
        self._changed_names: set[str] = set()

    def load(self, saved: Mapping[str, Any], device: torch.device) -> None:
        """Undo what earlier fits did to the attributes, and set those that this client saved."""
        self._changed_names |= saved.keys()
        for name in self._changed_names:
            first = self._first.get(name)
            if name in saved and isinstance(saved[name], Tensor):
                place = first.device if isinstance(first, Tensor) else device
                setattr(self.trained, name, saved[name].to(place, copy=True))
            elif name in saved or name in self._first:
                setattr(self.trained, name, saved.get(name, _copy(first)))
            else:
                vars(self.trained).pop(name, None)

    def begin_fit(self) -> None:
        for part in self._eval_parts:
            part.training = False
        attributes = self._attributes()
        self._before_fit = {name: (value, _version(value)) for name, value in attributes.items()}

    def changed_attributes(self) -> dict[str, Any]:
        """Return the attributes that were assigned, or changed in place, since `begin_fit`."""
        changed = {}
        for name, value in self._attributes().items():
            old_value, old_version = self._before_fit.get(name, (..., 0))
            if value is not old_value or _version(value) != old_version:
                changed[name] = value
        self._changed_names |= changed.keys()
        return snapshot(changed)

    def _attributes(self) -> dict[str, Any]:
        module = self.trained
        buffers = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
        return buffers | {
            name: value
            for name, value in vars(module).items()
            if name not in _STOCK_ATTRIBUTES and type(value) in (bool, int, float, Tensor, NoneType)
        }


def reset_metrics(module: nn.Module) -> None:
    """Keep each torchmetric to this client: the module and the other processes serve others."""
    attributes = vars(module)
    if METRICS not in attributes or "setup" in user_hooks(type(module)):
        parts = module.modules() if user_hooks(type(module)) else ()
        attributes[METRICS] = [part for part in parts if isinstance(part, Metric)]
    for metric in attributes[METRICS]:
        metric.reset()
        metric.distributed_available_fn = bool  # `bool()` is False, and can be pickled.


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _version(value: Any) -> int:
    """Return how often a tensor has been changed in place."""
    return value._version if isinstance(value, Tensor) else 0
