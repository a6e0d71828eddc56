"""What a client keeps of a module's fit from one round to the next, beside the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fedbeat.errors import require
from fedbeat.federation.client.hooks import user_hooks
from fedbeat.federation.client.trainer_state import TrainerState
from fedbeat.federation.plan import Plan
from fedbeat.runs.checkpoints import snapshot

PLAIN_HOOKS = {"training_step", "configure_optimizers"}
STORABLE = Tensor | int | float | str | bytes | Mapping | set | None


class FitMemory:
    """Restores and saves schedulers, the loss scaler, and what `on_save_checkpoint` adds.

    A module whose state follows from the round alone reads and writes no file.

    Args:
        read: Returns the `unsaved` of the client's last fit of this module, or {}.

    Attributes:
        unsaved: After the fit, the state to store, if there is any.
    """

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read
        self._saved: dict[str, Any] | None = None
        self._first_options: list[dict[str, Any]] = []
        self.unsaved: dict[str, Any] = {}

    def load_module(self, trainer: TrainerState) -> None:
        """Call `on_load_checkpoint`, if the client has trained this module before."""
        module = trainer.model
        if user_hooks(type(module)) - PLAIN_HOOKS or not module.automatic_optimization:
            self._saved = self._read()
        if self._saved and self._saved["added"]:
            module.on_load_checkpoint({**_stock_checkpoint(trainer), **self._saved["added"]})

    def load_optimization(self, trainer: TrainerState, plan: Plan, round: int) -> int:
        """Set the step count and the rates. Return the rounds that the schedulers are behind."""
        optimization, is_automatic = trainer.strategy, trainer.model.automatic_optimization
        if self._saved is None and (optimization.schedulers or optimization.scaler):
            self._saved = self._read()
        saved = self._saved or {}
        if saved and optimization.scaler:
            optimization.scaler.load_state_dict(saved["scaler"])
        if saved and not _can_continue(saved, trainer, round):
            saved = {}

        missed_rounds = round - 1 - saved.get("round", 0)
        missed_steps = missed_rounds * trainer.steps_per_round * len(optimization.optimizers)
        trainer.earlier_steps = saved.get("global_step", 0) + missed_steps
        for config, state in zip(
            optimization.schedulers, saved.get("schedulers", ()), strict=False
        ):
            config.scheduler.load_state_dict(state)
        for group, options in zip(optimization.groups, saved.get("options", ()), strict=False):
            group.update(options)
        if not optimization.schedulers:  # A scheduler replaces the plan's schedule.
            for group in optimization.groups:
                group["lr"] *= plan.lr_factor(round)
        if self._saved is not None:
            self._first_options = optimization.group_options()
        return missed_rounds if is_automatic else 0

    def save(self, trainer: TrainerState, plan: Plan, round: int) -> None:
        """Call `on_save_checkpoint`, and set `unsaved` if the next round needs anything."""
        if self._saved is None:
            return
        module, optimization = trainer.model, trainer.strategy
        added = {}
        if "on_save_checkpoint" in user_hooks(type(module)):
            checkpoint = _stock_checkpoint(trainer)
            stock_keys = set(checkpoint)
            module.on_save_checkpoint(checkpoint)
            added = {key: checkpoint[key] for key in checkpoint if key not in stock_keys}
        options = optimization.group_options()
        has_own_rates = self._saved.get("options") or options != self._first_options
        if not optimization.schedulers:
            options = [{**group, "lr": group["lr"] / plan.lr_factor(round)} for group in options]
        state = {
            "added": added,
            "options": options if has_own_rates or optimization.schedulers else [],
            "schedulers": [config.scheduler.state_dict() for config in optimization.schedulers],
            "scaler": optimization.scaler.state_dict() if optimization.scaler else {},
        }
        planned_steps = round * trainer.steps_per_round
        if self._saved or any(state.values()) or trainer.global_step != planned_steps:
            counters = {"round": round, "global_step": trainer.global_step}
            self.unsaved = _storable({**state, **counters, "length": _length(trainer)})


def _can_continue(saved: Mapping[str, Any], trainer: TrainerState, round: int) -> bool:
    """Return whether to take up saved schedulers, and not to step new ones up to this round.

    A saved scheduler holds the old length of a stage that has been given more rounds.
    """
    schedulers = trainer.strategy.schedulers
    can_be_replayed = trainer.model.automatic_optimization and any(
        not config.reduce_on_plateau for config in schedulers
    )
    return saved["round"] < round and (saved["length"] == _length(trainer) or not can_be_replayed)


def _length(trainer: TrainerState) -> list[int]:
    return [trainer.max_epochs, trainer.estimated_stepping_batches]


def _stock_checkpoint(trainer: TrainerState) -> dict[str, Any]:
    counters = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
    return {**counters, "state_dict": trainer.model.state_dict()}


def _storable(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that loads without unpickling any class, or refuse the values that do not."""
    state = tree_map_only(np.generic, lambda number: number.item(), state)
    kinds = {type(leaf).__name__ for leaf in tree_leaves(state) if not isinstance(leaf, STORABLE)}
    require(
        not kinds,
        f"A scheduler's state_dict or on_save_checkpoint holds a {', '.join(sorted(kinds))}. A "
        "client stores only tensors, numbers and strings, in lists and dicts.",
    )
    return {**state, "added": snapshot(state["added"])}
