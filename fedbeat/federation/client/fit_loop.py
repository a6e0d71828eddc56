"""Local training: the loop of `lightning.Trainer.fit`, for one round on one client.

A stage is one long fit, and each visit resumes it at the round's first epoch. The hooks come in the
order of Lightning's `fit_loop.py`, `training_epoch_loop.py` and `evaluation_loop.py`.

Every hook from `prepare_data` to `teardown` runs in each round, with no sanity check. Epochs and
steps count on through rounds that the client sat out, and so do its schedulers, unless they wait
for a plateau or the module steps them. The optimiser is new in each round, but keeps a learning
rate that the module has changed. Each round starts with the `train()` and `eval()` modes that the
module was built with.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedbeat.errors import require
from fedbeat.federation.client.hooks import (
    hooks_about,
    require_supported,
    takes_batch_index,
    user_hooks,
)
from fedbeat.federation.client.logged import LoggedValues, Report
from fedbeat.federation.client.module_state import reset_metrics
from fedbeat.federation.client.optimization import Optimization, drop_gradients
from fedbeat.federation.client.resuming import FitMemory
from fedbeat.federation.client.trainer_state import TrainerState
from fedbeat.federation.plan import Plan

HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Loader(NamedTuple):
    """Some samples, as a function that yields one epoch of batches on the device."""

    batches: Callable[[], Iterable[tuple[Tensor, ...]]]
    sample_count: int


class FitLoop:
    """Runs a module's hooks for one round. As a context, it gives the module its `trainer`.

    Args:
        batch_counts: The number of batches in each of the round's epochs.
        precision: Fabric's precision plugin.
        report: Takes what the module logs.
    """

    def __init__(
        self,
        module: LightningModule,
        plan: Plan,
        round: int,
        batch_counts: list[int],
        precision: Any,
        report: Report,
    ) -> None:
        require_supported(type(module))
        self.module, self.plan, self.round, self.batch_counts = module, plan, round, batch_counts
        self.precision, self.report = precision, report
        self.trainer = TrainerState(module, batch_counts, round, plan.rounds, precision.precision)
        self.hooks = user_hooks(type(module))
        self.lacks_validation_samples = False
        dtype = HALF_TYPES.get(precision.precision)
        # Cached casts of the weights would be stale after a step within `training_step`.
        self.autocast = (
            torch.autocast(precision.device, dtype, cache_enabled=False) if dtype else nullcontext()
        )

    def __enter__(self) -> "FitLoop":
        _set_trainer(self.module, self.trainer)
        return self

    def __exit__(self, *error: Any) -> None:
        _set_trainer(self.module, None)

    def fit(
        self,
        train: Loader,
        validation: Loader | None,
        configure_optimizers: Callable[[], Any],
        optimizer_state: Mapping[int, Any] | None,
        memory: FitMemory | None,
    ) -> Optimizer:
        """Train for the round, and return the first optimiser.

        Args:
            validation: The client's held-out samples, or None if no client has any.
            optimizer_state: The `state` to give the first optimiser.
            memory: None for fedbeat's own modules, whose state follows from the round.
        """
        module, trainer = self.module, self.trainer
        logged = self._enter_phase("train", train)
        self._set_up("prepare_data")
        self._set_up("setup", "fit")
        self._set_up("configure_model")
        if memory:
            reset_metrics(module)
            memory.load_module(trainer)
        scaler = getattr(self.precision, "scaler", None)
        scaler = scaler and copy.deepcopy(scaler)  # Each client has its own loss scale.
        optimization = Optimization(module, configure_optimizers(), scaler)
        trainer.strategy, optimizer = optimization, optimization.optimizers[0]
        if optimizer_state:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
        if scaler:
            optimization.zero_momentum_buffers()
        if memory:
            self._skip_rounds(memory.load_optimization(trainer, self.round))
        # A scheduler replaces the plan's schedule.
        lr_factor = 1 if optimization.schedulers else self.plan.lr_factor(self.round)
        for group in optimization.groups:
            group["lr"] *= lr_factor
        held_out = validation if self.hooks and self._wants_validation() else None
        self.lacks_validation_samples = held_out is not None and not held_out.sample_count

        self._set_up("on_fit_start")
        self._set_up("on_train_start")
        for batch_count in self.batch_counts:
            self._run_epoch(islice(train.batches(), batch_count), batch_count, logged, held_out)
        module.on_train_end()
        logged.end_epoch()
        if memory:
            trainer.require_same_settings()
            memory.save(trainer, self.round, lr_factor)
        module.on_fit_end()
        module.teardown("fit")
        for trained in optimization.optimizers:  # The next client gets the same module.
            drop_gradients(trained)
        return optimizer

    def test(self, loader: Loader) -> None:
        """Run the module's test hooks, as `Trainer.test` does after a fit."""
        self._enter_phase("test", loader)
        self._set_up("setup", "test")
        reset_metrics(self.module)
        self._evaluate("test", loader)
        self.module.teardown("test")

    def _set_up(self, hook: str, *arguments: Any) -> None:
        """Call a hook, and refuse it if it adds or replaces weights, which the server lacks."""
        module = self.module
        if hook not in self.hooks:
            getattr(module, hook)(*arguments)
            return
        names, parameters = module.state_dict().keys(), set(module.parameters())
        getattr(module, hook)(*arguments)
        require(
            module.state_dict().keys() == names and set(module.parameters()) == parameters,
            f"{type(module).__name__}.{hook} adds or replaces layers, but the server must know all "
            "weights before a client trains. Build them in __init__.",
        )

    def _run_epoch(
        self, batches: Iterable[Any], count: int, logged: LoggedValues, held_out: Loader | None
    ) -> None:
        module, trainer, optimization = self.module, self.trainer, self.trainer.strategy
        trainer.is_last_batch = False
        module.on_train_epoch_start()
        for batch_idx, prepared in enumerate(batches):
            trainer.is_last_batch = batch_idx == count - 1
            batch = self._transfer(prepared)
            logged.batch_size = len(prepared[0])
            is_skipped = module.on_train_batch_start(batch, batch_idx) == -1
            outputs = None if is_skipped else self._run_batch(batch, batch_idx)
            optimization.step_schedulers("step", batch_idx)
            if trainer.is_last_batch or is_skipped:
                optimization.step_schedulers("epoch", trainer.current_epoch)
            if is_skipped:  # The hook has asked to end the epoch.
                break
            module.on_train_batch_end(outputs, batch, batch_idx)
            if trainer.is_last_batch and held_out and held_out.sample_count:
                module.on_validation_model_zero_grad()
                self._evaluate("validation", held_out)
            optimization.step_schedulers("step", batch_idx, self._read_monitor)
        logged.batch_size = None
        module.on_train_epoch_end()
        logged.end_epoch()
        optimization.step_schedulers("epoch", trainer.current_epoch, self._read_monitor)
        trainer.current_epoch += 1

    def _run_batch(self, batch: Any, batch_idx: int) -> Any:
        """Call `training_step`, with the optimiser's step around it unless the module takes it."""
        training_step = partial(self._call_step, "training_step", batch, batch_idx)
        if self.module.automatic_optimization:
            epoch = self.trainer.current_epoch
            return self.trainer.strategy.run_automatic(training_step, epoch, batch_idx)
        output = training_step()
        return {"loss": output.detach()} if isinstance(output, Tensor) else dict(output or {})

    @torch.no_grad()
    def _evaluate(self, phase: str, loader: Loader) -> None:
        """Run the hooks of the phase `validation` or `test` over one epoch."""

        def call(hook: str, *arguments: Any) -> None:
            getattr(self.module, f"on_{phase}_{hook}")(*arguments)

        modes = {part: part.training for part in self.module.modules()}
        outer_phase, logged = self.trainer.phase, self._enter_phase(phase, loader)
        call("model_eval")
        call("start")
        call("epoch_start")
        for batch_idx, prepared in enumerate(loader.batches()):
            batch = self._transfer(prepared)
            logged.batch_size = len(prepared[0])
            call("batch_start", batch, batch_idx)
            outputs = self._call_step(f"{phase}_step", batch, batch_idx)
            call("batch_end", outputs, batch, batch_idx)
        logged.batch_size = None
        call("epoch_end")
        logged.end_epoch()
        call("end")
        if f"on_{phase}_model_train" in self.hooks:
            call("model_train")
        else:
            for part, mode in modes.items():
                part.training = mode
        self.trainer.phase = outer_phase

    def _call_step(self, name: str, batch: Any, batch_idx: int) -> Any:
        step = getattr(self.module, name)
        has_index = name not in self.hooks or takes_batch_index(type(self.module), name)
        with self.autocast:
            return step(batch, batch_idx) if has_index else step(batch)

    def _transfer(self, batch: Any) -> Any:
        """Pass a batch, which is on the device already, through the module's transfer hooks."""
        module = self.module
        if "on_before_batch_transfer" in self.hooks or "transfer_batch_to_device" in self.hooks:
            device = batch[0].device
            batch = module.on_before_batch_transfer(move_data_to_device(batch, "cpu"), 0)
            batch = module.transfer_batch_to_device(batch, device, 0)
        return module.on_after_batch_transfer(batch, 0)

    def _skip_rounds(self, count: int) -> None:
        """Step the schedulers through the rounds just before this one, which the client missed."""
        trainer, optimization = self.trainer, self.trainer.strategy
        if not (count and optimization.schedulers):
            return
        trainer.current_epoch -= count * len(self.batch_counts)
        trainer.earlier_steps -= count * sum(self.batch_counts)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for batch_count in self.batch_counts * count:
                for batch_idx in range(batch_count):
                    trainer.earlier_steps += 1
                    optimization.step_schedulers("step", batch_idx)
                optimization.step_schedulers("epoch", trainer.current_epoch)
                trainer.current_epoch += 1

    def _wants_validation(self) -> bool:
        """Return whether anything would use it. The stages score fedbeat's own modules."""
        return bool(hooks_about(type(self.module), "validation")) or any(
            config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
            for config in self.trainer.strategy.schedulers
        )

    def _read_monitor(self, config: Any) -> Tensor | None:
        values = self.trainer.callback_metrics
        require(
            config.monitor in values or not config.strict or self.lacks_validation_samples,
            f"{type(config.scheduler).__name__} monitors {config.monitor}, but the module has "
            f"logged only {sorted(values)}. Log that name. Validation also needs --data.holdout.",
        )
        return values.get(config.monitor)

    def _enter_phase(self, phase: str, loader: Loader) -> LoggedValues:
        """Tell the module which phase it is in, and return what collects its logs there."""
        logs = self.trainer.logged_by_phase
        if phase not in logs:
            logs[phase] = LoggedValues(self.report, loader.sample_count, phase == "train")
        self.trainer.phase = phase
        return logs[phase]


def _set_trainer(module: LightningModule, trainer: TrainerState | None) -> None:
    """Set `module.trainer`, whose setter would cost a tiny client 3%, and redirect `module.log`."""
    attributes = vars(module)
    attributes["_trainer"] = trainer
    if trainer is None:
        attributes.pop("log", None)
    else:
        attributes["log"] = trainer.log
    for child in module._modules.values():
        if isinstance(child, LightningModule):
            _set_trainer(child, trainer)
