"""A module's optimisers, schedulers and loss scaler during one fit on a client.

`Optimization` is what a module finds as `trainer.strategy` and as `trainer.precision_plugin`, so
its methods have the names and arguments by which `LightningModule` calls those.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.core import optimizer as stock
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from fedbeat.errors import UserError, require
from fedbeat.federation.client.hooks import user_hooks

Closure = Callable[[], Tensor | None]
# Given a closure, these would only call it before they step.
NEED_NO_CLOSURE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class Optimization:
    """Takes backward passes and optimiser steps, with Lightning's hooks around them.

    Args:
        configured: What `configure_optimizers` returned.
        scaler: Under `16-mixed`, this client's loss scaler.

    Attributes:
        step_count: The optimisers' steps in this fit.
    """

    def __init__(self, module: LightningModule, configured: Any, scaler: GradScaler | None) -> None:
        self.lightning_module = module
        self.optimizers, self.schedulers = _parse_configured(module, configured)
        self.scaler = scaler
        self.step_count = 0
        self._hooks = user_hooks(type(module))
        self._unscaled: set[Optimizer] = set()

    @cached_property
    def _lightning_optimizers(self) -> list[Any]:
        """What `self.optimizers()` returns: wrappers whose `step` calls `optimizer_step` here."""
        wrap = stock.LightningOptimizer._to_lightning_optimizer
        return [wrap(optimizer, self) for optimizer in self.optimizers]  # type: ignore[arg-type]

    def run_automatic(self, training_step: Callable[[], Any], epoch: int, batch_idx: int) -> Any:
        """Take one step of automatic optimisation, and return the training step's outputs."""
        module, optimizer = self.lightning_module, self.optimizers[0]
        outputs: dict[str, Any] = {}

        def closure() -> Tensor | None:
            output = training_step()
            loss = output["loss"] if isinstance(output, Mapping) else output
            module.on_before_zero_grad(optimizer)
            if "optimizer_zero_grad" in self._hooks:
                module.optimizer_zero_grad(epoch, batch_idx, optimizer)
            else:
                drop_gradients(optimizer)
            if loss is None:
                return None
            self.backward(loss, optimizer)
            outputs.update(output if isinstance(output, Mapping) else {}, loss=loss.detach())
            return outputs["loss"]

        step_count = self.step_count
        if "optimizer_step" in self._hooks:
            wrapper = self._lightning_optimizers[0]
            module.optimizer_step(epoch, batch_idx, wrapper, torch.enable_grad()(closure))
        else:
            self.optimizer_step(optimizer, closure, is_eager=True)
        self.step_count = step_count + 1  # Lightning counts the hook, however often that steps.
        return outputs

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        module = self.lightning_module
        loss = self.scaler.scale(loss) if self.scaler else loss
        module.on_before_backward(loss)
        module.backward(loss, *args, **kwargs)
        module.on_after_backward()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Closure, is_eager: bool = False, **kwargs: Any
    ) -> Any:
        """Step an optimiser, whose gradients the closure may still have to compute.

        Args:
            is_eager: Run the closure first, so that an optimiser which ignores it trains too.
        """
        module = self.lightning_module

        def compute_gradients() -> Any:
            loss = closure()
            self._unscale(optimizer)
            module.on_before_optimizer_step(optimizer)
            if module.automatic_optimization and "configure_gradient_clipping" in self._hooks:
                module.configure_gradient_clipping(optimizer, None, None)
            return loss

        if self.scaler:
            result = compute_gradients()
            if any(parameter.grad is not None for parameter in _parameters(optimizer)):
                self.scaler.step(optimizer, **kwargs)
                self.scaler.update()
            self._unscaled.clear()
        elif is_eager and type(optimizer) in NEED_NO_CLOSURE:
            result = compute_gradients()
            optimizer.step()
        else:
            pending = [compute_gradients()] if is_eager else []

            def next_loss() -> Any:
                return pending.pop() if pending else torch.enable_grad()(compute_gradients)()

            result = optimizer.step(closure=next_loss, **kwargs)
        self.step_count += 1
        return result

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: str) -> None:
        if limit > 0:
            self._unscale(optimizer.optimizer if hasattr(optimizer, "_strategy") else optimizer)
            utils = torch.nn.utils
            clip = utils.clip_grad_value_ if algorithm == "value" else utils.clip_grad_norm_
            clip(_parameters(optimizer), limit)

    def all_gather(self, tensor: Tensor, **options: Any) -> Tensor:
        return tensor  # A client is one process. Other processes play other clients.

    def step_schedulers(
        self, interval: str, index: int, read_monitor: Callable[[Any], Any] | None = None
    ) -> None:
        """Step the schedulers that are due after the batch or the epoch of this index.

        Args:
            read_monitor: Returns a scheduler's monitored value. With it, those that wait for a
                plateau are stepped, and without it the others.
        """
        for config in self.schedulers:
            is_due = config.interval == interval and (index + 1) % config.frequency == 0
            if not (is_due and self.lightning_module.automatic_optimization):
                continue
            if config.reduce_on_plateau != bool(read_monitor):
                continue
            value = read_monitor(config) if read_monitor else None
            if value is not None or not read_monitor:
                self.lightning_module.lr_scheduler_step(config.scheduler, value)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all optimisers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def group_options(self) -> list[dict[str, Any]]:
        """Return each group's learning rate, momentum and other options."""
        return [{key: group[key] for key in group if key != "params"} for group in self.groups]

    def zero_momentum_buffers(self) -> None:
        """Create fused SGD's momentum, which stays uninitialised if the scaler skips step 1."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
                    for parameter in group["params"]:
                        state = optimizer.state[parameter]
                        state.setdefault("momentum_buffer", torch.zeros_like(parameter))

    def _unscale(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the loss scale, at most once for each step."""
        if not self.scaler or optimizer in self._unscaled:
            return
        if any(parameter.grad is not None for parameter in _parameters(optimizer)):
            self.scaler.unscale_(optimizer)
            self._unscaled.add(optimizer)


def drop_gradients(optimizer: Optimizer) -> None:
    """Do as `optimizer.zero_grad()`, whose wrappers would cost a tiny client 5% of its visit."""
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for parameter in _parameters(optimizer):
        parameter.grad = None


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _parse_configured(
    module: LightningModule, configured: Any
) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """Return the optimisers and schedulers, by Lightning's own reading of every allowed form."""
    if isinstance(configured, Optimizer):
        return [configured], []
    name = f"{type(module).__name__}.configure_optimizers"
    require(configured, f"{name} returned no optimiser, so nothing would train.")
    try:
        optimizers, schedulers, monitor = stock._configure_optimizers(configured)
        if module.automatic_optimization:
            configs = stock._configure_schedulers_automatic_opt(schedulers, monitor)
        else:
            configs = stock._configure_schedulers_manual_opt(schedulers)
        stock._validate_multiple_optimizers_support(optimizers, module)
        stock._validate_optimizers_attached(optimizers, configs)
        stock._validate_scheduler_api(configs, module)
    except (MisconfigurationException, RuntimeError, TypeError) as error:
        raise UserError(f"{name}: {error}") from error
    return optimizers, configs
