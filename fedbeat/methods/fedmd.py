"""FedMD (Li and Wang, 2019), in the four phases of Tsankova and Momcheva (2020).

public       A: each client trains its own network on the public data.
private      B: each fine-tunes it on its private data.
collaborate  C: each round, clients score a fresh sample of the public data, learn the consensus
             of all their scores (digest), and train on their private data again (revisit).
pooled       D: the networks of phase A train on all private data together, as an upper bound.

`control` takes phase C's private steps without its digest, to tell collaboration from practice.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.samples import Samples
from fedbeat.errors import UserError, require, require_at_least
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, NoState, Stage
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.consensus import Consensus
from fedbeat.methods.stages.personal import Alone, Learner, OwnNetwork, Participant
from fedbeat.methods.stages.scoring import class_logits
from fedbeat.modules.beliefs import disputed_share, even_columns, posterior
from fedbeat.modules.distill_student import Criterion, DistillStudent
from fedbeat.seeding import generator

log = logging.getLogger(__name__)

DEFAULT_ALIGNMENT = 5000
QUALITY_POWER = 4
# A network remembers about half of its wrong labels through a digest. So the noise rate is taken as
# this multiple of the share that it disputes, and as at most this much of the way to chance.
DOUBT, MOST_DOUBT = 2.0, 0.7
# Set aside in the cap for what a client reports in one round: its losses and accuracies.
REPORT_BYTES = 512


@dataclass(frozen=True)
class FedMD(Method):
    """Clients with different networks learn from each other's class scores on public data.

    Args:
        participants: Each client's network, optimiser and settings. By default all use `--network`.
        public: Phase A.
        private: Phase B.
        collaborate: The rounds of phase C, and the private steps in each of them.
        digest: The steps on the consensus in each round of phase C. Its own `rounds` and
            `participation` are not used.
        alignment: The public samples that are scored in each round: a number, or a share such
            as 1.0. By default 5,000, or all if there are fewer.
        augment: Vary the alignment images, in the same way at every client. This widens the
            ground on which clients can teach each other.
        max_bytes: A cap on one round's bytes, both ways and over all clients. The alignment
            sample shrinks to fit.
        consensus: How the scores are averaged.
        criterion: The digest's loss: the `absolute` error of the logits, or `kl`.
        temperature: For `kl`.
        revisit_first: In each round, take the private steps before scoring, so that a client ends
            on the consensus, and not on its own class shares.
        loss: The loss on private labels: a class from logits and labels to a mean loss.
        relabel: After each digest, weigh each private label against what the network now
            believes, and revisit the outcome. For labels that may be wrong.
        pooled: Phase D.
        with_pooled: Let `fit` run phase D. The command `pooled` runs it in any case.
        with_control: Let `fit` run the control. The command `control` runs it in any case.
    """

    participants: list[Participant] = field(default_factory=list)
    public: Plan = Plan(rounds=3, batch_size=128, optimizer="Adam", lr=0.001)
    private: Plan = Plan(rounds=2, epochs=None, optimizer="Adam", lr=0.001)
    collaborate: Plan = Plan(rounds=10, epochs=2, optimizer="Adam", lr=0.001)
    digest: Plan = Plan(batch_size=256, optimizer="Adam", lr=0.001)
    alignment: int | float | None = None
    augment: Augment = field(default_factory=Augment)
    max_bytes: int | None = None
    consensus: Consensus = field(default_factory=Consensus)
    criterion: Criterion = "absolute"
    temperature: float = 1.0
    revisit_first: bool = False
    loss: Blueprint | None = None
    relabel: bool = False
    pooled: Plan = Plan(rounds=3, epochs=None, optimizer="Adam", lr=0.001)
    with_pooled: bool = False
    with_control: bool = False

    personal_options = ("participants",)

    @property
    def simulation_only(self) -> str | None:
        reason = (
            "phase D trains on all sites' samples in one place. Set --method.with_pooled false."
        )
        return reason if self.with_pooled else None

    def __post_init__(self) -> None:
        if isinstance(self.alignment, float):
            require(0 < self.alignment <= 1, "method.alignment as a share must be in (0, 1].")
        else:
            require_at_least("method.alignment", self.alignment, 1)
        require(self.temperature > 0, f"temperature must be above 0, not {self.temperature}.")
        require(
            self.consensus.scores == "logits" or self.criterion == "kl",
            "A consensus of probabilities has no logits to match. Set --method.criterion kl.",
        )

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(
            description.public_size,
            "FedMD needs public data: give --data.public, or --data.public_share to cut it from "
            "the source.",
        )
        require(not self.augment or description.kind == "image", "method.augment needs images.")
        participants = self._assign(description, network)
        loss = Blueprint.of(self.loss or nn.CrossEntropyLoss)

        def learners(**steps: tuple[str, Plan]) -> dict[str, Learner]:
            return {
                client: Learner(net, {step: own.own(*phase) for step, phase in steps.items()}, True)
                for client, (own, net) in participants.items()
            }

        def alone(name: str, phase: str, plan: Plan, **options: Any) -> Alone:
            return Alone(name, plan, learners(train=(phase, plan)), **options)

        public = self.public if description.public_labelled else replace(self.public, rounds=1)
        digest = replace(self.digest, rounds=self.collaborate.rounds)
        sizes = description.sizes if self.consensus.weights == "samples" else {}
        return [
            alone("public", "public", public, data="public"),
            alone("private", "private", self.private, after="public", loss=loss),
            Collaborate(
                "collaborate",
                self.collaborate,
                learners(train=("collaborate", self.collaborate), digest=("digest", digest)),
                after="private",
                loss=loss,
                alignment=self._alignment(description),
                augment=self.augment,
                consensus=self.consensus,
                weights={c: own.weight * sizes.get(c, 1) for c, (own, _) in participants.items()},
                student=Blueprint(
                    DistillStudent, criterion=self.criterion, temperature=self.temperature
                ),
                revisit_first=self.revisit_first,
                relabel=self.relabel,
            ),
            alone(
                "control",
                "collaborate",
                self.collaborate,
                after="private",
                loss=loss,
                role="yardstick" if self.with_control else "spare",
                may_be_absent=True,
            ),
            alone(
                "pooled",
                "pooled",
                self.pooled,
                data="pooled",
                after="public",
                loss=loss,
                role="yardstick" if self.with_pooled else "spare",
            ),
        ]

    def _assign(
        self, description: Description, default: Blueprint | None
    ) -> dict[str, tuple[Participant, Blueprint]]:
        """Each client's participant, and its network with one head over all classes."""
        named = {str(each.name): each for each in self.participants if each.name is not None}
        strangers = sorted(set(named) - set(description.sizes))
        require(not strangers, f"The participants {strangers} are no clients of this data.")
        others = cycle([each for each in self.participants if each.name is None] or [Participant()])
        assigned, tried = {}, dict[int, Blueprint]()
        for client in description.sizes:
            own = named.get(client) or next(others)
            try:
                if id(own) not in tried:
                    tried[id(own)] = network_for(
                        description, own.network or default, _outputs(description)
                    )
            except UserError as error:
                raise UserError(f"Client {client}: {error}") from error
            assigned[client] = own, tried[id(own)]
        return assigned

    def _alignment(self, description: Description) -> int:
        size = self.alignment or min(DEFAULT_ALIGNMENT, description.public_size)
        if isinstance(size, float):
            size = max(1, round(size * description.public_size))
        require(
            size <= description.public_size,
            f"The alignment sample of {size:,} is larger than the public data, which has "
            f"{description.public_size:,}. Lower --method.alignment.",
        )
        if self.max_bytes is None:
            return size
        # Per sample and client: its row twice, the scores up and the consensus down, at 4 bytes.
        clients, per_sample = len(description.sizes), 8 + 8 * _outputs(description)
        fitting = (self.max_bytes // clients - REPORT_BYTES) // per_sample
        require(
            fitting >= 1,
            f"max_bytes is {self.max_bytes:,}, but a round with one alignment sample needs "
            f"{clients * (REPORT_BYTES + per_sample):,}.",
        )
        if fitting < size:
            log.info("To stay within max_bytes, each round aligns on %d samples.", fitting)
        return min(size, fitting)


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
        like = {"logits": torch.empty(len(rows), _outputs(server.description))}
        numbers = ["quality"] * (self.consensus.weights == "quality")
        replies = server.stream(self.score, Message({"rows": rows}), clients, like, numbers)
        votes = (
            (reply.tensors["logits"], self._weight(client, reply)) for client, reply in replies
        )
        consensus = self.consensus(votes, server.merger())
        if consensus is not None:
            server.exchange(
                self.learn, Message({"rows": rows, "consensus": consensus}), clients, {}
            )
        server.log("clients_present", len(clients))
        return state

    def _weight(self, client: str, reply: Message) -> float:
        quality = min(max(reply.scalars.get("quality", 1), 0.01), 1)
        return self.weights[client] * quality**QUALITY_POWER

    def score(self, client: Client, message: Message) -> Message:
        own = self.own(client)
        if self.revisit_first:
            self.supervise(own)
            own.save()
        logits = client.predict(own.network, self._aligned(client, message))
        quality = {"quality": own.notes.get("quality", 1.0)}
        return Message({"logits": logits}, quality if self.consensus.weights == "quality" else {})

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


def _outputs(description: Description) -> int:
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
