"""RHFL (Fang and Ye, CVPR 2022), for clients with different networks and wrong labels.

private      Each client trains its own network, with the symmetric cross-entropy.
collaborate  Each round, a client learns the others' probabilities on public samples, weighted by
             the confidence in each of them, and then trains on its own labels again.

The confidence in a client is the fall of its loss since the last round, over that loss. Unlike in
the authors' code:

- Probabilities are exchanged once a round and not before every batch, so they and the loss are
  computed in evaluation mode.
- Each kind of step keeps its optimiser's state. They start Adam afresh at every public batch.
- The other clients' weights are scaled to sum to one, which only scales the loss.
- log 0 is −4, as in SCE's own paper. `beta` = 2.3 gives their log 10⁻⁴.
- `collaborate.epochs` sets a client's passes in a round. They make as many as its samples fit into
  the public ones, and at least one, in 40 rounds after 40 epochs alone.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.errors import require, require_at_least
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.fedmd import FedMD
from fedbeat.methods.stages.participants import (
    Participant,
    assign_participants,
    client_setups,
    count_outputs,
)
from fedbeat.methods.stages.personal import Alone
from fedbeat.modules.distill_student import DistillStudent
from fedbeat.modules.losses import SymmetricCrossEntropy

MIN_LOSS, MIN_PROBABILITY = 1e-6, 1e-12


@dataclass(frozen=True)
class RHFL(Method):
    """Clients with different networks learn from each other, and most from those that improve.

    Args:
        participants: Each client's network, optimiser and settings. By default all use `--network`.
        private: The training before any exchange.
        collaborate: The rounds of exchanges, and the steps on a client's own labels in each.
        digest: The steps on the others' probabilities in each of those rounds. Its own `rounds`
            and `participation` are not used.
        alignment: The most public samples that are scored in each round. Their labels are not used.
        alpha: The weight of the cross-entropy.
        beta: The weight of the reverse cross-entropy.
        reweight: How much the confidence in a client sways its weight. With 0, all weigh alike.
    """

    participants: list[Participant] = field(default_factory=list)
    private: Plan = FedMD.private
    collaborate: Plan = FedMD.collaborate
    digest: Plan = FedMD.digest
    alignment: int = 5000
    alpha: float = 0.1
    beta: float = 1.0
    reweight: float = 0.5

    personal_options = ("participants",)
    asks_single_clients = True

    def __post_init__(self) -> None:
        require_at_least("method.alignment", self.alignment, 1)
        for name in ("alpha", "beta", "reweight"):
            require_at_least(f"method.{name}", getattr(self, name), 0)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(
            description.public_size,
            "RHFL needs public data: give --data.public, or --data.public_share to cut it from "
            "the source.",
        )
        participants = assign_participants(self.participants, description, network)
        digest = replace(self.digest, rounds=self.collaborate.rounds)
        plans = {"private": self.private, "collaborate": self.collaborate, "digest": digest}
        setups = partial(client_setups, participants, plans)
        loss = Blueprint(SymmetricCrossEntropy, alpha=self.alpha, beta=self.beta)
        collaborate = LearnFromPeers(
            "collaborate",
            self.collaborate,
            setups(train="collaborate", digest="digest"),
            after="private",
            loss=loss,
            alignment=self.alignment,
            reweight=self.reweight,
            weights={client: participant.weight for client, participant in participants.items()},
        )
        return [Alone("private", self.private, setups(train="private"), loss=loss), collaborate]


@dataclass(frozen=True)
class ClientLosses:
    """By client, the loss on its own labels when it last scored the public samples."""

    losses: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LearnFromPeers(Alone):
    """Sends each client the weighted mean of the other clients' probabilities."""

    alignment: int
    reweight: float
    weights: dict[str, float]

    state_type = ClientLosses

    # On the server

    def round(self, server: Server, state: Any) -> Any:
        server.require_plain_sums()
        order = torch.randperm(server.description.public_size, generator=server.random)
        rows = order[: self.alignment].int()
        like = {"probabilities": torch.empty(len(rows), count_outputs(server.description))}
        clients = server.choose(self.plan.participation)
        replies = server.exchange(self.score, Message({"rows": rows}), clients, like, ["loss"])
        losses = {name: max(reply.scalars["loss"], MIN_LOSS) for name, reply in replies.items()}
        log_weights = log_confidence(state.losses, losses, self.reweight)
        log_weights += torch.tensor([self.weights[name] for name in replies]).log()
        probabilities = [reply.tensors["probabilities"].cpu() for reply in replies.values()]
        messages = {}
        for position, name in enumerate(replies):
            target = mean_of_peers(torch.stack(probabilities), log_weights, position)
            messages[name] = Message({} if target is None else {"rows": rows, "target": target})
        server.exchange(self.learn, messages)
        return ClientLosses(state.losses | losses)

    # On a client

    def score(self, client: Client, message: Message) -> Message:
        """Send the probabilities of the public samples, and the loss on the client's labels."""
        network = self.load_network(client).network
        loss = self.loss()(client.predict(network, client.train), client.train.labels)
        probabilities = client.predict(network, _public_samples(client, message)).softmax(1)
        return Message({"probabilities": probabilities}, {"loss": float(loss)})

    def learn(self, client: Client, message: Message) -> None:
        """Learn the peers' probabilities, if there are any, and then the client's own labels."""
        personal = self.load_network(client)
        if "target" in message.tensors:
            target_logits = message.tensors["target"].cpu().clamp(min=MIN_PROBABILITY).log()
            samples = _public_samples(client, message).with_targets(target_logits)
            personal.train("digest", Blueprint(DistillStudent, criterion="kl"), samples)
        self.train_on_labels(personal)
        personal.save()


def log_confidence(earlier: dict[str, float], losses: dict[str, float], reweight: float) -> Tensor:
    """Return the log of each client's weight, up to a constant, in the order of `losses`.

    The confidence in a client is the quality of its labels, 1 / loss, times the fall of that loss
    since the `earlier` one. The log of its weight is `reweight` times its share of all confidence.
    """
    confidences = [(earlier.get(name, loss) - loss) / loss for name, loss in losses.items()]
    total = sum(confidences)
    return torch.tensor([reweight * value / total if total else 0.0 for value in confidences])


def mean_of_peers(probabilities: Tensor, log_weights: Tensor, client: int) -> Tensor | None:
    """Return the weighted mean of [clients, N, C] without one client, or None if no weight is left.

    The KL divergence from this mean has the gradient of the weighted mean of those from each peer.
    """
    log_weights = log_weights.index_fill(0, torch.tensor(client), -torch.inf)
    if log_weights.isneginf().all():
        return None
    return torch.einsum("k,knc->nc", log_weights.softmax(0), probabilities)


def _public_samples(client: Client, message: Message) -> Samples:
    assert client.public is not None
    return client.public[message.tensors["rows"].cpu().long()].with_targets()
