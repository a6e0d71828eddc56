"""FedBeat (Wang, Bian and Xu, ICASSP 2024). Equation numbers are the paper's.

warmup    Average classifiers trained on noisy labels; keep their mean and variance (eq. 2).
extract   Label samples with an ensemble drawn from those; keep the confident ones (eq. 3, 4).
estimate  Learn T(x) from the pseudo-labels to the noisy labels (eq. 5, 6).
correct   Train the classifier on through T(x) (eq. 7, 8).

With `cycles`, the last three are played again from the corrected classifier: `extract2` and so on.
"""

from dataclasses import dataclass, field, replace
from string import ascii_lowercase
from typing import Any, Self

import torch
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
from fedbeat.methods.stages.diagnostics import report_transition
from fedbeat.methods.stages.extraction import Extract
from fedbeat.modules.corrected_classifier import CorrectedClassifier
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.networks.heads import DenseHead, LowRankHead
from fedbeat.noise.beliefs import with_trust

MOST_CLASSES_FOR_DENSE_HEAD = 100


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
        return super().for_update() if self.cycles <= self.correct.rounds // 3 else self

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network, classes = network_for(description, network), description.num_classes
        noisy = Blueprint(NoisyClassifier, network=network, proximal=self.proximal)
        warmup = Averaging("warmup", self.warmup, noisy, with_variance=True)
        if self.identity:
            uncorrected = Blueprint(NoisyClassifier, network=network)
            return [
                warmup,
                Averaging("correct", self.correct, uncorrected, "warmup", self.keep_best),
            ]

        default_head = DenseHead if classes <= MOST_CLASSES_FOR_DENSE_HEAD else LowRankHead
        head = Blueprint.of(self.head or default_head)
        estimator = Blueprint(TransitionEstimator, network=network, num_classes=classes, head=head)
        corrected = Blueprint(CorrectedClassifier, network=network)
        draws, spread = (1, 0.0) if self.mean_only else (self.ensemble, self.spread)
        stages: list[Stage[Any]] = [warmup]
        for cycle in range(1, self.cycles + 1):
            suffix, after = str(cycle) * (cycle > 1), stages[-1].name
            rounds = (self.correct.rounds + cycle - 1) // self.cycles
            is_last = cycle == self.cycles
            schedule = self.correct.schedule if is_last else "constant"
            plan = replace(self.correct, rounds=rounds, schedule=schedule)
            stages += [
                Extract(f"extract{suffix}", noisy, draws, spread, self.threshold, after),
                Estimate(
                    f"estimate{suffix}", self.estimate, estimator, after, self.keep_best_estimator
                ),
                Correct(
                    f"correct{suffix}",
                    plan,
                    corrected,
                    after,
                    self.keep_best,
                    not is_last,
                    estimator=estimator,
                ),
            ]
        return stages


def of_cycle(name: str, stage: Stage[Any]) -> str:
    """The name that a stage has in another's cycle."""
    return name + stage.name.lstrip(ascii_lowercase)


def extracted(client: Client, part: str, stage: str = "extract") -> Samples:
    """The kept samples of `train` or `holdout`, with the targets (noisy label, pseudo-label)."""
    samples: Samples = getattr(client, part)
    saved = client.load(stage) or {}
    pseudo = saved.get("pseudo_labels", {}).get(part, torch.full((len(samples),), -1))
    return samples.with_targets(samples.labels, pseudo)[pseudo >= 0]


@dataclass(frozen=True)
class Estimate(Averaging):
    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        counts = server.result(of_cycle("extract", self)).counts
        holders = [client for client in server.clients if not counts or counts.get(client)]
        return self.average(server, state, server.choose(self.plan.participation, holders))

    def evaluate(self, server: Server, state: GlobalModel) -> None:
        if server.round >= self.rounds:
            server.aggregate(self.test_own, Message(state.weights))

    def samples(self, client: Client) -> Samples:
        """Their number is the client's weight: equation 6."""
        return extracted(client, "train", of_cycle("extract", self))

    def validate(self, client: Client, message: Message) -> Message:
        estimator = self._estimator(client, message)
        samples = extracted(client, "holdout", of_cycle("extract", self))
        rows = client.predict(estimator, samples, lambda x, _, true: estimator.log_rows(x, true))
        loss = float(nn.functional.nll_loss(rows, samples.labels, reduction="sum"))
        client.report("holdout_loss", loss, len(samples))
        return Message(scalars={"score": -loss, "held_out": len(samples)})

    def test_own(self, client: Client, message: Message) -> None:
        report_transition(client, self._estimator(client, message), self.samples(client))

    def _estimator(self, client: Client, message: Message) -> TransitionEstimator:
        return client.module(self.build, message.tensors)  # type: ignore[return-value]


@dataclass(frozen=True)
class Correct(Averaging):
    estimator: Blueprint = field(kw_only=True)

    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        """T is frozen, so each client is sent it once, and keeps the columns that it needs."""
        chosen = server.choose(self.plan.participation)
        if new := set(chosen) - set(state.members):
            estimator = server.result(of_cycle("estimate", self)).weights
            briefed = server.aggregate(self.brief, Message(estimator), new)
            state = replace(state, members=[*state.members, *briefed.clients])
        return self.average(server, state, sorted(set(chosen) & set(state.members)))

    def brief(self, client: Client, message: Message) -> None:
        estimator = client.module(self.estimator, message.tensors, key="estimator")
        parts = {"log_columns": client.train, "holdout_log_columns": client.holdout}
        client.save(
            {k: client.predict(estimator, s, estimator.log_columns) for k, s in parts.items()}
        )

    def samples(self, client: Client) -> Samples:
        saved = client.load()
        assert saved is not None
        labels = client.train.labels
        return client.train.with_targets(
            labels, with_trust(saved["log_columns"], labels, client.trusted)
        )
