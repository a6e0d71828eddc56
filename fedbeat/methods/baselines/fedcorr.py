"""FedCorr (Xu et al., CVPR 2022).

identify  Pass the model from client to client. Tell noisy clients by the local intrinsic
          dimension (LID) of their predictions, and let them relabel their worst samples.
finetune  FedAvg on the clients that look clean. The others then relabel with its model.
train     FedAvg on all.
"""

import logging
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.errors import require, require_at_least, require_between
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server, TooFewReplies
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.mixture import in_upper_component
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.building import network_for
from fedbeat.modules.mixup_classifier import MixupClassifier
from fedbeat.modules.noisy_classifier import NoisyClassifier

log = logging.getLogger(__name__)

NEIGHBOURS = 20


@dataclass(frozen=True)
class FedCorr(Method):
    """Finds the noisy clients, and corrects their labels with a model from the clean ones.

    It judges clients one by one, so sums over them do not suffice. If no client looks clean,
    the least noisy one stands in for them, with a warning.

    Args:
        identify: The first stage. A round is one pass over all clients, one after another.
        finetune: The second stage.
        train: The third stage.
        mixup: Mixup's α in the first stage.
        pull: In the first stage, this times a client's estimated noise weighs ‖w − w_global‖.
        relabel_share: The share of a client's suspect samples that the first stage may relabel.
        confidence: The confidence that a new label needs.
        clean_below: A client with at most this estimated noise is clean.
        keep_best: Hand over the round of `train` that agrees most with the held-out labels.
    """

    identify: Plan = Plan(rounds=5, epochs=None, lr=0.03, momentum=0.5)
    finetune: Plan = Plan(rounds=10, epochs=None, lr=0.03, momentum=0.5)
    train: Plan = Plan(rounds=11, epochs=None, lr=0.03, momentum=0.5, schedule="cosine")
    mixup: float = 1.0
    pull: float = 5.0
    relabel_share: float = 0.5
    confidence: float = 0.5
    clean_below: float = 0.1
    keep_best: bool = False

    asks_single_clients = True

    def __post_init__(self) -> None:
        require(self.mixup > 0, f"method.mixup must be above 0, not {self.mixup}.")
        require_at_least("method.pull", self.pull, 0)
        for name in ("relabel_share", "confidence", "clean_below"):
            require_between(f"method.{name}", getattr(self, name), 0, 1)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        mixed = Blueprint(MixupClassifier, network=network, alpha=self.mixup)
        plain = Blueprint(NoisyClassifier, network=network)
        return [
            Identify(
                "identify",
                self.identify,
                mixed,
                pull=self.pull,
                share=self.relabel_share,
                confidence=self.confidence,
            ),
            Finetune(
                "finetune",
                self.finetune,
                plain,
                "identify",
                clean_below=self.clean_below,
                confidence=self.confidence,
            ),
            OnRelabelled("train", self.train, plain, "finetune", self.keep_best),
        ]


@dataclass(frozen=True)
class Suspicion(GlobalModel):
    """The weights, and what is known of each client.

    Args:
        lid: The sum of its LIDs over the rounds.
        noise: Its estimated share of wrong labels.
        missed: The number of rounds in which it did not train.
    """

    lid: dict[str, float] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    missed: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Identify(Averaging):
    """Passes the model from client to client, and has those with a high LID relabel samples."""

    pull: float
    share: float
    confidence: float

    state_type = Suspicion

    # On the server

    def start(self, server: Server) -> Suspicion:
        zeros = dict.fromkeys(server.clients, 0.0)
        return Suspicion(super().start(server).weights, lid=zeros, noise=zeros)

    def round(self, server: Server, state: Any) -> Suspicion:
        clients = server.choose(self.plan.participation)
        state = self._train_in_turn(server, state, clients)
        # Each sum as if over every round, or the clients that were visited most would look noisy.
        lid_sums = [
            state.lid[name] * server.round / max(server.round - state.missed[name], 1)
            for name in clients
        ]
        noisy_clients = list(compress(clients, in_upper_component(torch.tensor(lid_sums))))
        message = Message(state.weights)
        replies = server.exchange(self.relabel, message, noisy_clients, {}, ["noise"])
        noise = {**state.noise, **dict.fromkeys(clients, 0.0)}
        noise |= {name: reply.scalars["noise"] for name, reply in replies.items()}
        server.log("noisy_clients", len(noisy_clients))
        return replace(state, noise=noise)

    def _train_in_turn(self, server: Server, state: Suspicion, clients: list[str]) -> Suspicion:
        """Visit the clients in a random order. Each starts from the weights of the one before."""
        weights = state.weights
        lid = dict(state.lid)
        missed = {name: state.missed.get(name, 0) + 1 for name in server.clients}
        failures = []
        for turn in torch.randperm(len(clients), generator=server.random).tolist():
            name = clients[turn]
            message = Message(scalars={"noise": state.noise[name]})
            try:
                reply = server.aggregate(
                    self.train, message, [name], weights=weights, numbers=["lid"]
                )
            except TooFewReplies as error:
                failures.append(error)
                log.warning("%s", error)
                continue
            weights = reply.weights
            lid[name] += reply.scalars["lid"]
            missed[name] -= len(reply.clients)  # A real site may have gone away.
        if clients and len(failures) == len(clients):
            raise failures[0]
        return replace(state, weights=weights, lid=lid, missed=missed)

    # On a client

    def train(self, client: Client, message: Message) -> Message:
        module = client.module(self.build, message.tensors)
        module.pull = self.pull * message.scalars["noise"]
        samples = samples_with_new_labels(client, self.name)
        client.fit(module, samples, self.plan)
        logits = client.predict(module, samples)
        losses = nn.functional.cross_entropy(logits, samples.labels, reduction="none")
        client.save({"labels": samples.labels, "losses": losses})
        lid = mean_lid(logits.softmax(1))
        client.report("lid", lid, 1)
        return Message(weights_of(module), {"lid": lid})

    def relabel(self, client: Client, message: Message) -> Message:
        """Estimate the noise from the losses, and relabel the suspects whose losses are largest."""
        saved = client.load()
        if saved is None:
            return Message(scalars={"noise": 0.0})
        suspect_count = int(in_upper_component(saved["losses"]).sum())
        worst = saved["losses"].topk(int(self.share * suspect_count)).indices
        module = client.module(self.build, message.tensors)
        _relabel(client, module, saved["labels"], worst, self.confidence)
        client.report("estimated_noise", suspect_count, len(client.train))
        return Message(scalars={"noise": suspect_count / len(client.train)})


