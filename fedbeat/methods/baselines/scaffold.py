"""SCAFFOLD (Karimireddy et al., 2020), with the paper's option II for the control variates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import fedbeat as fb


@dataclass(frozen=True)
class SCAFFOLD(fb.Method):
    """Each local step is corrected by how the client's gradient differs from that of all clients.

    Args:
        train: Rounds and local work. The correction is worked out for SGD without momentum.
        keep_best: Hand over the round that agrees most with the clients' held-out labels.
    """

    train: fb.Plan = fb.Plan(rounds=26, epochs=None, lr=0.1, momentum=0.0, schedule="cosine")
    keep_best: bool = False

    def stages(self, description: fb.Description, network: fb.Blueprint | None) -> list[Any]:
        if self.train.optimizer.rpartition(".")[2] != "SGD" or self.train.momentum:
            raise fb.UserError("SCAFFOLD needs the optimizer SGD, with a momentum of 0.")
        module = fb.Blueprint(Steered, network=fb.network_for(description, network))
        return [Controlled("train", self.train, module, keep_best=self.keep_best)]


class Steered(fb.NoisyClassifier):
    """Adds `steer` to each gradient, through the loss, so that any loss scaling covers it too."""

    steer: dict[str, Tensor]
    steps: int

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        self.steps = batch_idx + 1
        linear = sum((each * self.steer[name]).sum() for name, each in self.named_parameters())
        return super().training_step(batch, batch_idx) + linear


@dataclass(frozen=True)
class WithControl(fb.GlobalModel):
    """Also c: the clients' control variates, averaged by their sizes."""

    control: dict[str, Tensor] = field(default_factory=dict)


class Controlled(fb.Averaging):
    state_type = WithControl

    def start(self, server: fb.Server) -> WithControl:
        control = {name: torch.zeros_like(p) for name, p in self.build().named_parameters()}
        return WithControl(super().start(server).weights, control=control)

    def round(self, server: fb.Server, state: Any) -> WithControl:
        message = fb.Message.of_groups(c=state.control)
        clients = server.choose(self.plan.participation)
        state, totals = self.aggregate(server, state, clients, message, like=message.tensors)
        changes = totals.group("c")
        return replace(state, control={n: c.cpu() + changes[n] for n, c in state.control.items()})

    def train(self, client: fb.Client, message: fb.Message) -> fb.Message:
        module, common = client.module(self.build, message.weights), message.group("c")
        before = fb.weights_of(module)
        saved = client.load() or {n: torch.zeros_like(c) for n, c in common.items()}
        own = {n: each.to(before[n].device) for n, each in saved.items()}
        module.steer = steer = {n: c.to(own[n].device) - own[n] for n, c in common.items()}
        lr = client.fit(module, client.train, self.plan).param_groups[0]["lr"]
        after = fb.weights_of(module)
        # The mean step, without the correction, is the client's mean gradient.
        new = {n: (before[n] - after[n]) / (lr * module.steps) - steer[n] for n in own}
        client.save(new)
        share = len(client.train) / client.description.size
        change = fb.Message.of_groups(c={n: share * (new[n] - own[n]) for n in own})
        return fb.Message({**after, **change.tensors}, {"count": len(client.train)})
