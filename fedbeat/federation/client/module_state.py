"""A user's module has state beside its weights, which must not pass from one client to the next.

Each client keeps `requires_grad` and the module's numbers, strings and tensors, also inside lists,
dicts, sets and deques. Any other value starts afresh, with a warning. Attributes of submodules are
not tracked: `on_save_checkpoint` and `on_load_checkpoint`, which run in every round, can keep them.
"""

import copy
import logging
from collections import Counter, deque
from collections.abc import Mapping
from operator import is_not
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from fedbeat.federation.client.hooks import module_to_train, user_hooks

log = logging.getLogger(__name__)

# The attribute under which a user's working copy carries its `ModuleState`.
MODULE_STATE = "_state_on_clients"
# The name under which the parameters' `requires_grad` are saved among the attributes.
TRAINABLE = "(requires_grad)"
PLAIN_TYPES = (bool, int, float, str, bytes, type(None))
CONTAINERS = (list, dict, set, deque)
_STOCK = frozenset([*vars(LightningModule()), MODULE_STATE])


class ModuleState:
    """Finds the attributes that a client's hooks change, and undoes that for the next client.

    It attaches itself to the module that is trained, as `MODULE_STATE`.

    Args:
        key: Tells apart several modules of one class.
    """

    def __init__(self, module: nn.Module, key: str = "") -> None:
        self.trained = trained = module_to_train(module)
        self.name = f"{type(trained).__name__} {key}".strip()
        vars(trained)[MODULE_STATE] = self
        self._parts, self._parameters = list(trained.modules()), list(trained.parameters())
        self.metrics = _metrics_of(trained)
        # A stock Trainer leaves a part such as a teacher in eval mode. A plain network always
        # trains, though a pretrained one is built in eval mode.
        network = module._modules.get("network") if trained is module else None
        always_train = set(network.modules()) if network is not None else set()
        self._eval_parts = [p for p in self._parts if not p.training and p not in always_train]
        self._as_built = {name: _copy(value) for name, value in self._attributes().items()}
        self._as_built[TRAINABLE] = self._trainable()
        self._changed_names: set[str] = set()
        self._unstorable_names: set[str] = set()

    def load(self, saved: Mapping[str, Any], device: torch.device) -> None:
        """Undo what earlier hooks did to the attributes, and set those that this client saved."""
        self._changed_names |= saved.keys()
        for name in self._changed_names:
            value = _copy(self._as_built.get(name))
            if name in saved:
                value = _restore(saved[name], value, device)
            if name == TRAINABLE:
                for parameter, is_trainable in zip(self._parameters, value, strict=True):
                    parameter.requires_grad_(is_trainable)
            elif name in saved or name in self._as_built:
                setattr(self.trained, name, value)
            else:
                vars(self.trained).pop(name, None)

    def begin_hooks(self) -> None:
        """Note the state in which the module's hooks find it."""
        for part in self._eval_parts:
            part.training = False
        self._modes, self._was_trainable = [p.training for p in self._parts], self._trainable()
        self._before = {name: _identity(value) for name, value in self._attributes().items()}

    def end_hooks(self) -> dict[str, Any]:
        """Restore the modes, and return a copy of what the hooks assigned or changed in place."""
        for part, mode in zip(self._parts, self._modes, strict=True):
            if part.training != mode:
                part.training = mode
        changed = {
            name: value
            for name, value in self._attributes().items()
            if name not in self._before or _differ(_identity(value), self._before[name])
        }
        if self._trainable() != self._was_trainable:
            changed[TRAINABLE] = self._trainable()
        self._changed_names |= changed.keys()
        stored = {}
        for name, value in changed.items():
            try:
                stored[name] = storable_copy(value)
            except TypeError as error:
                self._warn_unstorable(name, str(error))
        return stored

    def _warn_unstorable(self, name: str, kind: str) -> None:
        if name not in self._unstorable_names:
            self._unstorable_names.add(name)
            attribute = f"{type(self.trained).__name__}.{name}"
            text = "%s starts afresh in each round, since a client cannot store a %s."
            log.warning(text, attribute, kind)

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]

    def _attributes(self) -> dict[str, Any]:
        module, attributes = self.trained, vars(self.trained)
        found = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
        return found | {name: attributes[name] for name in attributes if name not in _STOCK}


def storable_copy(value: Any) -> Any:
    """Return a copy on the CPU that loads without unpickling a class, or raise a `TypeError`."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        items = {storable_copy(key): storable_copy(item) for key, item in value.items()}
        return Counter(items) if type(value) is Counter else items  # MultiStepLR needs one.
    if type(value) in (list, tuple, set, deque):
        return (list if type(value) is deque else type(value))(map(storable_copy, value))
    if type(value) in PLAIN_TYPES:
        return value
    raise TypeError(type(value).__name__)


def reset_metrics(module: nn.Module) -> None:
    """Keep each torchmetric to this client: the module and the other processes serve others."""
    state = vars(module).get(MODULE_STATE)
    if state is None or "setup" in user_hooks(type(module)):  # `setup` may add metrics.
        metrics = _metrics_of(module)
    else:
        metrics = state.metrics
    for metric in metrics:
        metric.reset()
        metric.distributed_available_fn = bool  # `bool()` is False, and can be pickled.


def _metrics_of(module: nn.Module) -> list[Metric]:
    return [part for part in module.modules() if isinstance(part, Metric)]


def _copy(value: Any) -> Any:
    """Copy tensors, arrays and containers. Other objects are shared, as they may hold layers."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    if isinstance(value, dict):
        return _refill(value, {key: _copy(item) for key, item in value.items()})
    if isinstance(value, CONTAINERS):
        return _refill(value, map(_copy, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _refill(template: Any, contents: Any) -> Any:
    """Return a container like the template, with its `maxlen` or its default, but new contents."""
    container = copy.copy(template)
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
    return container


def _restore(saved: Any, as_built: Any, device: torch.device) -> Any:
    """Undo `storable_copy`: return a new value of the kind and on the device of the one built."""
    if isinstance(saved, Tensor):
        return saved.to(as_built.device if isinstance(as_built, Tensor) else device, copy=True)
    if isinstance(saved, dict):
        built = as_built if isinstance(as_built, dict) else {}
        return _refill(built, {k: _restore(v, built.get(k), device) for k, v in saved.items()})
    if isinstance(saved, list | tuple | set):
        items = type(saved)(_restore(item, None, device) for item in saved)
        return _refill(as_built, items) if isinstance(as_built, deque) else items
    return saved


def _identity(value: Any) -> tuple[list[Any], list[Any]]:
    """Return the objects that a value is made of, and marks that show their changes in place."""
    objects, marks = [value], list[Any]()
    for item in objects:  # The list grows as containers are opened.
        if isinstance(item, Tensor):
            marks.append(item._version)
        elif isinstance(item, np.ndarray):
            marks.append(hash(item.tobytes()))
        elif isinstance(item, (*CONTAINERS, tuple)):
            objects += [*item, *item.values()] if isinstance(item, dict) else item
            marks.append(len(item))
    return objects, marks


def _differ(first: tuple[list[Any], list[Any]], second: tuple[list[Any], list[Any]]) -> bool:
    return first[1] != second[1] or any(map(is_not, first[0], second[0]))
