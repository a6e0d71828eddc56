"""SCAFFOLD (Karimireddy et al., 2020), with the paper's option II for the control variates.

It sends twice FedAvg's bytes, and the control variates are never compressed. The default learning
rate was the best of three on MNIST.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import fedbeat as fb
from fedbeat.methods.baselines.fedavg import with_calibration


@dataclass(frozen=True)
class SCAFFOLD(fb.Method):
    """Each local step is corrected by how the client's gradient differs from that of all clients.

    Args:
        train: Rounds and local work. The correction is worked out for SGD without momentum.
        keep_best: Hand over the round that does best on the clients' held-out labels.
    """

    train: fb.Plan = fb.Plan(rounds=26, epochs=None, lr=0.1, momentum=0.0, schedule="cosine")
    keep_best: bool = False

    needs_classes = False

    def stages(self, description: fb.Description, network: fb.Blueprint | None) -> list[Any]:
        if self.train.optimizer.rpartition(".")[2] != "SGD" or self.train.momentum:
            raise fb.UserError("SCAFFOLD needs the optimizer SGD, with a momentum of 0.")
        module = fb.Blueprint(Steered, network=fb.network_for(description, network))
        if not description.predicts_classes:
            module = module.with_arguments(outcome=description.outcome)
        trained = Controlled("train", self.train, module, keep_best=self.keep_best)
        return with_calibration(description, trained)


class Steered(fb.Supervised):
    """Adds `correction` to each gradient. It enters the loss, so that loss scaling covers it."""

    correction: dict[str, Tensor]
    steps_taken: int

    def on_train_start(self) -> None:
        self.steps_taken = 0

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        self.steps_taken += 1
        weights = dict(self.named_parameters())
        linear_term = sum((weights[name] * value).sum() for name, value in self.correction.items())
        return super().training_step(batch, batch_idx) + linear_term


@dataclass(frozen=True)
class WithControl(fb.GlobalModel):
    """The weights, and the paper's c: the clients' control variates, averaged by their sizes."""

    control: dict[str, Tensor] = field(default_factory=dict)


class Controlled(fb.Averaging):
    """Averages the weights, and sums the changes of the clients' control variates."""

    state_type = WithControl

    def start(self, server: fb.Server) -> WithControl:
        control = {
            name: torch.zeros_like(weight)
            for name, weight in self.build().named_parameters()
            if weight.requires_grad
        }
        return WithControl(super().start(server).weights, control=control)

    def round(self, server: fb.Server, state: Any) -> WithControl:
        message = fb.Message.of_groups(c=state.control)
        clients = server.choose(self.plan.participation)
        state, totals = self.aggregate(server, state, clients, message, like=message.tensors)
        changes = totals.group("c")
        control = {name: value.cpu() + changes[name] for name, value in state.control.items()}
        return replace(state, control=control)

    def train(self, client: fb.Client, message: fb.Message) -> fb.Message:
        module = client.module(self.build, message.weights)
        before = fb.weights_of(module)
        shared = {name: value.to(before[name].device) for name, value in message.group("c").items()}
        saved = client.load() or {name: torch.zeros_like(value) for name, value in shared.items()}
        old_control = {name: value.to(before[name].device) for name, value in saved.items()}
        correction = {name: shared[name] - old_control[name] for name in shared}

        module.correction = correction
        optimizer = client.fit(module, client.train, self.plan)
        after = fb.weights_of(module)

        # The mean step, without the correction, is the client's mean gradient.
        total_rate = optimizer.param_groups[0]["lr"] * module.steps_taken
        new_control = {
            name: (before[name] - after[name]) / total_rate - correction[name] for name in shared
        }
        client.save(new_control)
        share = len(client.train) / client.description.size
        change = {name: share * (new_control[name] - old_control[name]) for name in shared}
        tensors = {**after, **fb.Message.of_groups(c=change).tensors}
        return fb.Message(tensors, {"count": len(client.train)})
