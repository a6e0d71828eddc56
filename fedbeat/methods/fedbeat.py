"""FedBeat (Wang, Bian and Xu, ICASSP 2024). Equation numbers are the paper's.

warmup    Average classifiers trained on noisy labels; keep their mean and variance (eq. 2).
extract   Label samples with an ensemble drawn from those; keep the confident ones (eq. 3, 4).
estimate  Learn T(x) from the pseudo-labels to the noisy labels (eq. 5, 6).
correct   Train the classifier on through T(x) (eq. 7, 8).

With `cycles`, the last three are played again from the corrected classifier: `extract2` and so on.
With drawn checks, `stages/checks` follows. federation/loop.py plays the rounds of every stage.
"""

from dataclasses import dataclass, field, replace
from string import ascii_lowercase
from typing import Any, Self, cast

from torch import nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.errors import require_at_least, require_between
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.checks.retraining import retraining_stages
from fedbeat.methods.stages.diagnostics import report_transition
from fedbeat.methods.stages.extraction import Extract, extracted_samples
from fedbeat.modules.corrected_classifier import CorrectedClassifier
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.networks.heads import DenseHead, LowRankHead
from fedbeat.noise.likelihood import apply_checked_labels

MAX_CLASSES_FOR_DENSE_HEAD = 100


@dataclass(frozen=True)
class FedBeat(Method):
    """Estimates how each sample's label goes wrong, and trains the classifier through that.

    Args:
        warmup: The training of the first classifier, on the noisy labels.
        proximal: Warm up by FedProx with this μ. At 0 it is FedAvg.
        ensemble: The number of networks, M, that each client draws to label its samples.
        mean_only: Label with the mean network alone, as in the paper's ablation.
        spread: A factor on the deviation of the draws. The authors' code uses 0.1.
        threshold: The confidence, τ, that a pseudo-label needs. The paper's is 0.65. By default
            each client keeps the surer half of each class that it predicts.
        estimate: The training of the estimator of T(x).
        head: The estimator's head: DenseHead, LowRankHead or a class path. By default it is
            dense up to 100 classes.
        keep_best_estimator: Use the estimator of the round that best explains the held-out labels.
        correct: The training of the classifier through T(x).
        keep_best: Hand over the round of `correct` that agrees most with the held-out labels.
        identity: Fix T to the identity. This control shows what the schedule alone achieves.
        cycles: How often to extract, estimate and correct. The rounds of `correct` are shared out.
    """

    warmup: Plan = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
    proximal: float = 0.0
    ensemble: int = 10
    mean_only: bool = False
    spread: float = 1.0
    threshold: float | None = None
    estimate: Plan = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
    head: Blueprint | None = None
    keep_best_estimator: bool = True
    correct: Plan = Plan(rounds=20, epochs=None, optimizer="Adam", lr=0.001, schedule="cosine")
    keep_best: bool = False
    identity: bool = False
    cycles: int = 1

    def __post_init__(self) -> None:
        require_between("method.threshold", self.threshold or 0, 0, 1)
        require_between("method.cycles", self.cycles, 1, self.correct.rounds)
        require_at_least("method.ensemble", self.ensemble, 1)
        require_at_least("method.spread", self.spread, 0)
        require_at_least("method.proximal", self.proximal, 0)

    def for_update(self) -> Self:
        """Shorten the plans, unless a cycle would then be left without a round."""
        return super().for_update() if self.cycles <= self.correct.rounds // 3 else self

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)

        # Step 1: a weak classifier, and the variance of its weights among the clients.
        noisy = Blueprint(NoisyClassifier, network=network, proximal=self.proximal)
        previous = Averaging("warmup", self.warmup, noisy, with_variance=True)
        stages: list[Stage[Any]] = [previous]
        if self.identity:
            uncorrected = Blueprint(NoisyClassifier, network=network)
            control = Averaging("correct", self.correct, uncorrected, "warmup", self.keep_best)
            return [*stages, control]

        draws, spread = (1, 0.0) if self.mean_only else (self.ensemble, self.spread)
        estimator = self._estimator(network, description.num_classes)
        corrected = Blueprint(CorrectedClassifier, network=network)
        for cycle in range(1, self.cycles + 1):
            suffix = str(cycle) if cycle > 1 else ""
            # Step 2: pseudo-labels for the samples that an ensemble is confident of.
            extract = Extract(
                f"extract{suffix}",
                noisy,
                draws,
                spread,
                self.threshold,
                previous.name,
                after_plan=previous.plan,
            )
            # Step 3: T(x), from those pseudo-labels to the noisy labels.
            estimate = Estimate(
                f"estimate{suffix}",
                self.estimate,
                estimator,
                after=previous.name,
                keep_best=self.keep_best_estimator,
            )
            # Step 4: the classifier again, now on all samples and through T(x).
            correct = Correct(
                f"correct{suffix}",
                self._correction_plan(cycle),
                corrected,
                after=previous.name,
                keep_best=self.keep_best,
                with_variance=cycle < self.cycles,  # The next cycle draws its ensemble from it.
                estimator=estimator,
            )
            stages += [extract, estimate, correct]
            previous = correct
        return [*stages, *retraining_stages(correct, network, description)]

    def _estimator(self, network: Blueprint, classes: int) -> Blueprint:
        default_head = DenseHead if classes <= MAX_CLASSES_FOR_DENSE_HEAD else LowRankHead
        head = Blueprint.of(self.head or default_head)
        return Blueprint(TransitionEstimator, network=network, num_classes=classes, head=head)

    def _correction_plan(self, cycle: int) -> Plan:
        """Return a cycle's share of `correct`. Only the last cycle follows the schedule."""
        rounds = (self.correct.rounds + cycle - 1) // self.cycles
        schedule = self.correct.schedule if cycle == self.cycles else "constant"
        return replace(self.correct, rounds=rounds, schedule=schedule)


