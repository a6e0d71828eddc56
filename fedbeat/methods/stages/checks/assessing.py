"""Estimating the accuracy against true labels, from the beliefs and the checks.

The beliefs say how often the classifier is right on rows that it never saw. The drawn checks then
correct that for the beliefs' own error. A network has trained on the checked rows, so for those
the first model's predictions stand in.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import NoState, Product, Stage
from fedbeat.learners.exact import round_total
from fedbeat.methods.stages.checks.rows import (
    ClassifierStage,
    final_logits,
    labelled_samples,
    saved_log_beliefs,
)
from fedbeat.noise.saved_state import CHECKS

# There is no estimate unless the checks stand for this share of the rows.
MIN_COVERED_SHARE = 0.9
METRICS = "true_accuracy", "true_gain"


@dataclass(frozen=True)
class Assess(Stage[NoState]):
    """Logs `true_accuracy`, its `true_gain` over the first model, and their standard errors."""

    name: str
    last: ClassifierStage = field(compare=False)
    needs_every_client: bool = field(default=True, compare=False, kw_only=True)

    @property
    def hands_over(self) -> Product | None:
        return None

    def round(self, server: Server, state: NoState) -> NoState:
        like = {name: torch.zeros(4, dtype=torch.float64) for name in METRICS}
        like["sizes"] = torch.zeros(3, dtype=torch.float64)
        totals = server.aggregate(self.sum_up, self.last.classifier(server), like=like).tensors
        rows, unseen, covered = round_total(totals["sizes"]).tolist()
        if not unseen or covered < MIN_COVERED_SHARE * rows:
            return state
        for metric in METRICS:
            expected, squares, correction, variance = round_total(totals[metric]).tolist()
            mean = expected / unseen
            server.log(metric, min(mean + correction / covered, 1))
            error = math.sqrt(max(squares / unseen - mean**2, 0) / unseen + variance / covered**2)
            server.log(f"{metric}_error", error)
        return state

    def sum_up(self, client: Client, message: Message) -> Message:
        logits, is_unseen = final_logits(client, self.last, message)
        checks, saved = client.checks(labelled_samples(client)), client.load(CHECKS) or {}
        beliefs = saved_log_beliefs(saved, client.description.num_classes).double().softmax(1)
        weights = checks.weights

        def chances_and_hits(predictions: Tensor) -> Tensor:
            chances = beliefs.gather(1, predictions[:, None])[:, 0]
            return torch.stack([chances, (predictions == checks.labels).double()])

        def sums(chances: Tensor, hits: Tensor) -> Tensor:
            errors = hits - chances
            variances = checks.variance_weights * errors.square()
            parts = chances[is_unseen], chances[is_unseen].square(), weights * errors, variances
            return torch.stack([part.sum() for part in parts])

        first = chances_and_hits(saved["first_predictions"])
        last = chances_and_hits(logits.argmax(1).where(is_unseen, saved["first_predictions"]))
        sizes = weights.new_tensor([len(logits), is_unseen.sum(), weights.sum()])
        return Message(
            {"true_accuracy": sums(*last), "true_gain": sums(*(last - first)), "sizes": sizes}
        )
