"""FedBeat's extraction: the samples that an ensemble labels with enough confidence."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.samples import Samples
from fedbeat.errors import require
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server, Totals
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.averaging import GlobalModel
from fedbeat.methods.stages.balance import fit_balancing_bias, soft_counts
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.diagnostics import report_extraction

log = logging.getLogger(__name__)

# Without a threshold: the share of each predicted class that is kept, and how far a class's logit
# may be raised or lowered first.
KEPT_SHARE, MAX_BIAS = 0.5, 1.0
NO_PSEUDO_LABEL = -1
# A client sends its highest confidence as one mark among the percentages from 0 to 100.
PERCENTAGES = torch.arange(101)


@dataclass(frozen=True)
class Extracted:
    """The `total` of the samples that clients kept."""

    total: int = 0


@dataclass(frozen=True)
class Extract(Stage[Extracted]):
    """Has each client give a pseudo-label to the samples that an ensemble is confident of.

    Args:
        name: The stage's name.
        module: The classifier.
        draws: The size of the ensemble, M.
        spread: A factor on the deviation of the drawn weights.
        threshold: The confidence, τ, that a sample needs. With None, see `median_thresholds`.
        after: The stage whose mean and variance the ensemble is drawn from.
        after_plan: That stage's plan, whose optimiser the checkpoint then names.
    """

    name: str
    module: Blueprint
    draws: int
    spread: float
    threshold: float | None
    after: str = field(default="warmup", compare=False)  # It follows from the name.
    after_plan: Plan | None = field(default=None, compare=False)

    state_type = Extracted

    # On the server

    def round(self, server: Server, state: Extracted) -> Extracted:
        model: GlobalModel = server.result(self.after)
        variance = model.variance if self.spread else {}
        ensemble = Message.of_groups(mean=model.weights, variance=variance)
        like = {
            "classes": torch.zeros(server.description.num_classes),
            "highest": torch.zeros(len(PERCENTAGES)),
        }
        if self.threshold is not None:
            totals = server.aggregate(self.label, ensemble, like=like, numbers=["count"])
        else:
            # Without a bias, a class whose label ties with another would never be predicted.
            clients = server.aggregate(self.believe, ensemble).clients
            bias = Message({"bias": fit_balancing_bias(server, self.share, clients, MAX_BIAS)})
            totals = server.aggregate(self.keep_half, bias, clients, like=like, numbers=["count"])
        self._check_totals(totals, server.description.classes)
        return Extracted(totals.scalars["count"])

    def checkpoint(self, server: Server, state: Extracted) -> dict[str, Any]:
        return module_checkpoint(self.module, server.result(self.after).weights, self.after_plan)

    def _check_totals(self, totals: Totals, class_names: Sequence[str]) -> None:
        """Stop if no sample was kept, and warn of each class of which none was."""
        highest = int((PERCENTAGES * (totals.tensors["highest"] > 0)).max()) / 100
        halfway_to_chance = math.floor(50 * (highest + 1 / len(class_names))) / 100
        require(
            totals.scalars["count"],
            f"No client extracted a sample: the highest confidence was {highest:.2f}, below the "
            f"threshold {self.threshold}. Warm up for longer, or try --method.threshold "
            f"{halfway_to_chance} with the same --run_dir, which keeps this warm-up.",
        )
        clients_by_class = zip(class_names, totals.tensors["classes"], strict=True)
        if missing := [name for name, clients in clients_by_class if not clients]:
            log.warning(
                "No client extracted a sample of %d classes, so their rows of T stay near the "
                "identity: %s.",
                len(missing),
                ", ".join(missing[:10]),
            )

    # On a client, with a threshold

    def label(self, client: Client, message: Message) -> Message:
        """Keep the samples whose confidence reaches the threshold: equation 4."""
        thresholds = torch.full([client.description.num_classes], cast(float, self.threshold))
        return _keep_confident(client, self._predict_ensemble(client, message), thresholds)

    def _predict_ensemble(self, client: Client, message: Message) -> dict[str, Tensor]:
        """Return the ensemble's mean probabilities, [N, C], for each split: equation 3.

        Held-out samples are labelled too, to judge the estimator by.
        """
        mean, variance = message.group("mean"), message.group("variance")
        splits = {"train": client.train, "holdout": client.holdout}
        totals = dict.fromkeys(splits, torch.zeros(()))
        for _ in range(self.draws):
            module = client.module(self.module, mean)
            perturb(module.named_parameters(), variance, self.spread, client.random)
            for split, samples in splits.items():
                totals[split] = totals[split] + client.predict(module, samples).softmax(1)
        return {split: total / self.draws for split, total in totals.items()}

    # On a client, without a threshold

    def believe(self, client: Client, message: Message) -> None:
        """Save the ensemble's probabilities."""
        client.save(self._predict_ensemble(client, message))

    def share(self, client: Client, message: Message) -> Message:
        """Sum the soft predictions of each class, under the bias that is being tried."""
        return Message({"counts": soft_counts(_biased_logits(client, message)["train"])})

    def keep_half(self, client: Client, message: Message) -> Message:
        """Keep the more confident half of each predicted class, under the final bias."""
        biased = _biased_logits(client, message)
        probabilities = {split: logits.softmax(1) for split, logits in biased.items()}
        return _keep_confident(client, probabilities, median_thresholds(probabilities["train"]))


