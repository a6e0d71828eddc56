"""How FedMD's server turns the clients' class scores into one target."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedbeat.errors import require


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
        require(
            self.scores in ("logits", "probabilities"),
            f"consensus.scores must be logits or probabilities, not {self.scores}.",
        )
        require(
            self.weights in ("equal", "samples", "quality"),
            f"consensus.weights must be equal, samples or quality, not {self.weights}.",
        )
        require(self.sharpen > 0, f"consensus.sharpen must be above 0, not {self.sharpen}.")

    def vote(self, logits: Tensor) -> Tensor:
        """Return the scores, [N, C], that one client sends to be averaged."""
        return logits if self.scores == "logits" else logits.softmax(1)

    def to_logits(self, mean_scores: Tensor) -> Tensor:
        """Return the consensus as logits, [N, C], from the mean of the votes."""
        if self.scores == "probabilities":
            mean_scores = mean_scores.clamp(min=torch.finfo(mean_scores.dtype).tiny).log()
        return mean_scores * self.sharpen
