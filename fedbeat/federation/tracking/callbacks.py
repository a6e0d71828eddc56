"""Calling the hooks of Fabric callbacks.

They run in the server's process, with these arguments:

- `on_fit_start(run)` and `on_fit_end(run)`, where `run` is a `fedbeat.Run`.
- `on_stage_start(stage, rounds, done)`, where `done` counts the rounds of an earlier start.
- `on_message(stage, task, client, sent, reply)`, for each reply of a client.
- `on_round_end(row)`, with the committed row of `metrics.csv`. The next round waits for it.
- `on_stage_end(stage, figures)`, once the stage is committed.
- `teardown()`, also after an error or Ctrl-C.
"""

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


def build_callback(callback: Any) -> Any:
    """Return the callback, built if given by class path. Refuse one that fedbeat cannot call."""
    if isinstance(callback, str):
        callback = {"class_path": callback}
    blueprint = None
    if isinstance(callback, Mapping):
        callback_class = getattr(trainer_callbacks, str(callback.get("class_path")), None)
        blueprint = Blueprint(callback_class) if callback_class else Blueprint.of(callback)
    callback_class = blueprint.target if blueprint else type(callback)
    remedy = "Give a Fabric callback: any class with hooks such as on_round_end(self, row)."
    require(
        not (
            isinstance(callback_class, type)
            and issubclass(callback_class, trainer_callbacks.Callback)
        ),
        f"The callback {callback_class.__name__} needs a lightning.Trainer. {remedy}",
    )
    require(
        any(hasattr(callback_class, hook) for hook in HOOKS),
        f"The callback {callback_class.__name__} has no hook that fedbeat calls. {remedy}",
    )
    return blueprint() if blueprint else callback


def call_hook(callbacks: Sequence[Any], hook: str, *args: Any, **kwargs: Any) -> None:
    """Call the named hook of each callback that has it."""
    for callback in callbacks:
        if method := getattr(callback, hook, None):
            method(*args, **kwargs)
