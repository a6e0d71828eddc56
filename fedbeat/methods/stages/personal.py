"""Clients that each keep a network of their own, which never leaves them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch import Tensor, nn

from fedbeat.blueprint import Blueprint, instantiate
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.building import build_seeded, module_checkpoint, supervised_module
from fedbeat.methods.stages.checks.rows import labelled_samples
from fedbeat.methods.stages.scoring import (
    class_logits,
    report_client_scores,
    report_client_test,
    report_holdout_score,
    report_metrics,
)
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.seeding import seeded
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.target import Target


@dataclass(frozen=True)
class ClientSetup:
    """What one client trains in one stage, and how.

    Args:
        network: The client's network.
        plans: The plan for each kind of step, such as `train` and `digest`.
        own_start: Seed the first weights by the client's name too, so that clients start apart.
    """

    network: Blueprint
    plans: Mapping[str, Plan]
    own_start: bool = False


@dataclass
class Notes:
    """What a client carries from one round of a stage to the next, beside its network.

    Args:
        quality: In FedMD, how far the network believed the client's labels after the last digest.
        balanced_logits: In FedMD's correction, that network's logits on the training samples, with
            a bias that evens out the classes, [N, C].
        extracted_counts: The `confusion_counts` of the surer half of those samples, [C, C].
        revision: In BLTM, what is added to each T(x), [C, C].
    """

    quality: float = 1.0
    balanced_logits: Tensor | None = None
    extracted_counts: Tensor | None = None
    revision: Tensor | None = None

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Notes":
        return cls(**{part.name: saved[part.name] for part in fields(cls) if part.name in saved})


class PersonalNetwork:
    """A client's network during one visit, with its optimisers' state and the stage's `notes`.

    It is loaded from the current stage if `resume` finds it there, else from the stage `after`.
    Failing both, it is new. A `transition` that a stage sets is kept for the audit.
    """

    def __init__(
        self, client: Client, setup: ClientSetup, after: str | None, resume: bool = True
    ) -> None:
        self.client = client
        self.setup = setup
        current = client.load() if resume else None
        saved = current or (client.load(after) if after else None)
        self._optimizers = dict(current["optimizers"]) if current else {}
        self.notes = Notes.from_saved(current["notes"] if current else {})
        self.transition: Tensor | None = current.get("transition") if current else None
        if saved is None:
            seed_keys = (client.seed, client.name) if setup.own_start else (client.seed,)
            self.network = build_seeded(self._build, client.description, *seed_keys)
            return
        with seeded("working copy"):
            self.network = self._build()
        NoisyClassifier(self.network).load_state_dict(saved["state_dict"])

    def train(self, step: str, module: Blueprint, samples: Samples) -> None:
        """Train the network inside a module. Each kind of step keeps its optimiser's state."""
        plan = self.setup.plans[step]
        wrapped = module(network=self.network, optimizer=plan.optimizer_blueprint())
        optimizer = self.client.fit(wrapped, samples, plan, self._optimizers.get(step))
        self._optimizers[step] = optimizer.state_dict()["state"]

    def predict_classes(self) -> Tensor:
        """Return the network's logits on the client's training samples, [N, C]."""
        return class_logits(self.client, self.network, self.client.train)

    def calibrate(self) -> Target | None:
        """Return the target as calibrated on the client's held-out rows. Classes need none."""
        client, target = self.client, self.client.description.target
        if client.description.predicts_classes:
            return None
        outputs = client.predict(self.network, client.holdout)
        check_sums = client.check_sums(labelled_samples(client))
        return target.calibrated_on(outputs, client.holdout.labels, check_sums)

    def save(self, is_final: bool = False, target: Target | None = None) -> None:
        """Save a checkpoint that the `supervised_module` can load, with any calibrated target."""
        module = supervised_module(self.client.description, self.setup.network)
        plan = self.setup.plans.get("train") if is_final else None
        self.client.save(
            {
                **module_checkpoint(module, NoisyClassifier(self.network).state_dict(), plan),
                "optimizers": {} if is_final else self._optimizers,
                "notes": {} if is_final else vars(self.notes),
                **({} if self.transition is None else {"transition": self.transition}),
                **({} if target is None else {"target": target_to_plain(target)}),
            }
        )

    def _build(self) -> nn.Module:
        return instantiate(self.setup.network, nn.Module)


