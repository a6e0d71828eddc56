"""JointTransition's first counts, taken so that no class goes empty."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server, Task
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.outvoting import (
    is_doubted,
    is_outvoted,
    judge,
    keeps_everyone,
    warn_of_contradictions,
)
from fedbeat.modules.joint_classifier import label_counts

BALANCE_STEPS, BALANCE_TOLERANCE = 20, 0.01
# Shares are taken at this inverse temperature: nearly by the top class, but smoothly.
BALANCE_SHARPNESS = 4.0


@dataclass(frozen=True)
class Balanced:
    counts: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True)
class Balance(Stage[Balanced]):
    """The bias shapes the first counts, and nothing else: the classes need not be of one size."""

    name: str
    module: Blueprint
    tilt: float
    needs_every_client: bool = field(default=False, compare=False, kw_only=True)

    state_type = Balanced

    def round(self, server: Server, state: Balanced) -> Balanced:
        classes, weights = server.description.num_classes, server.result("warmup").weights
        numbers = ["contradicts"] * keeps_everyone(server.description)
        scored = server.aggregate(self.score, Message(weights), server.choose(), numbers=numbers)
        warn_of_contradictions(server, scored.scalars.get("contradicts", 0))

        clients = scored.clients
        bias = Message({"bias": evening_bias(server, self.share, clients, self.tilt)})
        like = {"counts": torch.zeros(classes, classes)}
        return Balanced(server.aggregate(self.count, bias, clients, like=like).tensors["counts"])

    def checkpoint(self, server: Server, state: Balanced) -> dict[str, Any]:
        return module_checkpoint(self.module, server.result("warmup").weights)

    def score(self, client: Client, message: Message) -> Message:
        module = client.module(self.module, message.tensors)
        logits = client.predict(module, client.train)
        contradicts = judge(client, logits, is_doubted(client, "warmup"))
        stays = keeps_everyone(client.description)
        client.save({"logits": logits, "outvoted": contradicts and not stays})
        return Message(scalars={"contradicts": int(contradicts)} if stays else {})

    def share(self, client: Client, message: Message) -> Message:
        return Message({"counts": soft_counts(self._tilted(client, message))})

    def count(self, client: Client, message: Message) -> Message:
        counts = label_counts(self._tilted(client, message), client.train.labels)
        outvoted = is_outvoted(client, self.name)
        client.save({"outvoted": outvoted})  # The logits, [N, C], have served.
        return Message({"counts": counts * (not outvoted)})

    def _tilted(self, client: Client, message: Message) -> Tensor:
        return cast(dict[str, Tensor], client.load())["logits"] + message.tensors["bias"].cpu()


def evening_bias(server: Server, task: Task, clients: list[str], tilt: float) -> Tensor:
    """Sinkhorn's iteration over all clients, for a bias that evens out the classes' shares.

    It is at most `tilt`, so it moves only samples that are near a tie. The task is sent a `bias`,
    and returns as `counts` the `soft_counts` of its logits with it.
    """
    bias = torch.zeros(server.description.num_classes)
    for _ in range(BALANCE_STEPS):
        message, like = Message({"bias": bias}), {"counts": bias}
        shares = server.aggregate(task, message, clients, like=like).tensors["counts"]
        excess = (len(bias) * shares / shares.sum().clamp(min=1e-6) + 1e-6).log()
        before, bias = bias, bias - excess / BALANCE_SHARPNESS
        bias = (bias - bias.median()).clamp(-tilt, tilt)
        if (bias - before).abs().max() < BALANCE_TOLERANCE:
            break
    return bias


def soft_counts(logits: Tensor) -> Tensor:
    return (BALANCE_SHARPNESS * logits).softmax(1).sum(0)