@dataclass(frozen=True)
class Estimate(Averaging):
    """Averages estimators of T(x) that clients train on their extracted samples: eq. 5 and 6."""

    # On the server

    def evaluate(self, server: Server, state: GlobalModel) -> None:
        if server.round >= self.rounds:
            server.aggregate(self.test_locally, Message(state.weights))

    # On a client

    def samples(self, client: Client) -> Samples:
        """Return the extracted samples. Their number is the client's weight: equation 6."""
        return extracted_samples(client, "train", _name_in_cycle("extract", self))

    def validate(self, client: Client, message: Message) -> Message:
        """Score the estimator by equation 5 on the held-out samples that were extracted."""
        estimator = self._load_estimator(client, message)
        samples = extracted_samples(client, "holdout", _name_in_cycle("extract", self))
        log_rows = client.predict(
            estimator, samples, lambda x, _, pseudo_label: estimator.log_rows(x, pseudo_label)
        )
        loss = float(nn.functional.nll_loss(log_rows, samples.labels, reduction="sum"))
        client.report("holdout_loss", loss, len(samples))
        return Message(scalars={"score": -loss, "held_out": len(samples)})

    def test_locally(self, client: Client, message: Message) -> None:
        report_transition(client, self._load_estimator(client, message), self.samples(client))

    def _load_estimator(self, client: Client, message: Message) -> TransitionEstimator:
        return cast(TransitionEstimator, client.module(self.build, message.tensors))


@dataclass(frozen=True)
class Correct(Averaging):
    """Averages classifiers that clients train through the frozen T(x): equations 7 and 8."""

    estimator: Blueprint = field(kw_only=True)

    # On the server

    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        """Send the estimator to the chosen clients that lack it, and then average as usual."""
        chosen = set(server.choose(self.plan.participation))
        if newcomers := chosen - set(state.members):
            estimator = Message(server.result(_name_in_cycle("estimate", self)).weights)
            received = server.aggregate(self.brief, estimator, newcomers)
            state = replace(state, members=[*state.members, *received.clients])
        return self.average(server, state, sorted(chosen & set(state.members)))

    # On a client

    def brief(self, client: Client, message: Message) -> None:
        """Save each sample's column of T(x). T is frozen, so the estimator is needed only once."""
        estimator = client.module(self.estimator, message.tensors, key="estimator")
        train_columns = client.predict(estimator, client.train, estimator.log_columns)
        holdout_columns = client.predict(estimator, client.holdout, estimator.log_columns)
        client.save({"log_columns": train_columns, "holdout_log_columns": holdout_columns})

    def samples(self, client: Client) -> Samples:
        """Return the training samples with the targets (noisy label, log T(x)[:, noisy label])."""
        saved = client.load()
        assert saved is not None
        labels = client.train.labels
        log_columns = apply_checked_labels(saved["log_columns"], labels, client.trusted)
        return client.train.with_targets(labels, log_columns)


def _name_in_cycle(step: str, stage: Stage[Any]) -> str:
    """Return the name of a step in the cycle of a stage, such as `extract2` for `correct2`."""
    return step + stage.name.lstrip(ascii_lowercase)
