"""The two stages that FedNoRo and FedELC share. They differ only in how a noisy client trains.

warmup  FedAvg with logit adjustment. Then each client's loss on each class tells the noisy ones.
train   Clean clients go on as before. A noisy client counts for less the farther its weights are
        from the nearest clean client's.

A mixture of two Gaussians marks the noisy clients, by the vote of nine fits. A noisy client's
weights count for its size times exp(−d / max d), where d is that distance. Unlike the authors'
code, this ignores a class on which all clients have the same loss, where theirs divides by zero,
and counts a client that sends no losses as noisy.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.samples import Samples
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.methods.baselines.mixture import in_upper_component
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.modules.classifier import Classifier

# Together they have the 26 rounds of the other baselines.
WARMUP_PLAN = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
TRAIN_PLAN = Plan(rounds=20, epochs=None, optimizer="Adam", lr=0.001, schedule="cosine")
MIXTURE_FITS = 9


class LogitAdjustedClassifier(Classifier):
    """Fits batches of `(x, noisy_label, log_shares)`, with the log class shares added to logits."""

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label, log_shares = batch
        loss = nn.functional.cross_entropy(self(x) + log_shares, noisy_label)
        self.log("loss", loss)
        return loss


@dataclass(frozen=True)
class SortedClients(GlobalModel):
    """The weights, and the names of the clients whose labels look clean."""

    clean_clients: list[str] = field(default_factory=list)


class FindNoisyClients(Averaging):
    """Averages a `LogitAdjustedClassifier`, and then sorts the clients by their losses under it."""

    state_type = SortedClients

    # On the server

    def start(self, server: Server) -> GlobalModel:
        server.merger()  # Refuse now the trainer's options that the next stage cannot apply.
        return super().start(server)

    def finish(self, server: Server, state: Any) -> SortedClients:
        like = dict.fromkeys(("losses", "has_class"), torch.empty(server.description.num_classes))
        replies = server.exchange(self.class_losses, Message(state.weights), like=like)
        losses, has_class = (
            torch.stack([reply.tensors[name].cpu() for reply in replies.values()]) for name in like
        )
        is_noisy = in_upper_component(scale_class_losses(losses, has_class > 0), MIXTURE_FITS)
        server.log("noisy_clients", int(is_noisy.sum()))
        return replace(state, clean_clients=list(compress(replies, ~is_noisy)))

    # On a client

    def samples(self, client: Client) -> Samples:
        return with_log_shares(client)

    def class_losses(self, client: Client, message: Message) -> Message:
        """Send the mean cross-entropy of the samples with each label."""
        logits = client.predict(client.module(self.build, message.tensors), client.train)
        labels, num_classes = client.train.labels, client.description.num_classes
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        counts = labels.bincount(minlength=num_classes)
        means = labels.bincount(losses, num_classes) / counts.clamp(min=1)
        return Message({"losses": means.float(), "has_class": (counts > 0).float()})


@dataclass(frozen=True, kw_only=True)
class DistanceAwareAveraging(Averaging):
    """Follows `FindNoisyClients`. The server holds all of a round's replies, to compare them.

    Args:
        noisy_module: The module that noisy clients train, which takes an `optimizer`.
    """

    noisy_module: Blueprint

    state_type = SortedClients

    # On the server

    def start(self, server: Server) -> SortedClients:
        assert self.after is not None
        clean_clients = server.result(self.after).clean_clients
        return SortedClients(super().start(server).weights, clean_clients=clean_clients)

    def round(self, server: Server, state: Any) -> GlobalModel:
        messages = {
            name: Message(state.weights, {"is_clean": name in state.clean_clients})
            for name in server.choose(self.plan.participation)
        }
        replies = server.exchange(self.train, messages, like=state.weights, numbers=["count"])
        trained = {
            name: server.clipped(reply.tensors, state.weights) for name, reply in replies.items()
        }
        merger = server.merger()
        for name, discount in distance_discounts(trained, state.clean_clients).items():
            merger.add(trained[name], replies[name].scalars["count"] * discount)
        state = replace(state, weights=merger.mean()) if merger.total else state
        score = self.holdout_score(server, state.weights)
        return replace(state, best=self.best_so_far(server, state, server.round, score))

    # On a client

    def train(self, client: Client, message: Message) -> Message:
        if message.scalars["is_clean"]:
            module = client.module(self.build, message.tensors)
            client.fit(module, with_log_shares(client), self.plan)
        else:
            module = client.module(self.build_noisy, message.tensors, key="noisy")
            self.fit_noisy(client, module)
        return Message(weights_of(module), {"count": len(client.train)})

    def build_noisy(self) -> LightningModule:
        return self.noisy_module(optimizer=self.plan.optimizer_blueprint())

    @abstractmethod
    def fit_noisy(self, client: Client, module: Any) -> None:
        """Train `noisy_module`, which holds the global weights, for one round."""


def with_log_shares(client: Client, *more_targets: Tensor) -> Samples:
    """Return the training samples, with the log of each label's share as a second target, [N, C].

    A class that the client lacks has −∞, and so drops out of the softmax.
    """
    labels = client.train.labels
    log_shares = (labels.bincount(minlength=client.description.num_classes) / len(labels)).log()
    return client.train.with_targets(labels, log_shares.expand(len(labels), -1), *more_targets)


def scale_class_losses(losses: Tensor, has_class: Tensor) -> Tensor:
    """Scale each class's losses to [0, 1] over the clients. Both arguments are [clients, C].

    A client that lacks a class gets 0, as the one with the lowest loss does.
    """
    lowest = losses.masked_fill(~has_class, math.inf).amin(0)
    excess = torch.where(has_class, losses - lowest, 0)
    return excess / excess.amax(0).clamp(min=1e-12)


def distance_discounts(
    weights: Mapping[str, Tensors], clean_clients: Collection[str]
) -> dict[str, float]:
    """Return exp(−d / max d) by client, where d is its distance to the nearest clean client."""
    clean = [weights[name] for name in weights if name in clean_clients]
    distances = dict.fromkeys(weights, 0.0)
    for name in weights.keys() - set(clean_clients):
        distances[name] = min((_distance(weights[name], other) for other in clean), default=0.0)
    largest = max(distances.values(), default=0.0) or 1.0
    return {name: math.exp(-distance / largest) for name, distance in distances.items()}


def _distance(first: Tensors, second: Tensors) -> float:
    """Return the sum of the Euclidean distances between the tensors of each name."""
    names = [name for name, tensor in first.items() if tensor.is_floating_point()]
    return float(torch.stack([(first[name] - second[name]).norm() for name in names]).sum())
