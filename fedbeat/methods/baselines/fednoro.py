"""FedNoRo (Wu et al., IJCAI 2023). Its stages are in noisy_clients.py.

Unlike in the authors' code, the teacher predicts once a round, on samples that are not augmented.
Its weight rises over the same share of `train` as theirs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require, require_between
from fedbeat.federation.client import Client
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.noisy_clients import (
    TRAIN_PLAN,
    WARMUP_PLAN,
    DistanceAwareAveraging,
    FindNoisyClients,
    LogitAdjustedClassifier,
    with_log_shares,
)
from fedbeat.methods.stages.building import network_for
from fedbeat.modules.classifier import Classifier


@dataclass(frozen=True)
class FedNoRo(Method):
    """Finds the noisy clients, and has them learn from the global model more than from labels.

    Args:
        warmup: The rounds before the clients are judged.
        train: The rounds after that.
        distill: The weight that a noisy client comes to give the global model's predictions. Its
            labels get the rest.
        ramp: The share of the rounds of `train` over which that weight rises.
        temperature: The global model's logits are divided by this.
        keep_best: Hand over the round of `train` that agrees most with the held-out labels.
    """

    warmup: Plan = WARMUP_PLAN
    train: Plan = TRAIN_PLAN
    distill: float = 0.8
    ramp: float = 0.43
    temperature: float = 0.8
    keep_best: bool = False

    asks_single_clients = True

    def __post_init__(self) -> None:
        require_between("method.distill", self.distill, 0, 1)
        require(0 < self.ramp <= 1, f"method.ramp must be in (0, 1], not {self.ramp}.")
        require(
            self.temperature > 0, f"method.temperature must be above 0, not {self.temperature}."
        )

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        module = Blueprint(LogitAdjustedClassifier, network=network)
        train = DistillNoisyClients(
            "train",
            self.train,
            module,
            "warmup",
            self.keep_best,
            noisy_module=Blueprint(DistilledClassifier, network=network),
            distill=self.distill,
            ramp=self.ramp,
            temperature=self.temperature,
        )
        return [FindNoisyClients("warmup", self.warmup, module), train]


class DistilledClassifier(Classifier):
    """Fits batches of `(x, noisy_label, log_shares, teacher)`. `teacher` holds probabilities."""

    teacher_weight = 0.0

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label, log_shares, teacher = batch
        log_p = (self(x) + log_shares).log_softmax(1)
        log_p = log_p.masked_fill(log_shares.isinf(), 0)  # Classes that the client lacks.
        label_loss = nn.functional.nll_loss(log_p, noisy_label)
        teacher_loss = nn.functional.kl_div(log_p, teacher, reduction="batchmean")
        self.log("loss", label_loss)
        return self.teacher_weight * teacher_loss + (1 - self.teacher_weight) * label_loss


@dataclass(frozen=True, kw_only=True)
class DistillNoisyClients(DistanceAwareAveraging):
    """Noisy clients take the weights that they are sent as their teacher."""

    distill: float
    ramp: float
    temperature: float

    def teacher_weight(self, round: int) -> float:
        """Return the teacher's weight in the loss, which rises along a Gaussian to `distill`."""
        remaining = max(1 - self.plan.progress(round) / self.ramp, 0)
        return self.distill * math.exp(-5 * remaining**2)

    def fit_noisy(self, client: Client, module: DistilledClassifier) -> None:
        teacher = (client.predict(module, client.train) / self.temperature).softmax(1)
        module.teacher_weight = self.teacher_weight(client.round)
        client.fit(module, with_log_shares(client, teacher), self.plan)
