"""FedELC (Jiang et al., CIKM 2024). Its stages are in noisy_clients.py.

Unlike in the authors' code, `label_lr` does not depend on the batch size, and the predictions that
are averaged into the soft labels are made in evaluation mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint, Buildable
from fedbeat.data.description import Description
from fedbeat.errors import require_at_least
from fedbeat.federation.client import Client
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.noisy_clients import (
    TRAIN_PLAN,
    WARMUP_PLAN,
    DistanceAwareAveraging,
    FindNoisyClients,
    LogitAdjustedClassifier,
)
from fedbeat.methods.stages.building import network_for
from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier

# A row of probabilities, times this, becomes the logits of a soft label.
LABEL_SCALE = 10.0


@dataclass(frozen=True)
class FedELC(Method):
    """Finds the noisy clients, and has them learn a soft label for each sample by gradient descent.

    Args:
        warmup: The rounds before the clients are judged.
        train: The rounds after that.
        alpha: The weight of the loss that ties a soft label to the given label.
        beta: The weight of the predictions' entropy.
        label_lr: The soft labels' learning rate, on one sample's loss. The authors have 1,000 on
            the mean of 64.
        keep_best: Hand over the round of `train` that agrees most with the held-out labels.
    """

    warmup: Plan = WARMUP_PLAN
    train: Plan = TRAIN_PLAN
    alpha: float = 0.5
    beta: float = 0.2
    label_lr: float = 15.625
    keep_best: bool = False

    asks_single_clients = True

    def __post_init__(self) -> None:
        for name in ("alpha", "beta", "label_lr"):
            require_at_least(f"method.{name}", getattr(self, name), 0)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        module = Blueprint(LogitAdjustedClassifier, network=network)
        learner = Blueprint(
            LabelLearner, network=network, alpha=self.alpha, beta=self.beta, label_lr=self.label_lr
        )
        return [
            FindNoisyClients("warmup", self.warmup, module),
            CorrectNoisyClients(
                "train", self.train, module, "warmup", self.keep_best, noisy_module=learner
            ),
        ]


class LabelLearner(Classifier):
    """Fits batches of `(x, noisy_label, position)`, and with them the samples' soft labels.

    With prediction p and soft label q, the loss is (KL(p ‖ q) + β · H(p)) / C − α · log q[label].

    Attributes:
        label_logits: The soft label at each position, [N, C]. Set it before training.
    """

    label_logits: Tensor

    def __init__(
        self,
        network: nn.Module | Buildable,
        optimizer: Buildable = DEFAULT_OPTIMIZER,
        alpha: float = FedELC.alpha,
        beta: float = FedELC.beta,
        label_lr: float = FedELC.label_lr,
    ) -> None:
        super().__init__(network, optimizer)
        self.alpha, self.beta, self.label_lr = alpha, beta, label_lr

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label, position = batch
        label_logits = self.label_logits[position]
        log_p, log_q = self(x).log_softmax(1), label_logits.log_softmax(1)
        p, q, num_classes = log_p.exp(), log_q.exp(), log_p.shape[1]
        divergence = (p * (log_p - log_q)).sum(1).mean()
        entropy = -(p * log_p).sum(1).mean()
        label_loss = nn.functional.nll_loss(log_q, noisy_label)
        loss = (divergence + self.beta * entropy) / num_classes + self.alpha * label_loss
        self.log("soft_label_loss", loss)

        given = torch.zeros_like(q).scatter_(1, noisy_label[:, None], 1)
        label_gradient = (q - p.detach()) / num_classes + self.alpha * (q - given)
        self.label_logits[position] = label_logits - self.label_lr * label_gradient
        return loss


class CorrectNoisyClients(DistanceAwareAveraging):
    """Noisy clients keep soft labels, and end each round by averaging them with the predictions."""

    def fit_noisy(self, client: Client, module: LabelLearner) -> None:
        samples = client.train
        given = nn.functional.one_hot(samples.labels, client.description.num_classes).float()
        soft_labels = (client.load() or {"soft_labels": given})["soft_labels"]
        module.label_logits = (LABEL_SCALE * soft_labels).to(client.device)
        positions = torch.arange(len(samples))
        client.fit(module, samples.with_targets(samples.labels, positions), self.plan)
        predicted = client.predict(module, samples).softmax(1)
        soft_labels = (module.label_logits.cpu().softmax(1) + predicted) / 2
        client.save({"soft_labels": soft_labels})
        if client.truth is not None:
            is_right = soft_labels.argmax(1) == client.truth.labels[samples.rows]
            client.report("relabelled_accuracy", is_right.sum(), len(samples))
