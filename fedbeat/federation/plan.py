"""How long and how fast a stage trains."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

import torch

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import UserError, require, require_at_least

# With `epochs` left open, the average client makes about so many steps, in at most so many passes.
AUTO_STEPS, MAX_AUTO_EPOCHS = 25, 10


@dataclass(frozen=True)
class Plan:
    """The training of one stage.

    Args:
        rounds: The number of rounds.
        epochs: A client's passes over its samples in each round. With null, the average client
            makes about 25 steps, in 1 to 10 passes.
        batch_size: Samples per step.
        max_steps: End a client's work in a round after this many steps.
        participation: The share of clients that is drawn for each round.
        optimizer: A name in torch.optim, or a class path.
        lr: The learning rate at the first round.
        momentum: For optimisers that take one, such as SGD.
        weight_decay: As the optimiser defines it.
        optimizer_args: Any other arguments of the optimiser. It is `fused` where it can be.
        schedule: How the learning rate falls from round to round. `step` divides it by ten after
            half of the rounds, and again after three quarters.
    """

    rounds: int = 10
    epochs: int | None = 1
    batch_size: int = 32
    max_steps: int | None = None
    participation: float = 1.0
    optimizer: str = "SGD"
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 0.0
    optimizer_args: dict[str, Any] = field(default_factory=dict)
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"

    def __post_init__(self) -> None:
        for name in ("rounds", "epochs", "batch_size", "max_steps"):
            require_at_least(name, getattr(self, name), 1)
        require(
            0 < self.participation <= 1,
            f"participation must be above 0 and at most 1, not {self.participation}.",
        )
        require(0 < self.lr < math.inf, f"lr must be above 0, not {self.lr}.")
        require(self.schedule in _SCHEDULES, f"schedule must be one of {', '.join(_SCHEDULES)}.")
        try:
            self.optimizer_blueprint()([torch.zeros(1, 1, requires_grad=True)])
        except (TypeError, ValueError) as error:
            raise UserError(f"Cannot build the optimiser {self.optimizer}: {error}") from error

    def optimizer_blueprint(self) -> Blueprint:
        """Return a blueprint that takes the parameters and builds the optimiser."""
        path = self.optimizer if "." in self.optimizer else f"torch.optim.{self.optimizer}"
        blueprint = Blueprint(path, **{"lr": self.lr, **self.optimizer_args})
        fused = not {"foreach", "differentiable"} & self.optimizer_args.keys()
        return blueprint.with_arguments(
            momentum=self.momentum, weight_decay=self.weight_decay, fused=fused
        )

    def epochs_for(self, description: Description) -> int:
        """Return a client's passes over its samples in one round."""
        if self.epochs is not None:
            return self.epochs
        steps_per_epoch = math.ceil(fmean(description.sizes.values()) / self.batch_size)
        return min(max(round(AUTO_STEPS / steps_per_epoch), 1), MAX_AUTO_EPOCHS)

    def batch_counts(self, batches_per_pass: int, description: Description) -> list[int]:
        """Return the number of batches in each epoch of a round, which `max_steps` may cut."""
        steps = min(self.epochs_for(description) * batches_per_pass, self.max_steps or math.inf)
        starts = range(0, int(steps), batches_per_pass or 1)
        return [min(batches_per_pass, int(steps) - start) for start in starts]

    def progress(self, round: int) -> float:
        """Return the share of the rounds that is done when this round, counted from 1, begins."""
        return min(round - 1, self.rounds - 1) / self.rounds

    def lr_factor(self, round: int) -> float:
        """Return the schedule's factor for the learning rate in this round, counted from 1."""
        return _SCHEDULES[self.schedule](self.progress(round))


_SCHEDULES = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "step": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
}
