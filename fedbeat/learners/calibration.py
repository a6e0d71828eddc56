"""Temperature scaling from sums: clients score a grid of temperatures, and the server picks one.

The usual rule is the likelihood of held-out labels. Under differential privacy a row's share must
be bounded, which a log loss is not, so there the rule is that confidence should match accuracy.
Auto's learners need neither: their stacking weights are their inverse temperatures.
"""

import torch
from torch import Tensor, nn

from fedbeat.noise.evidence import MIN_EVIDENCE
from fedbeat.noise.likelihood import forward_corrected_losses, interpolate_columns

TEMPERATURES = 2 ** torch.linspace(-2, 4, 49)
# The *doubt* is how far labels go wrong: from 0, not at all, to 1, as far as T says.
DOUBTS = torch.linspace(0, 1, 21)
# Few, since each one takes a share of the privacy budget. The server interpolates between them.
PRIVATE_TEMPERATURES = 2 ** torch.linspace(-2, 2, 9)
INTERPOLATED_TEMPERATURES = 65


def calibration_losses(logits: Tensor, labels: Tensor, columns: Tensor) -> Tensor:
    """Return the labels' total loss through T, [temperatures, doubts], in float64.

    Args:
        logits: [N, C].
        labels: [N].
        columns: T[:, label] at a doubt of 1, [N, C].
    """
    # A label's probability is linear in the doubt, so its two ends suffice.
    log_ends = torch.stack([interpolate_columns(columns, labels, doubt) for doubt in (0, 1)]).log()
    losses = []
    for temperature in TEMPERATURES:
        if_trusted, if_doubted = (-forward_corrected_losses(logits / temperature, log_ends)).exp()
        likelihood = if_trusted.lerp(if_doubted, DOUBTS[:, None])
        losses.append(-likelihood.clamp(min=1e-30).log().double().sum(1))
    return torch.stack(losses)


def calibration_losses_on_beliefs(logits: Tensor, beliefs: Tensor) -> Tensor:
    """Do as `calibration_losses` for beliefs, [N, C]. They allow for wrong labels at any doubt."""
    losses = [
        nn.functional.cross_entropy(
            logits.double() / temperature, beliefs.double(), reduction="sum"
        )
        for temperature in TEMPERATURES
    ]
    return torch.stack(losses)[:, None].repeat(1, len(DOUBTS))


def choose_temperature_and_doubt(losses: Tensor) -> tuple[float, float]:
    """Return the likeliest pair, from the sum of all clients' `calibration_losses`.

    Any doubt must pass the test for label noise, with one free number.
    """
    # The pull towards 1 matters only where a handful of labels are all predicted right.
    temperature_prior = TEMPERATURES.log().square()[:, None] / 2
    evidence_needed = (MIN_EVIDENCE + 1) * (DOUBTS > 0)
    costs = losses + (temperature_prior + evidence_needed)
    row, column = divmod(int(costs.argmin()), len(DOUBTS))
    return float(TEMPERATURES[row]), float(DOUBTS[column])


def confidence_gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's confidence less its hit, from -1 to 1, [private temperatures, N]."""
    confidence = (logits / PRIVATE_TEMPERATURES[:, None, None]).softmax(2).amax(2)
    hits = (logits.argmax(1) == labels).float()
    return (confidence - hits).nan_to_num().clamp(-1, 1)


def choose_private_temperature(gap_sums: Tensor, variance: float) -> float:
    """Return the temperature at which the model is right as often as it expects.

    Args:
        gap_sums: The sums of `confidence_gaps` over rows, [private temperatures].
        variance: That of each sum. The larger it is, the nearer the result stays to 1.
    """
    gaps = nn.functional.interpolate(
        gap_sums[None, None], INTERPOLATED_TEMPERATURES, mode="linear", align_corners=True
    )[0, 0]
    lowest, highest = PRIVATE_TEMPERATURES[[0, -1]].log()
    log_temperatures = torch.linspace(lowest, highest, INTERPOLATED_TEMPERATURES)
    costs = gaps**2 / variance + 2 * log_temperatures**2
    return float(log_temperatures[costs.argmin()].exp())
