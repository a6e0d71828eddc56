"""FedBeat (Wang, Bian and Xu, ICASSP 2024). Equation numbers are the paper's.

warmup    Average classifiers trained on noisy labels; keep their mean and variance (eq. 2).
extract   Label samples with an ensemble drawn from those; keep the confident ones (eq. 3, 4).
estimate  Learn T(x) from the pseudo-labels to the noisy labels (eq. 5, 6).
correct   Train the classifier on through T(x) (eq. 7, 8).
"""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.errors import require, require_at_least, require_between
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.building import module_checkpoint, network_for
from fedbeat.methods.stages.diagnostics import report_extraction, report_transition
from fedbeat.modules.corrected_classifier import CorrectedClassifier
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.modules.transition_estimator import TransitionEstimator
from fedbeat.networks.heads import DenseHead, LowRankHead

log = logging.getLogger(__name__)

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
        threshold: The confidence, τ, that a pseudo-label needs.
        estimate: The training of the estimator of T(x).
        head: The estimator's head: DenseHead, LowRankHead or a class path. By default it is
            dense up to 100 classes.
        keep_best_estimator: Use the estimator of the round that best explains the held-out labels.
        correct: The training of the classifier through T(x).
        keep_best: Hand over the round of `correct` that agrees most with the held-out labels.
        identity: Fix T to the identity. This control shows what the schedule alone achieves.
    """

    warmup: Plan = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
    proximal: float = 0.0
    ensemble: int = 10
    mean_only: bool = False
    spread: float = 1.0
    threshold: float = 0.65
    estimate: Plan = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
    head: Blueprint | None = None
    keep_best_estimator: bool = True
    correct: Plan = Plan(rounds=20, epochs=None, optimizer="Adam", lr=0.001, schedule="cosine")
    keep_best: bool = False
    identity: bool = False

    def __post_init__(self) -> None:
        require_between("method.threshold", self.threshold, 0, 1)
        require_at_least("method.ensemble", self.ensemble, 1)
        require_at_least("method.spread", self.spread, 0)
        require_at_least("method.proximal", self.proximal, 0)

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
        return [
            warmup,
            Extract("extract", noisy, draws, spread, self.threshold),
            Estimate("estimate", self.estimate, estimator, "warmup", self.keep_best_estimator),
            Correct(
                "correct", self.correct, corrected, "warmup", self.keep_best, estimator=estimator
            ),
        ]


@dataclass(frozen=True)
class Extracted:
    """How many samples were kept. Runs of format 1 have that by client, under `counts`."""

    total: int = 0
    counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Extract(Stage[Extracted]):
    name: str
    module: Blueprint
    draws: int
    spread: float
    threshold: float

    state_type = Extracted

    def round(self, server: Server, state: Extracted) -> Extracted:
        warm: GlobalModel = server.result("warmup")
        message = Message.of_groups(
            mean=warm.weights, variance=warm.variance if self.spread else {}
        )
        like = {"classes": torch.zeros(server.description.num_classes), "highest": torch.zeros(101)}
        totals = server.aggregate(self.label, message, like=like, numbers=["count"])
        highest = int((torch.arange(101) * (totals.tensors["highest"] > 0)).max()) / 100
        suggestion = math.floor(50 * (highest + 1 / server.description.num_classes)) / 100
        require(
            totals.scalars["count"],
            f"No client extracted a sample: the highest confidence was {highest:.2f}, below the "
            f"threshold {self.threshold}. Warm up for longer, or try --method.threshold "
            f"{suggestion} in a new --run_dir, with --from_run to keep this warm-up.",
        )
        holders = zip(server.description.classes, totals.tensors["classes"], strict=True)
        absent = [name for name, count in holders if not count]
        if absent:
            log.warning(
                "No client extracted a sample of %d classes, so their rows of T stay near the "
                "identity: %s.", len(absent), ", ".join(absent[:10]),
            )  # fmt: skip
        return Extracted(totals.scalars["count"])

    def checkpoint(self, server: Server, state: Extracted) -> dict[str, Any]:
        return module_checkpoint(self.module, server.result("warmup").weights)

    def label(self, client: Client, message: Message) -> Message:
        """Equations 3 and 4. Held-out samples are labelled too, to judge the estimator by."""
        mean, variance = message.group("mean"), message.group("variance")
        parts = {"train": client.train, "holdout": client.holdout}
        totals = dict.fromkeys(parts, torch.zeros(()))
        for _ in range(self.draws):
            module = client.module(self.module, mean)
            perturb(module.named_parameters(), variance, self.spread, client.random)
            for part, samples in parts.items():
                totals[part] = totals[part] + client.predict(module, samples).softmax(1)
        best = {part: (total / self.draws).max(1) for part, total in totals.items()}
        pseudo = {
            part: label.masked_fill(confidence < self.threshold, -1)
            for part, (confidence, label) in best.items()
        }
        client.save({"pseudo_labels": pseudo})
        report_extraction(client, *best["train"], self.threshold)
        kept = pseudo["train"][pseudo["train"] >= 0]
        marks = {  # Ones among zeros: their sums tell the server whether any client has them.
            "classes": kept.bincount(minlength=client.description.num_classes) > 0,
            "highest": torch.arange(101) == (100 * best["train"].values.max()).floor(),
        }
        return Message({name: each.float() for name, each in marks.items()}, {"count": len(kept)})


@torch.no_grad()
def perturb(
    parameters: Iterable[tuple[str, nn.Parameter]],
    variance: Tensors,
    spread: float,
    random: torch.Generator,
) -> None:
    """Turn the mean into a draw from N(mean, spread² · variance), in place.

    Buffers keep their mean: a drawn batch-norm variance could be negative.
    """
    for name, parameter in parameters:
        if (own := variance.get(name)) is not None:
            noise = torch.randn(parameter.shape, generator=random).to(parameter.device)
            parameter.addcmul_(noise, own.to(parameter.device).sqrt(), value=spread)


def extracted(client: Client, part: str) -> Samples:
    """The kept samples of `train` or `holdout`, with the targets (noisy label, pseudo-label)."""
    samples: Samples = getattr(client, part)
    saved = client.load("extract")
    pseudo = saved["pseudo_labels"][part] if saved else torch.full((len(samples),), -1)
    return samples.with_targets(samples.labels, pseudo)[pseudo >= 0]


@dataclass(frozen=True)
class Estimate(Averaging):
    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        counts = server.result("extract").counts
        holders = [client for client in server.clients if not counts or counts.get(client)]
        return self.average(server, state, server.choose(self.plan.participation, holders))

    def evaluate(self, server: Server, state: GlobalModel) -> None:
        if server.round >= self.rounds:
            server.aggregate(self.test_own, Message(state.weights))

    def samples(self, client: Client) -> Samples:
        return extracted(client, "train")  # Its size is the client's weight: equation 6.

    def validate(self, client: Client, message: Message) -> Message:
        estimator, samples = self._estimator(client, message), extracted(client, "holdout")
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
            briefed = server.aggregate(self.brief, Message(server.result("estimate").weights), new)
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
        return client.train.with_targets(client.train.labels, saved["log_columns"])