@dataclass(frozen=True)
class Alone(Stage[Any]):
    """Every client trains its own network, and sends nothing.

    Args:
        name: The stage's name.
        plan: The rounds, and the share of clients in each.
        learners: Each client's setup, which must have a plan named `train`.
        data: Train on the client's own samples, on the public ones, or on all clients'.
        after: Start from the networks of this stage.
        loss: For classes, a module from logits and labels to a mean loss.
        role: A `phase` is part of the method. A `yardstick` is a baseline or a bound, and a
            `spare` is one that runs only when asked for.
        may_be_absent: Whether simulated absences apply.
    """

    name: str
    plan: Plan
    learners: Mapping[str, ClientSetup]
    data: Literal["train", "public", "pooled"] = "train"
    after: str | None = None
    loss: Blueprint = field(default_factory=lambda: Blueprint(nn.CrossEntropyLoss))
    role: Literal["phase", "yardstick", "spare"] = field(default="phase", compare=False)
    may_be_absent: bool = False

    @property
    def rounds(self) -> int:
        return self.plan.rounds

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.after,) if self.after else ()

    @property
    def is_yardstick(self) -> bool:
        return self.role != "phase"

    @property
    def is_wanted(self) -> bool:
        return self.role != "spare"

    # On the server

    def round(self, server: Server, state: Any) -> Any:
        clients = server.choose(self.plan.participation) if self.may_be_absent else server.clients
        server.aggregate(self.train, clients=clients)
        return state

    def evaluate(self, server: Server, state: Any) -> None:
        server.aggregate(self.test)

    def finish(self, server: Server, state: Any) -> Any:
        server.aggregate(self.hand_over)
        return state

    def classifier(self, server: Server) -> Message:
        """Return what `load_classifier` needs in a later stage: nothing, as networks stay home."""
        return Message()

    # On a client

    def load_classifier(self, client: Client, message: Message) -> nn.Module:
        return PersonalNetwork(client, self.learners[client.name], self.name, resume=False).network

    def load_network(self, client: Client) -> PersonalNetwork:
        return PersonalNetwork(client, self.learners[client.name], self.after)

    def train_on_labels(self, personal: PersonalNetwork, soft_labels: Tensor | None = None) -> None:
        """Train on the stage's labelled data, or on soft labels, [N, C], in place of those."""
        client = personal.client
        samples: Samples = getattr(client, self.data)
        if not samples.targets:  # Public data may have no labels.
            return
        if not client.description.predicts_classes:
            module = supervised_module(client.description, personal.setup.network)
            personal.train("train", module, samples)
            return
        class_counts = samples.labels.bincount(minlength=client.description.num_classes)
        loss = self.loss.with_arguments(class_counts=class_counts.tolist())
        if soft_labels is not None:
            public_classes = len(client.description.public_classes)
            samples = samples.with_targets(nn.functional.pad(soft_labels, (0, public_classes)))
        personal.train("train", Blueprint(NoisyClassifier, loss=loss), samples)

    def train(self, client: Client, message: Message) -> None:
        personal = self.load_network(client)
        self.train_on_labels(personal)
        personal.save()

    def test(self, client: Client, message: Message) -> None:
        personal = self.load_network(client)
        network = personal.network
        if client.shared_test and client.round > self.rounds:
            report_metrics(client, network, client.shared_test, "full", personal.calibrate())
        elif client.shared_test:
            report_metrics(client, network, client.shared_test, "brief")
        if client.holdout:
            report_holdout_score(client, network)
        if client.test:
            report_client_test(client, network)

    def hand_over(self, client: Client, message: Message) -> None:
        """Give every client a checkpoint in this stage, even one that missed all its rounds."""
        personal = self.load_network(client)
        target = personal.calibrate()
        personal.save(is_final=True, target=target)
        report_client_scores(client, personal.network, target=target)
        if client.shared_test:
            report_metrics(client, personal.network, client.shared_test, "full", target)
