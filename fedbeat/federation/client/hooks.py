"""Which of Lightning's hooks a module defines, and which of those a client cannot call."""

import inspect
import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from lightning import LightningModule
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks

from fedbeat.data.description import Description
from fedbeat.errors import require

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARIES = ("lightning.", "pytorch_lightning.", "fedbeat.")
_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")
_REMOVED = ("training_epoch_end", "validation_epoch_end", "test_epoch_end", "training_step_end")
# The hooks that are refused, each with the reason and the remedy.
REFUSED = {
    **dict.fromkeys(_LOADERS, "batches come from the clients. Remove it, and pass --data.source"),
    **dict.fromkeys(_REMOVED, "Lightning 2 has removed it. Use a hook such as on_train_epoch_end"),
    "configure_callbacks": "clients run no callbacks. Move their work into the module's own hooks",
    "configure_sharded_model": "a client has one device. Build the layers in __init__",
    "log": "a client collects the logged values itself. Give the method another name",
}
HOOKS = frozenset(
    {
        *(name for mixin in (ModelHooks, DataHooks, CheckpointHooks) for name in vars(mixin)),
        *("training_step", "validation_step", "test_step", "predict_step", "backward"),
        *("configure_optimizers", "configure_gradient_clipping", "lr_scheduler_step"),
        *("optimizer_step", "optimizer_zero_grad", *REFUSED),
    }
)


def _cached(function: Function) -> Function:
    """Cache a function, and keep its signature: mypy takes a module's class for unhashable."""
    return cast(Function, cache(function))


@_cached
def user_hooks(module_class: Any) -> frozenset[str]:
    """Return the hooks that the class defines, other than Lightning's and fedbeat's own."""
    # By name, since the package `pytorch_lightning` has a LightningModule of its own.
    if not any(base.__name__ == "LightningModule" for base in getattr(module_class, "__mro__", ())):
        return frozenset()
    defined = {name: getattr(module_class, name, None) for name in HOOKS if name[0] != "_"}
    return frozenset(
        name
        for name, hook in defined.items()
        if hook is not None and not getattr(hook, "__module__", "").startswith(_LIBRARIES)
    )


@_cached
def hooks_about(module_class: type, *words: str) -> list[str]:
    """Return the user's hooks whose names contain any of the words, such as `validation`."""
    return sorted(name for name in user_hooks(module_class) if any(word in name for word in words))


@_cached
def takes_batch_index(module_class: type, step: str) -> bool:
    """Return whether a step takes `batch_idx`, which Lightning lets it leave out."""
    arguments = inspect.getfullargspec(inspect.unwrap(getattr(module_class, step)))
    return len(arguments.args) > 2 or arguments.varargs is not None


def module_to_train(module: Any) -> LightningModule:
    """Return the module, or its network if that has its own `training_step` and may use it."""
    network = module._modules.get("network")
    has_own_loss = "training_step" in user_hooks(type(network))
    return network if has_own_loss and getattr(module, "is_plain", False) else module


@_cached
def require_supported(module_class: type) -> None:
    """Refuse, by name, every hook of the class that a client cannot honour."""
    hooks = user_hooks(module_class)
    faults = [f"{name}: {REFUSED[name]}." for name in sorted(hooks & REFUSED.keys())]
    for step in hooks_about(module_class, "training_step", "validation_step", "test_step"):
        arguments = inspect.signature(getattr(module_class, step)).parameters
        for argument in sorted({"dataloader_iter", "optimizer_idx"} & arguments.keys()):
            faults.append(f"{step}: it gets no {argument}. Let it take (batch, batch_idx).")
    heading = f"{module_class.__name__} has hooks that a client cannot call."
    require(not faults, "\n  ".join([heading, *faults]))


def check_before_training(module_class: Any, description: Description) -> None:
    """Refuse the hooks that cannot be honoured, and name those that this run does not reach."""
    require_supported(module_class)
    remarks = {
        "predict": "is for a stock Trainer's `predict`. Scores and predictions use `forward`",
        "transfer": "acts on the batches of steps alone. Scores and predictions use `forward`",
    }
    if not description.held_out:
        remarks["validation"] = "is not called, as no labels are held out. Set --data.holdout"
    for word, remark in remarks.items():
        for hook in hooks_about(module_class, word):
            log.warning("%s.%s %s.", module_class.__name__, hook, remark)
