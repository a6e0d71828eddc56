"""Optimisers that take the clients' mean change for a negative gradient (Reddi et al., 2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from fedbeat.federation.aggregation.step import Step

ServerOptimizerName = Literal["momentum", "adam", "yogi"]


class Yogi(Optimizer):
    """Adam, but its second moment moves towards g² by (1 − β₂)·g² (Zaheer et al., 2018)."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                squared_gradient = parameter.grad.square()
                steps = state["steps"] = state.get("steps", 0) + 1
                first_moment = state.setdefault("mean", torch.zeros_like(squared_gradient))
                second_moment = state.setdefault("power", torch.zeros_like(squared_gradient))
                first_moment.lerp_(parameter.grad, 1 - beta1)
                direction = (squared_gradient - second_moment).sign_()
                second_moment.addcmul_(direction, squared_gradient, value=1 - beta2)
                scale = (second_moment / (1 - beta2**steps)).sqrt_().add_(group["eps"])
                parameter.addcdiv_(first_moment, scale, value=-group["lr"] / (1 - beta1**steps))


# Chosen on MNIST. Longer steps, or the paper's β₁ of 0.9, made networks memorise wrong labels.
_ADAPTIVE: dict[str, Any] = {"lr": 0.05, "betas": (0.5, 0.99), "eps": 0.04}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "momentum": partial(SGD, lr=1.0, momentum=0.5, dampening=0.5, foreach=False),
    "adam": partial(Adam, foreach=False, **_ADAPTIVE),
    "yogi": partial(Yogi, **_ADAPTIVE),
}


@dataclass(frozen=True)
class ServerOptimizer(Step):
    """The step that `--trainer.server_optimizer` adds."""

    name: ServerOptimizerName
    lr: float | None = None

    def on_server(self, change: Tensor, memory: dict[str, Any]) -> Tensor:
        # The optimiser moves a parameter that starts at zero, so its new value is the step.
        step = torch.zeros_like(change)
        step.grad = -change
        optimizer = OPTIMIZERS[self.name]([step], **({"lr": self.lr} if self.lr else {}))
        optimizer.state[step] = memory
        optimizer.step()
        return step.detach()
