"""Calling the hooks of Fabric callbacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import lightning.pytorch.callbacks as trainer_callbacks

from fedbeat.blueprint import Blueprint
from fedbeat.errors import require

HOOKS = (
    "on_fit_start",
    "on_stage_start",
    "on_message",
    "on_round_end",
    "on_stage_end",
    "on_fit_end",
    "teardown",
)


def checked(callback: Any) -> Any:
    """The callback, built if it is given by class path. It must be able to do without a Trainer."""
    if isinstance(callback, str):
        callback = {"class_path": callback}
    blueprint = None
    if isinstance(callback, Mapping):
        kind = getattr(trainer_callbacks, str(callback.get("class_path")), None)
        blueprint = Blueprint(kind) if kind else Blueprint.of(callback)
    kind = blueprint.target if blueprint else type(callback)
    remedy = "Give a Fabric callback: any class with hooks such as on_round_end(self, row)."
    require(
        not (isinstance(kind, type) and issubclass(kind, trainer_callbacks.Callback)),
        f"The callback {kind.__name__} needs a lightning.Trainer. {remedy}",
    )
    require(
        any(hasattr(kind, hook) for hook in HOOKS),
        f"The callback {kind.__name__} has no hook that fedbeat calls. {remedy}",
    )
    return blueprint() if blueprint else callback


def call(callbacks: Sequence[Any], hook: str, *args: Any, **kwargs: Any) -> None:
    for callback in callbacks:
        if method := getattr(callback, hook, None):
            method(*args, **kwargs)
