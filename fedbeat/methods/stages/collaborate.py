"""FedMD's phase C: clients score public samples, learn the consensus, and revisit their own."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import NoState
from fedbeat.methods.stages.consensus import Consensus
from fedbeat.methods.stages.personal import Alone, OwnNetwork
from fedbeat.methods.stages.scoring import class_logits
from fedbeat.noise.beliefs import disputed_share, even_columns, posterior
from fedbeat.seeding import generator

QUALITY_POWER = 4
# A network remembers about half of its wrong labels through a digest. So the noise rate is taken as
# this multiple of the share that it disputes, and as at most this much of the way to chance.
DOUBT, MOST_DOUBT = 2.0, 0.7


@dataclass(frozen=True, kw_only=True)
class Collaborate(Alone):
    alignment: int
    augment: Augment
    consensus: Consensus
    weights: Mapping[str, float]
    student: Blueprint
    revisit_first: bool
    relabel: bool

    def round(self, server: Server, state: NoState) -> NoState:
        clients = server.choose(self.plan.participation)
        order = torch.randperm(server.description.public_size, generator=server.random)
        rows = order[: self.alignment].int()
        like: dict[str, Tensor] = {
            self.consensus.scores: torch.empty(len(rows), outputs_of(server.description))
        }
        numbers = ["worth"] * (self.consensus.weights == "quality")
        mean = server.aggregate(
            self.score,
            Message({"rows": rows}),
            clients,
            like=like,
            numbers=numbers,
            average_by=self.weights,
        ).tensors
        if mean:
            consensus = self.consensus.of_mean(mean[self.consensus.scores])
            server.aggregate(self.learn, Message({"rows": rows, "consensus": consensus}), clients)
        server.log("clients_present", len(clients))
        return state

    def score(self, client: Client, message: Message) -> Message:
        own = self.own(client)
        if self.revisit_first:
            self.supervise(own)
            own.save()
        logits = client.predict(own.network, self._aligned(client, message))
        worth = min(max(own.notes.get("quality", 1.0), 0.01), 1) ** QUALITY_POWER
        scalars = {"worth": worth} if self.consensus.weights == "quality" else {}
        if self.consensus.weights == "samples" and client.description.hides_sizes:
            scalars = {"count": len(client.train)}
        return Message({self.consensus.scores: self.consensus.vote(logits)}, scalars)

    def learn(self, client: Client, message: Message) -> None:
        own, consensus = self.own(client), message.tensors["consensus"].cpu()
        own.train("digest", self.student, self._aligned(client, message).with_targets(consensus))
        if self.relabel or self.consensus.weights == "quality":
            self._doubt(own, consensus)
        if not self.revisit_first:
            self.supervise(own)
        own.save()

    def _doubt(self, own: OwnNetwork, consensus: Tensor) -> None:
        """Right after a digest, a network speaks most for the others, and least for its labels."""
        client, labels = own.client, own.client.train.labels
        logits = class_logits(client, own.network, client.train)
        if self.consensus.weights == "quality":
            own.notes["quality"] = float(logits.softmax(1).gather(1, labels[:, None]).mean())
            client.report("quality", own.notes["quality"], 1)
        if self.relabel:
            own.notes["soft_labels"] = soft = soft_labels(logits, labels, consensus)
            client.report("relabelled", (soft.argmax(1) != labels).sum(), len(labels))

    def _aligned(self, client: Client, message: Message) -> Samples:
        assert client.public is not None
        sample = client.public[message.tensors["rows"].cpu().long()].with_targets()
        if not self.augment:
            return sample
        shared = generator(client.seed, "alignment", client.round)
        images = self.augment(sample.inputs.take(sample.rows), shared)
        return Samples(Arrays(images), torch.arange(len(images)))


def outputs_of(description: Description) -> int:
    """One head covers the clients' classes and those that only the public data has."""
    return description.num_classes + len(description.public_classes)


def soft_labels(logits: Tensor, labels: Tensor, consensus: Tensor) -> Tensor:
    """P(true | x, label) for a client's samples, over all outputs, after it digested a consensus.

    The digest also teaches which classes the public samples happen to resemble. That bias is taken
    out first, or whole classes would be relabelled.
    """
    classes = logits.shape[1]
    logits = logits - consensus[:, :classes].mean(0)
    rate = min(DOUBT * disputed_share(logits, labels), MOST_DOUBT * (1 - 1 / classes))
    belief = posterior(logits, even_columns(labels, classes, rate)).float()
    return nn.functional.pad(belief, (0, consensus.shape[1] - classes))
