"""FedBeat's extraction: the samples that an ensemble labels with enough confidence."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.errors import require
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Totals
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.averaging import GlobalModel
from fedbeat.methods.stages.balance import evening_bias, soft_counts
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.diagnostics import report_extraction

log = logging.getLogger(__name__)

# Without a threshold: the share of each predicted class that is kept, and how far a class's logit
# may be raised or lowered first.
KEPT, TILT = 0.5, 1.0


@dataclass(frozen=True)
class Extracted:
    """How many samples were kept. Runs of format 1 have that by client, under `counts`."""

    total: int = 0
    counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Extract(Stage[Extracted]):
    """The paper's rule if there is a `threshold`. Otherwise, see `surer_half`."""

    name: str
    module: Blueprint
    draws: int
    spread: float
    threshold: float | None
    after: str = field(default="warmup", compare=False)  # It follows from the name.

    state_type = Extracted

    # On the server

    def round(self, server: Server, state: Extracted) -> Extracted:
        warm: GlobalModel = server.result(self.after)
        message = Message.of_groups(
            mean=warm.weights, variance=warm.variance if self.spread else {}
        )
        like = {"classes": torch.zeros(server.description.num_classes), "highest": torch.zeros(101)}
        if self.threshold is None:
            totals = self._with_even_classes(server, message, like)
        else:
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
        return module_checkpoint(self.module, server.result(self.after).weights)

    def _with_even_classes(self, server: Server, message: Message, like: Tensors) -> Totals:
        """Where a class's own label ties with another, it would otherwise never be predicted."""
        clients = server.aggregate(self.believe, message).clients
        bias = Message({"bias": evening_bias(server, self.share, clients, TILT)})
        return server.aggregate(self.keep_half, bias, clients, like=like, numbers=["count"])

    # On a client

    def label(self, client: Client, message: Message) -> Message:
        """Equation 4."""
        thresholds = torch.full([client.description.num_classes], cast(float, self.threshold))
        return _keep(client, self._beliefs(client, message), thresholds)

    def believe(self, client: Client, message: Message) -> None:
        client.save(self._beliefs(client, message))

    def share(self, client: Client, message: Message) -> Message:
        return Message({"counts": soft_counts(_tilted(client, message)["train"])})

    def keep_half(self, client: Client, message: Message) -> Message:
        beliefs = {part: each.softmax(1) for part, each in _tilted(client, message).items()}
        return _keep(client, beliefs, surer_half(beliefs["train"]))

    def _beliefs(self, client: Client, message: Message) -> dict[str, Tensor]:
        """Equation 3. Held-out samples are labelled too, to judge the estimator by."""
        mean, variance = message.group("mean"), message.group("variance")
        parts = {"train": client.train, "holdout": client.holdout}
        totals = dict.fromkeys(parts, torch.zeros(()))
        for _ in range(self.draws):
            module = client.module(self.module, mean)
            perturb(module.named_parameters(), variance, self.spread, client.random)
            for part, samples in parts.items():
                totals[part] = totals[part] + client.predict(module, samples).softmax(1)
        return {part: total / self.draws for part, total in totals.items()}


def surer_half(beliefs: Tensor) -> Tensor:
    """A threshold for each predicted class, [C], that half of its samples reach.

    No one number could do that. A calibrated network is at most 50% sure where half of the labels
    are wrong.
    """
    confidence, predicted = beliefs.max(1)
    thresholds = torch.full(beliefs.shape[1:], math.inf)
    for label in predicted.unique():
        own = confidence[predicted == label]
        thresholds[label] = own.topk(math.ceil(KEPT * len(own))).values[-1]
    return thresholds


def _keep(client: Client, beliefs: Mapping[str, Tensor], thresholds: Tensor) -> Message:
    """Save each sample's predicted class, or −1 if it is below that class's threshold."""
    best = {part: each.max(1) for part, each in beliefs.items()}
    pseudo = {
        part: label.masked_fill(confidence < thresholds[label], -1)
        for part, (confidence, label) in best.items()
    }
    client.save({"pseudo_labels": pseudo})
    confidence, predicted = best["train"]
    report_extraction(client, confidence, predicted, thresholds[predicted])
    kept = pseudo["train"][pseudo["train"] >= 0]
    marks = {  # Ones among zeros: their sums tell the server whether any client has them.
        "classes": kept.bincount(minlength=len(thresholds)) > 0,
        "highest": torch.arange(101) == (100 * confidence.max()).floor(),
    }
    return Message({name: each.float() for name, each in marks.items()}, {"count": len(kept)})


def _tilted(client: Client, message: Message) -> dict[str, Tensor]:
    beliefs = client.cached("beliefs", lambda: client.load() or {})
    return {part: each.log() + message.tensors["bias"].cpu() for part, each in beliefs.items()}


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
