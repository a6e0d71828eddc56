"""One T for all clients, from their summed counts, and each client's adjustment of that T."""

import math
from dataclasses import replace

from torch import Tensor

from fedbeat.federation.message import Message
from fedbeat.noise.transition import agreement_rate, estimate_transition, shift_diagonal_odds

MAX_SHARPNESS = 3.0
# However much is memorised, a label stays this many times as likely to name its own class as to
# name a typical other one. With few classes, the labels would otherwise soon count for nothing.
MIN_DIAGONAL_RATIO = math.e
# A share is measured as if so many more samples had come out as expected.
PRIOR_SAMPLES = 10


def transition_message(counts: Tensor, gap: float = 0.0) -> Message:
    """Return the T of all clients' `confusion_counts`, with what a client needs to adjust it."""
    message = Message.of_groups(table={"values": estimate_transition(counts)})
    return replace(message, scalars={"gap": gap, "agreement": agreement_rate(counts)})


def client_transition(message: Message, own_agreement: float | None, samples: int) -> Tensor:
    """Return T, [C, C], with its diagonal lowered by the gap and moved by the client's agreement.

    Args:
        message: The `transition_message`.
        own_agreement: The `agreement_rate` of the client's last counts, if it has any.
        samples: The number of samples in those counts.
    """
    shared = message.group("table")["values"].cpu()
    transition = shift_diagonal_odds(shared, -message.scalars["gap"], MIN_DIAGONAL_RATIO)
    if own_agreement is None:
        return transition
    shift = log_odds_ratio(own_agreement, samples, message.scalars["agreement"])
    return shift_diagonal_odds(transition, shift)


def log_odds_ratio(measured: float, samples: float, expected: float) -> float:
    """Return the log-odds of a share that was measured on so many samples, less those expected."""
    smoothed = (measured * samples + expected * PRIOR_SAMPLES) / (samples + PRIOR_SAMPLES)
    smoothed = min(max(smoothed, 0.01), 0.99)
    expected = min(max(expected, 0.01), 0.99)
    return math.log(smoothed / (1 - smoothed) * (1 - expected) / expected)