@dataclass(frozen=True, kw_only=True)
class Finetune(Averaging):
    """Averages the clients that look clean. The others then relabel their samples by that model."""

    clean_below: float
    confidence: float

    # On the server

    def start(self, server: Server) -> GlobalModel:
        noise = server.result("identify").noise
        if min(noise.values()) > self.clean_below:
            log.warning("No client looks clean to FedCorr, so the least noisy one stands in.")
        max_noise = max(self.clean_below, min(noise.values()))
        clean_clients = [client for client in server.clients if noise[client] <= max_noise]
        return replace(super().start(server), members=clean_clients)

    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        return self.average(server, state, server.choose(self.plan.participation, state.members))

    def finish(self, server: Server, state: GlobalModel) -> GlobalModel:
        noisy_clients = set(server.clients) - set(state.members)
        server.aggregate(self.relabel, Message(state.weights), noisy_clients)
        server.log("clean_clients", len(state.members))
        return state

    # On a client

    def samples(self, client: Client) -> Samples:
        return samples_with_new_labels(client, "identify")

    def relabel(self, client: Client, message: Message) -> None:
        module = client.module(self.build, message.tensors)
        all_samples = torch.arange(len(client.train))
        _relabel(client, module, self.samples(client).labels, all_samples, self.confidence)


class OnRelabelled(Averaging):
    """FedAvg on the labels as the earlier stages have left them."""

    def samples(self, client: Client) -> Samples:
        return samples_with_new_labels(client, "finetune", "identify")


def samples_with_new_labels(client: Client, *stages: str) -> Samples:
    """Return the training samples, with the labels from the first of the stages that saved any."""
    for stage in stages:
        if saved := client.load(stage):
            return client.train.with_targets(saved["labels"])
    return client.train


def _relabel(
    client: Client, module: nn.Module, labels: Tensor, candidates: Tensor, min_confidence: float
) -> None:
    """Save the labels, with each candidate's replaced by the prediction if that is confident."""
    confidence, predicted = client.predict(module, client.train[candidates]).softmax(1).max(1)
    is_confident = confidence > min_confidence
    labels = labels.index_put((candidates[is_confident],), predicted[is_confident])
    client.save({**(client.load() or {}), "labels": labels})
    if client.truth is not None:
        is_right = labels == client.truth.labels[client.train.rows]
        client.report("relabelled_accuracy", is_right.sum(), len(labels))


def mean_lid(points: Tensor) -> float:
    """Return the mean local intrinsic dimension of the points, [N, D].

    A point's LID is −1 / mean(log(rᵢ / rₖ)), with rᵢ the distances to its k nearest neighbours.
    """
    k = min(NEIGHBOURS, len(points) - 1)
    if k < 2:
        return 0.0
    points = points.double()
    nearest = [
        torch.cdist(chunk, points).topk(k + 1, largest=False).values for chunk in points.split(512)
    ]
    distances = torch.cat(nearest)[:, 1:] + 1e-12  # The nearest of all is the point itself.
    mean_log_ratios = (distances / distances[:, -1:]).log().mean(1)
    return float((-1 / mean_log_ratios.clamp(max=-1e-3)).mean())
