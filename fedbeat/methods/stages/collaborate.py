"""FedMD's phase C: clients score public samples, learn the consensus, and revisit their own."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import NoState
from fedbeat.methods.stages.consensus import Consensus
from fedbeat.methods.stages.participants import count_outputs
from fedbeat.methods.stages.personal import Alone, PersonalNetwork
from fedbeat.methods.stages.scoring import class_logits
from fedbeat.noise.likelihood import disputed_share, posterior, uniform_log_columns
from fedbeat.seeding import generator

# With `weights: quality`, a client's vote weighs its quality to this power.
QUALITY_POWER, MIN_QUALITY = 4, 0.01
# A network remembers about half of its wrong labels through a digest. So the noise rate is taken as
# this multiple of the share that it disputes, and as at most this much of the way to chance.
RATE_PER_DISPUTED, MAX_SHARE_OF_CHANCE = 2.0, 0.7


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
        relabel: Revisit soft labels, and not the labels as given.
    """

    alignment: int
    augment: Augment
    consensus: Consensus
    weights: Mapping[str, float]
    student: Blueprint
    revisit_first: bool
    relabel: bool

    # On the server

    def round(self, server: Server, state: NoState) -> NoState:
        clients = server.choose(self.plan.participation)
        order = torch.randperm(server.description.public_size, generator=server.random)
        rows = order[: self.alignment].int()
        scores_name: str = self.consensus.scores
        totals = server.aggregate(
            self.score,
            Message({"rows": rows}),
            clients,
            like={scores_name: torch.empty(len(rows), count_outputs(server.description))},
            numbers=["worth"] if self.consensus.weights == "quality" else [],
            average_by=self.weights,
        )
        if totals.tensors:  # There are none if no client with any weight is present.
            consensus = self.consensus.to_logits(totals.tensors[scores_name])
            server.aggregate(self.learn, Message({"rows": rows, "consensus": consensus}), clients)
        server.log("clients_present", len(clients))
        return state

    # On a client

    def score(self, client: Client, message: Message) -> Message:
        """Communicate: send the network's class scores on the alignment samples."""
        personal = self.load_network(client)
        if self.revisit_first:
            self.train_on_labels(personal)
            personal.save()
        logits = client.predict(personal.network, self._alignment_samples(client, message))
        scalars: dict[str, float] = {}
        if self.consensus.weights == "quality":
            quality = min(max(personal.notes.get("quality", 1.0), MIN_QUALITY), 1)
            scalars["worth"] = quality**QUALITY_POWER
        elif self.consensus.weights == "samples" and client.description.hides_sizes:
            scalars["count"] = len(client.train)
        return Message({self.consensus.scores: self.consensus.vote(logits)}, scalars)

    def learn(self, client: Client, message: Message) -> None:
        """Digest the consensus, and then revisit the private data."""
        personal = self.load_network(client)
        consensus = message.tensors["consensus"].cpu()
        samples = self._alignment_samples(client, message).with_targets(consensus)
        personal.train("digest", self.student, samples)
        if self.relabel or self.consensus.weights == "quality":
            self._judge_labels(personal, consensus)
        if not self.revisit_first:
            self.train_on_labels(personal)
        personal.save()

    def _judge_labels(self, personal: PersonalNetwork, consensus: Tensor) -> None:
        """Note the quality of the client's labels, or soft labels to replace them.

        This follows the digest, when a network owes most to the others and least to its labels.
        """
        client, notes = personal.client, personal.notes
        labels = client.train.labels
        logits = class_logits(client, personal.network, client.train)
        if self.consensus.weights == "quality":
            notes["quality"] = float(logits.softmax(1).gather(1, labels[:, None]).mean())
            client.report("quality", notes["quality"], 1)
        if self.relabel:
            notes["soft_labels"] = soft_labels(logits, labels, consensus)
            is_overruled = notes["soft_labels"].argmax(1) != labels
            client.report("relabelled", is_overruled.sum(), len(labels))

    def _alignment_samples(self, client: Client, message: Message) -> Samples:
        """Return the round's public samples, augmented in the same way at every client."""
        assert client.public is not None
        samples = client.public[message.tensors["rows"].cpu().long()].with_targets()
        if not self.augment:
            return samples
        shared_random = generator(client.seed, "alignment", client.round)
        images = self.augment(samples.inputs.take(samples.rows), shared_random)
        return Samples(Arrays(images), torch.arange(len(images)))


def soft_labels(logits: Tensor, labels: Tensor, consensus: Tensor) -> Tensor:
    """Return P(true class | input, label), [N, outputs], after a client has digested a consensus.

    The digest also teaches which classes the public samples happen to resemble. That bias is taken
    out first, or whole classes would be relabelled.

    Args:
        logits: Those of the client's samples, [N, C].
        labels: [N].
        consensus: The logits that were digested, [alignment, outputs].
    """
    classes = logits.shape[1]
    logits = logits - consensus[:, :classes].mean(0)
    max_rate = MAX_SHARE_OF_CHANCE * (1 - 1 / classes)
    noise_rate = min(RATE_PER_DISPUTED * disputed_share(logits, labels), max_rate)
    probabilities = posterior(logits, uniform_log_columns(labels, classes, noise_rate)).float()
    return nn.functional.pad(probabilities, (0, consensus.shape[1] - classes))
