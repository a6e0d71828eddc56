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
            first, second = group["betas"]
            for parameter in group["params"]:
                state, square = self.state[parameter], parameter.grad.square()
                steps = state["steps"] = state.get("steps", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(square))
                power = state.setdefault("power", torch.zeros_like(square))
                mean.lerp_(parameter.grad, 1 - first)
                power.addcmul_((square - power).sign_(), square, value=1 - second)
                scale = (power / (1 - second**steps)).sqrt_().add_(group["eps"])
                parameter.addcdiv_(mean, scale, value=-group["lr"] / (1 - first**steps))


# Chosen on MNIST. Longer steps, or the paper's β₁ of 0.9, made networks memorise wrong labels.
_ADAPTIVE: dict[str, Any] = {"lr": 0.05, "betas": (0.5, 0.99), "eps": 0.04}
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "momentum": partial(SGD, lr=1.0, momentum=0.5, dampening=0.5, foreach=False),
    "adam": partial(Adam, foreach=False, **_ADAPTIVE),
    "yogi": partial(Yogi, **_ADAPTIVE),
}


@dataclass(frozen=True)
class ServerOptimizer(Step):
    name: ServerOptimizerName
    lr: float | None = None

    def on_server(self, change: Tensor, memory: dict[str, Any]) -> Tensor:
        step = torch.zeros_like(change)
        step.grad = -change
        optimizer = OPTIMIZERS[self.name]([step], **({"lr": self.lr} if self.lr else {}))
        optimizer.state[step] = memory
        optimizer.step()
        return step.detach()
