"""Co-teaching (Han et al., 2018) at every client, with both networks averaged as in FedAvg."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import fedbeat as fb


@dataclass(frozen=True)
class CoTeaching(fb.Method):
    """Two networks pick each batch's easiest samples for each other. The first is handed over.

    Args:
        train: Rounds, local work and optimiser.
        forget: The share of each batch that comes to be left out. Set it to the noise rate.
        ramp: The share of the rounds over which that rises from zero.
        keep_best: Hand over the round that agrees most with the clients' held-out labels.
    """

    train: fb.Plan = fb.FedAvg.train
    forget: float = 0.2
    ramp: float = 0.25
    keep_best: bool = False

    def __post_init__(self) -> None:
        if not (0 <= self.forget < 1 and 0 < self.ramp <= 1):
            raise fb.UserError("method.forget must be in [0, 1), and method.ramp in (0, 1].")

    def stages(self, description: fb.Description, network: fb.Blueprint | None) -> list[Any]:
        module = fb.Blueprint(Pair, network=fb.network_for(description, network))
        options: dict[str, Any] = {"forget": self.forget, "ramp": self.ramp}
        return [Forgetting("train", self.train, module, keep_best=self.keep_best, **options)]


class Pair(fb.Classifier):
    """Two networks. Each learns from the `kept_share` of a batch that the other finds easiest."""

    def __init__(self, network: Any, **options: Any) -> None:
        super().__init__(network, **options)
        self.peer = fb.Classifier(network).network
        self.kept_share = 1.0

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, noisy_label = batch
        losses = nn.functional.cross_entropy(self(x), noisy_label, reduction="none")
        peer_logits = self.peer(x).float()
        peer_losses = nn.functional.cross_entropy(peer_logits, noisy_label, reduction="none")
        kept_count = max(1, round(self.kept_share * len(x)))
        loss = losses[peer_losses.argsort()[:kept_count]].mean()
        self.log("loss", loss)
        return loss + peer_losses[losses.argsort()[:kept_count]].mean()


@dataclass(frozen=True, kw_only=True)
class Forgetting(fb.Averaging):
    """Averages `Pair`s, which leave out a growing share of each batch."""

    forget: float
    ramp: float

    def train(self, client: fb.Client, message: fb.Message) -> fb.Message:
        module = client.module(self.build, message.weights)
        ramp_progress = min(self.plan.progress(client.round) / self.ramp, 1)
        module.kept_share = 1 - self.forget * ramp_progress
        client.fit(module, client.train, self.plan)
        return fb.Message(fb.weights_of(module), {"count": len(client.train)})
