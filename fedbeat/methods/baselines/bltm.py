"""The Bayes-label transition matrix (Yang et al., ICML 2022) at each client alone."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require, require_between
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, NoState, Stage
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.diagnostics import report_extraction, report_transition
from fedbeat.methods.stages.personal import Alone, ClientSetup, PersonalNetwork
from fedbeat.modules.revised_classifier import RevisedClassifier
from fedbeat.modules.transition_estimator import TransitionEstimator

# Each client keeps a whole C×C matrix for each of its samples.
MAX_CLASSES = 100


@dataclass(frozen=True)
class BLTM(Method):
    """Each client estimates T(x) and corrects with it on its own. Accuracy is their mean.

    Args:
        warmup: The training of the first classifier.
        max_rate: The assumed bound on any sample's flip rate. A sample is kept if its confidence
            is above (1 + max_rate) / 2.
        estimate: The training of the estimator.
        correct: The training of the classifier and of T's revision.
    """

    warmup: Plan = Plan(rounds=5, epochs=2, optimizer="Adam", lr=0.001)
    max_rate: float = 0.6
    estimate: Plan = Plan(rounds=5, epochs=10, optimizer="Adam", lr=0.001)
    correct: Plan = Plan(rounds=10, epochs=2, optimizer="Adam", lr=0.0001)

    def __post_init__(self) -> None:
        require_between("method.max_rate", self.max_rate, 0, 1)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(
            description.num_classes <= MAX_CLASSES, f"BLTM takes {MAX_CLASSES} classes at most."
        )
        network = network_for(description, network)

        def setups(plan: Plan) -> dict[str, ClientSetup]:
            return dict.fromkeys(description.sizes, ClientSetup(network, {"train": plan}))

        threshold = (1 + self.max_rate) / 2
        return [
            Alone("warmup", self.warmup, setups(self.warmup)),
            EstimateAlone("estimate", self.estimate, network, threshold),
            CorrectAlone("correct", self.correct, setups(self.correct), after="warmup"),
        ]


@dataclass(frozen=True)
class EstimateAlone(Stage[NoState]):
    """Each client trains an estimator of T(x) on the samples that its warm-up is confident of.

    A client that keeps no sample is left with the untrained T, which is near the identity.
    """

    name: str
    plan: Plan
    network: Blueprint
    threshold: float

    @property
    def rounds(self) -> int:
        return self.plan.rounds

    def round(self, server: Server, state: NoState) -> NoState:
        server.aggregate(self.train)  # It only runs the task: nothing is sent back.
        return state

    def train(self, client: Client, message: Message) -> None:
        saved = client.load() or {}
        setup = ClientSetup(self.network, {})
        network = PersonalNetwork(client, setup, after="warmup", resume=False).network
        if not saved:
            saved["best"] = tuple(client.predict(network, client.train).softmax(1).max(1))
        confidence, pseudo_label = saved["best"]
        samples = client.train.with_targets(client.train.labels, pseudo_label)
        confident = samples[confidence >= self.threshold]

        optimizer = self.plan.optimizer_blueprint()
        estimator = TransitionEstimator(network, client.description.num_classes, optimizer)
        if "state_dict" in saved:
            estimator.load_state_dict(saved["state_dict"])
        client.fit(estimator, confident, self.plan)
        saved["state_dict"] = weights_of(estimator)
        if client.round == self.rounds:
            saved["transitions"] = client.predict(estimator, client.train)
            report_extraction(client, confidence, pseudo_label, self.threshold)
            report_transition(client, estimator, confident)
        client.save(saved)


class CorrectAlone(Alone):
    """Each client trains its classifier through its T(x), and learns a revision of T."""

    @property
    def needs(self) -> tuple[str, ...]:
        return "warmup", "estimate"

    def train(self, client: Client, message: Message) -> None:
        personal = self.load_network(client)
        estimate = client.load("estimate")
        assert estimate is not None
        optimizer = self.plan.optimizer_blueprint()
        classes = client.description.num_classes
        module = RevisedClassifier(personal.network, optimizer, num_classes=classes)
        if personal.notes.revision is not None:
            module.revision.data.copy_(personal.notes.revision)
        samples = client.train.with_targets(client.train.labels, estimate["transitions"])
        client.fit(module, samples, self.plan)
        personal.notes.revision = module.revision.data
        personal.save()
