"""JointTransition's first counts, taken so that no class goes empty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.federation.client import Client
from fedbeat.federation.client.batching import ClientBatch
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server, Task
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.outvoting import Voting, is_outvoted
from fedbeat.noise.contradiction import Parts
from fedbeat.noise.transition import confusion_counts

MAX_SINKHORN_STEPS, SINKHORN_TOLERANCE = 20, 0.01
# Shares are taken at this inverse temperature: nearly by the top class, but smoothly.
BALANCE_SHARPNESS = 4.0


@dataclass(frozen=True)
class Balanced:
    """The `confusion_counts` of all clients, [C, C]."""

    counts: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True)
class Balance(Voting, Stage[Balanced]):
    """Counts the warm-up's predictions against the labels, after a bias has settled near ties.

    The bias, of at most `tilt`, shapes these counts and nothing else. So the classes need not be
    of one size. Clients first vote on their labels, with the warm-up's logits as the inputs.
    """

    name: str
    module: Blueprint
    tilt: float
    warmup_plan: Plan | None = field(default=None, compare=False)  # For the checkpoint alone.
    needs_every_client: bool = field(default=False, compare=False, kw_only=True)

    state_type = Balanced

    # On the server

    def round(self, server: Server, state: Balanced) -> Balanced:
        warmup = Message(server.result("warmup").weights)
        scored = server.aggregate(self.score, warmup, server.choose())
        ballot = self.hold_vote(server, scored.clients, server.description.num_classes)
        self.carry_out(server, ballot)

        bias = fit_balancing_bias(server, self.share, scored.clients, self.tilt)
        like = {"counts": torch.zeros(len(bias), len(bias))}
        totals = server.aggregate(self.count, Message({"bias": bias}), scored.clients, like=like)
        return Balanced(totals.tensors["counts"])

    def checkpoint(self, server: Server, state: Balanced) -> dict[str, Any]:
        return module_checkpoint(self.module, server.result("warmup").weights, self.warmup_plan)

    # On a client

    def score(self, client: Client, message: Message) -> None:
        """Keep the warm-up's logits."""
        module = client.module(self.module, message.tensors)
        client.save({"logits": client.predict(module, client.train), "outvoted": False})

    def inputs_to_judge_by(self, batch: ClientBatch, message: Message) -> Sequence[Parts]:
        all_logits = (_saved_logits(client).nan_to_num(0, 0, 0) for client in batch.members)
        return [[(logits - logits.mean(1, keepdim=True)).numpy()] for logits in all_logits]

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
    """Return the `balancing_bias` of all clients' samples together.

    The `task` is sent a `bias`, and returns as `counts` the `soft_counts` of its biased logits.
    """

    def count(bias: Tensor) -> Tensor:
        totals = server.aggregate(task, Message({"bias": bias}), clients, like={"counts": bias})
        return totals.tensors["counts"]

    return balancing_bias(count, server.description.num_classes, max_bias)


def balancing_bias(count: Callable[[Tensor], Tensor], classes: int, max_bias: float) -> Tensor:
    """Return a bias on the logits, [C], that evens out the `soft_counts` that `count` gives for it.

    This is Sinkhorn's iteration. Because of `max_bias`, it moves only samples that are near a tie.
    """
    bias = torch.zeros(classes)
    for _ in range(MAX_SINKHORN_STEPS):
        counts = count(bias)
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
    return _saved_logits(client) + message.tensors["bias"].cpu()


def _saved_logits(client: Client) -> Tensor:
    return cast(dict[str, Tensor], client.load())["logits"]
