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
from fedbeat.noise.transition import confusion_counts

MAX_SINKHORN_STEPS, SINKHORN_TOLERANCE = 20, 0.01
# Shares are taken at this inverse temperature: nearly by the top class, but smoothly.
BALANCE_SHARPNESS = 4.0


@dataclass(frozen=True)
class Balanced:
    """The `confusion_counts` of all clients, [C, C]."""

    counts: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True)
class Balance(Stage[Balanced]):
    """Counts the warm-up's predictions against the labels, after a bias has settled near ties.

    The bias, of at most `tilt`, shapes these counts and nothing else. So the classes need not be
    of one size. The stage also outvotes any client whose labels contradict the warm-up.
    """

    name: str
    module: Blueprint
    tilt: float
    needs_every_client: bool = field(default=False, compare=False, kw_only=True)

    state_type = Balanced

    # On the server

    def round(self, server: Server, state: Balanced) -> Balanced:
        warmup = Message(server.result("warmup").weights)
        numbers = ["contradicts"] if keeps_everyone(server.description) else []
        scored = server.aggregate(self.score, warmup, server.choose(), numbers=numbers)
        warn_of_contradictions(server, scored.scalars.get("contradicts", 0))

        bias = fit_balancing_bias(server, self.share, scored.clients, self.tilt)
        like = {"counts": torch.zeros(len(bias), len(bias))}
        totals = server.aggregate(self.count, Message({"bias": bias}), scored.clients, like=like)
        return Balanced(totals.tensors["counts"])

    def checkpoint(self, server: Server, state: Balanced) -> dict[str, Any]:
        return module_checkpoint(self.module, server.result("warmup").weights)

    # On a client

    def score(self, client: Client, message: Message) -> Message:
        """Keep the warm-up's logits, and judge the client's labels by them."""
        module = client.module(self.module, message.tensors)
        logits = client.predict(module, client.train)
        contradicts = judge(client, logits, is_doubted(client, "warmup"))
        must_stay = keeps_everyone(client.description)
        client.save({"logits": logits, "outvoted": contradicts and not must_stay})
        return Message(scalars={"contradicts": int(contradicts)} if must_stay else {})

    def share(self, client: Client, message: Message) -> Message:
        """Sum the soft predictions of each class, under the bias that is being tried."""
        return Message({"counts": soft_counts(_biased_logits(client, message))})

    def count(self, client: Client, message: Message) -> Message:
        """Count predictions against labels, under the final bias."""
        counts = confusion_counts(_biased_logits(client, message), client.train.labels)
        outvoted = is_outvoted(client, self.name)
        client.save({"outvoted": outvoted})  # This drops the logits, which are no longer needed.
        return Message({"counts": torch.zeros_like(counts) if outvoted else counts})


def fit_balancing_bias(server: Server, task: Task, clients: list[str], max_bias: float) -> Tensor:
    """Return a bias on the logits, [C], that evens out the classes' shares over all clients.

    This is Sinkhorn's iteration. Because of `max_bias`, it moves only samples that are near a tie.
    The `task` is sent a `bias`, and returns as `counts` the `soft_counts` of its biased logits.
    """
    classes = server.description.num_classes
    bias = torch.zeros(classes)
    for _ in range(MAX_SINKHORN_STEPS):
        totals = server.aggregate(task, Message({"bias": bias}), clients, like={"counts": bias})
        counts = totals.tensors["counts"]
        log_excess = (classes * counts / counts.sum().clamp(min=1e-6) + 1e-6).log()
        previous_bias = bias
        bias = bias - log_excess / BALANCE_SHARPNESS
        bias = (bias - bias.median()).clamp(-max_bias, max_bias)
        if (bias - previous_bias).abs().max() < SINKHORN_TOLERANCE:
            break
    return bias


def soft_counts(logits: Tensor) -> Tensor:
    """Return about how many rows of the logits, [N, C], are predicted as each class, [C]."""
    return (BALANCE_SHARPNESS * logits).softmax(1).sum(0)


def _biased_logits(client: Client, message: Message) -> Tensor:
    saved = cast(dict[str, Tensor], client.load())
    return saved["logits"] + message.tensors["bias"].cpu()
