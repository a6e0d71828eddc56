"""What a client keeps of a module's fit from one round to the next, beside the weights."""

from typing import Any

from fedbeat.errors import UserError
from fedbeat.federation.client.hooks import user_hooks
from fedbeat.federation.client.module_state import storable_copy
from fedbeat.federation.client.trainer_state import TrainerState


class FitMemory:
    """Restores and saves schedulers, rates, the loss scaler, and what `on_save_checkpoint` adds.

    Args:
        saved: The `unsaved` of the client's last fit of this module, or {}.

    Attributes:
        unsaved: After the fit, the state to store. It is empty if all follows from the round.
    """

    def __init__(self, saved: dict[str, Any]) -> None:
        self._saved = saved
        self.unsaved: dict[str, Any] = {}

    def load_module(self, trainer: TrainerState) -> None:
        """Call `on_load_checkpoint`, if the client's last fit added anything to the checkpoint."""
        if added := self._saved.get("added"):
            trainer.model.on_load_checkpoint({**_stock_checkpoint(trainer), **added})

    def load_optimization(self, trainer: TrainerState, round: int) -> int:
        """Set the step count and the rates. Return the rounds that the schedulers are behind."""
        optimization, saved = trainer.strategy, self._saved
        if saved and optimization.scaler:
            optimization.scaler.load_state_dict(saved["scaler"])
        if saved and not _can_continue(saved, trainer, round):
            saved = {}

        missed_rounds = round - 1 - saved.get("round", 0)
        trainer.earlier_steps = saved.get("global_step", 0) + _steps_of(missed_rounds, trainer)
        states = saved.get("schedulers", ())
        for config, state in zip(optimization.schedulers, states, strict=False):
            config.scheduler.load_state_dict(state)
        for group, options in zip(optimization.groups, saved.get("options", ()), strict=False):
            group.update(options)
        self._first_options = optimization.group_options()
        return missed_rounds if trainer.model.automatic_optimization else 0

    def save(self, trainer: TrainerState, round: int, lr_factor: float) -> None:
        """Call `on_save_checkpoint`, and set `unsaved` if the next round needs anything.

        Args:
            lr_factor: The factor by which the plan's schedule scaled this round's rates.
        """
        module, optimization = trainer.model, trainer.strategy
        added = {}
        if "on_save_checkpoint" in user_hooks(type(module)):
            checkpoint = _stock_checkpoint(trainer)
            stock_keys = set(checkpoint)
            module.on_save_checkpoint(checkpoint)
            added = {key: checkpoint[key] for key in checkpoint if key not in stock_keys}
        options = optimization.group_options()
        untouched = [{**group, "lr": group["lr"] * lr_factor} for group in self._first_options]
        if optimization.schedulers or self._saved.get("options") or options != untouched:
            options = [{**group, "lr": group["lr"] / lr_factor} for group in options]
        else:
            options = []
        state: dict[str, Any] = {
            "added": added,
            "options": options,
            "schedulers": [config.scheduler.state_dict() for config in optimization.schedulers],
            "scaler": optimization.scaler.state_dict() if optimization.scaler else {},
        }
        if self._saved or any(state.values()) or trainer.global_step != _steps_of(round, trainer):
            state |= {"round": round, "global_step": trainer.global_step}
            try:
                self.unsaved = storable_copy({**state, "length": _length(trainer)})
            except TypeError as error:
                raise UserError(
                    f"A scheduler's state_dict or on_save_checkpoint holds a {error}. A client "
                    "stores only tensors, numbers and strings, in lists and dicts."
                ) from None


def _steps_of(rounds: int, trainer: TrainerState) -> int:
    """Return the steps of so many rounds, if every optimiser steps after every batch."""
    return rounds * trainer.steps_per_round * len(trainer.strategy.optimizers)


def _can_continue(saved: dict[str, Any], trainer: TrainerState, round: int) -> bool:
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