def extracted_samples(client: Client, split: str, stage: str = "extract") -> Samples:
    """Return the kept samples of `train` or `holdout`, with (noisy label, pseudo-label) targets."""
    samples: Samples = getattr(client, split)
    by_split = (client.load(stage) or {}).get("pseudo_labels", {})
    pseudo_labels = by_split.get(split, torch.full((len(samples),), NO_PSEUDO_LABEL))
    return samples.with_targets(samples.labels, pseudo_labels)[pseudo_labels != NO_PSEUDO_LABEL]


def median_thresholds(probabilities: Tensor) -> Tensor:
    """Return for each predicted class the confidence that half of its samples reach, [C].

    No fixed threshold could serve: a calibrated network is at most 50% sure where half of the
    labels are wrong.
    """
    confidence, predicted = probabilities.max(1)
    thresholds = torch.full(probabilities.shape[1:], math.inf)
    for label in predicted.unique():
        in_class = confidence[predicted == label]
        thresholds[label] = in_class.topk(math.ceil(KEPT_SHARE * len(in_class))).values[-1]
    return thresholds


def confident_predictions(probabilities: Tensor, thresholds: Tensor) -> Tensor:
    """Return each row's likeliest class, [N], or `NO_PSEUDO_LABEL` below that class's threshold."""
    confidence, predicted = probabilities.max(1)
    return predicted.masked_fill(confidence < thresholds[predicted], NO_PSEUDO_LABEL)


@torch.no_grad()
def perturb(
    parameters: Iterable[tuple[str, nn.Parameter]],
    variance: Tensors,
    spread: float,
    random: torch.Generator,
) -> None:
    """Turn the mean weights into a draw from N(mean, spread² · variance), in place.

    Buffers keep their mean: a drawn batch-norm variance could be negative.
    """
    for name, parameter in parameters:
        if name in variance:
            noise = torch.randn(parameter.shape, generator=random).to(parameter.device)
            parameter.addcmul_(noise, variance[name].to(parameter.device).sqrt(), value=spread)
        elif variance and not parameter.requires_grad:
            # The other weights' draws must not depend on whether a frozen one was averaged.
            torch.randn(parameter.shape, generator=random)


def _keep_confident(
    client: Client, probabilities: Mapping[str, Tensor], thresholds: Tensor
) -> Message:
    """Save as a pseudo-label each prediction that reaches its class's threshold, [C]."""
    pseudo_labels = {
        split: confident_predictions(values, thresholds) for split, values in probabilities.items()
    }
    client.save({"pseudo_labels": pseudo_labels})
    confidence, predicted = probabilities["train"].max(1)
    report_extraction(client, confidence, predicted, thresholds[predicted])
    kept = predicted[pseudo_labels["train"] != NO_PSEUDO_LABEL]
    # Ones among zeros: their sums tell the server whether any client has a class or a confidence.
    has_class = kept.bincount(minlength=len(thresholds)) > 0
    is_highest = (100 * confidence.max()).floor() == PERCENTAGES
    marks = {"classes": has_class.float(), "highest": is_highest.float()}
    return Message(marks, {"count": len(kept)})


def _biased_logits(client: Client, message: Message) -> dict[str, Tensor]:
    saved = client.cached("beliefs", lambda: client.load() or {})
    bias = message.tensors["bias"].cpu()
    return {split: probabilities.log() + bias for split, probabilities in saved.items()}
