"""FedMD's phase C: clients score public samples, learn the consensus, and revisit their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.methods.stages.consensus import Consensus
from fedbeat.methods.stages.participants import count_outputs
from fedbeat.methods.stages.personal import Alone, PersonalNetwork
from fedbeat.seeding import generator

# With `weights: quality`, a client's vote weighs its quality to this power.
QUALITY_POWER, MIN_QUALITY = 4, 0.01


@dataclass(frozen=True, kw_only=True)
class Collaborate(Alone):
    """Plays the paper's four steps in each round: communicate, aggregate, digest and revisit.

    Args:
        alignment: The number of public samples that are scored in each round.
        augment: How those samples are varied.
        consensus: How the scores are averaged.
        weights: Each client's weight in that average.
        student: The module that digests the consensus.
        revisit_first: Revisit before scoring, and not after the digest.
    """

    alignment: int
    augment: Augment
    consensus: Consensus
    weights: Mapping[str, float]
    student: Blueprint
    revisit_first: bool

    # On the server

    def round(self, server: Server, state: Any) -> Any:
        self.collaborate(server, Message())
        return state

    def collaborate(
        self, server: Server, for_revisit: Message, like: Tensors | None = None
    ) -> Tensors:
        """Play one round, and return the sums of what `after_digest` returns, shaped as `like`.

        There are no sums if no client with any weight is present.
        """
        clients = server.choose(self.plan.participation)
        server.log("clients_present", len(clients))
        order = torch.randperm(server.description.public_size, generator=server.random)
        rows = order[: self.alignment].int()
        before, after = (for_revisit, Message()) if self.revisit_first else (Message(), for_revisit)
        scores_name: str = self.consensus.scores
        scores = server.aggregate(
            self.score,
            Message({"rows": rows, **before.tensors}, before.scalars),
            clients,
            like={scores_name: torch.empty(len(rows), count_outputs(server.description))},
            numbers=["worth"] if self.consensus.weights == "quality" else [],
            average_by=self.weights,
        ).tensors
        if not scores:
            return {}
        consensus = self.consensus.to_logits(scores[scores_name])
        message = Message({"rows": rows, "consensus": consensus, **after.tensors}, after.scalars)
        return server.aggregate(self.learn, message, clients, like=like).tensors

    # On a client

    def score(self, client: Client, message: Message) -> Message:
        """Communicate: send the network's outputs on the alignment samples."""
        personal = self.load_network(client)
        if self.revisit_first:
            self.revisit(personal, message)
            personal.save()
        logits = client.predict(personal.network, self._alignment_samples(client, message))
        scalars: dict[str, float] = {}
        if self.consensus.weights == "quality":
            quality = min(max(personal.notes.quality, MIN_QUALITY), 1)
            scalars["worth"] = quality**QUALITY_POWER
        elif self.consensus.weights == "samples" and client.description.hides_sizes:
            scalars["count"] = len(client.train)
        return Message({self.consensus.scores: self.consensus.vote(logits)}, scalars)

    def learn(self, client: Client, message: Message) -> Message:
        """Digest the consensus, and then revisit the private data."""
        personal = self.load_network(client)
        consensus = message.tensors["consensus"].cpu()
        samples = self._alignment_samples(client, message).with_targets(consensus)
        personal.train("digest", self.student, samples)
        # Now a network owes most to the others, and least to its own labels.
        sums = self.after_digest(personal)
        if not self.revisit_first:
            self.revisit(personal, message)
        personal.save()
        return Message(sums)

    def revisit(self, personal: PersonalNetwork, message: Message) -> None:
        """Train on the private data."""
        self.train_on_labels(personal)

    def after_digest(self, personal: PersonalNetwork) -> Tensors:
        """Note the quality of the client's labels, and return any sums for the server."""
        if self.consensus.weights == "quality":
            measure_quality(personal, personal.predict_classes())
        return {}

    def _alignment_samples(self, client: Client, message: Message) -> Samples:
        """Return the round's public samples, augmented in the same way at every client."""
        assert client.public is not None
        samples = client.public[message.tensors["rows"].cpu().long()].with_targets()
        if not self.augment:
            return samples
        shared_random = generator(client.seed, "alignment", client.round)
        images = self.augment(samples.inputs.take(samples.rows), shared_random)
        return Samples(Arrays(images), torch.arange(len(images)))


def measure_quality(personal: PersonalNetwork, logits: Tensor) -> None:
    """Keep and report the mean probability that the logits, [N, C], give the training labels."""
    client = personal.client
    quality = float(logits.softmax(1).gather(1, client.train.labels[:, None]).mean())
    personal.notes.quality = quality
    client.report("quality", quality, 1)
