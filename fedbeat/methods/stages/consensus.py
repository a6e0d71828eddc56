"""How FedMD's server turns the clients' class scores into one target."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedbeat.errors import require
from fedbeat.federation.aggregation.merging import Median, WeightedMean


@dataclass(frozen=True)
class Consensus:
    """A mean of class scores.

    Args:
        scores: Average the logits, as in the paper, or their softmax.
        weights: Count clients equally, by their number of samples, or by their `quality`: the
            fourth power of how far a client's network still believes its own labels after a digest.
            Each is multiplied by a participant's own `weight`.
        sharpen: Raise the mean probabilities to this power, and normalise them again.
    """

    scores: Literal["logits", "probabilities"] = "logits"
    weights: Literal["equal", "samples", "quality"] = "equal"
    sharpen: float = 1.0

    def __post_init__(self) -> None:
        require(self.scores in ("logits", "probabilities"), "scores is logits or probabilities.")
        require(
            self.weights in ("equal", "samples", "quality"), "weights is equal, samples or quality."
        )
        require(self.sharpen > 0, f"sharpen must be above 0, not {self.sharpen}.")

    def __call__(
        self, votes: Iterable[tuple[Tensor, float]], mean: WeightedMean | Median | None = None
    ) -> Tensor | None:
        """The consensus as logits, [N, C], from `(logits, weight)` pairs. None without a vote."""
        mean = mean or WeightedMean()
        for logits, weight in votes:
            mean.add({"scores": self.vote(logits)}, weight)
        return self.of_mean(mean.mean()["scores"]) if mean.total else None

    def vote(self, logits: Tensor) -> Tensor:
        """What one client sends to be averaged."""
        return logits if self.scores == "logits" else logits.softmax(1)

    def of_mean(self, scores: Tensor) -> Tensor:
        """The consensus as logits, from the mean of the votes."""
        if self.scores == "probabilities":
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return scores * self.sharpen
