"""Training through T, while the same steps count predictions against labels for the next T."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.data.source import format_list
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.diagnostics import report_shared_transition
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.modules.joint_classifier import JointClassifier
from fedbeat.noise.transition import agreement_rate, estimate_transition, shift_diagonal_odds

log = logging.getLogger(__name__)

MAX_SHARPNESS = 3.0
# However much is memorised, a label stays this many times as likely to name its own class as to
# name a typical other one. With few classes, the labels would otherwise soon count for nothing.
MIN_DIAGONAL_RATIO = math.e
# The least factor on a client's weight in the average, which is sent as `worth`.
MIN_CLIENT_WORTH = 0.01
# A share is measured as if so many more samples had come out as expected.
PRIOR_SAMPLES = 10
# A class has vanished if it is predicted less than this often for each time that it is the label.
VANISHED_RATIO = 0.1


@dataclass(frozen=True, kw_only=True)
class Counted(GlobalModel):
    """The weights, with what T follows from.

    Args:
        counts: The `label_counts` of all clients, [C, C].
        gap: How much is memorised: by how much the log-odds of agreeing with a trained label
            exceed those of agreeing with a held-out label. It is 0 or more.
    """

    counts: Tensor
    gap: float


@dataclass(frozen=True, kw_only=True)
class Joint(Averaging):
    """Averages `JointClassifier`s, and sums their counts. `JointTransition` explains the fields."""

    by_client: bool
    caution: float
    annealing: float

    state_type = Counted

    # On the server

    def start(self, server: Server) -> Counted:
        weights = super().start(server).weights
        counts = server.result("balance").counts
        return self._measure_gap(server, weights, counts, self.holdout_score(server, weights))

    def round(self, server: Server, state: Any) -> Counted:
        clients = server.choose(self.plan.participation)
        message = _transition_message(state)
        like = {"counts": state.counts}
        averaged, totals = self.aggregate(server, state, clients, message, like, ["worth"])
        # Earlier rounds stand in for the clients that sat this one out.
        unseen_share = 1 - totals.scalars["count"] / server.description.size
        counts = totals.tensors["counts"] + unseen_share * state.counts.cpu()
        return self._measure_gap(server, averaged.weights, counts, totals.scalars["holdout_score"])

    def finish(self, server: Server, state: Any) -> Counted:
        server.aggregate(self.hand_over, _transition_message(state))
        _warn_of_failed_classes(server, state.counts.cpu())
        return state

    def _measure_gap(
        self, server: Server, weights: Tensors, counts: Tensor, holdout_agreement: float | None
    ) -> Counted:
        """Return the new state, with the gap between trained and held-out labels."""
        trained_agreement = agreement_rate(counts)
        gap = 0.0
        if holdout_agreement is not None and self.caution:
            scored_samples = server.description.held_out * self._scoring_share(server)
            gap = max(0, -_log_odds_ratio(holdout_agreement, scored_samples, trained_agreement))
        server.log("trained_agreement", trained_agreement)
        server.log("memorising", gap)
        return Counted(weights, counts=counts, gap=gap)

    # On a client

    def train(self, client: Client, message: Message) -> Message:
        if is_outvoted(client, "balance"):
            # Its samples count as seen, so that no earlier round stands in for them.
            no_counts = {"counts": torch.zeros_like(message.group("table")["values"])}
            return Message(message.weights | no_counts, {"count": len(client.train), "worth": 0})

        module = cast(JointClassifier, client.module(self.build, message.weights))
        device = next(module.parameters()).device
        module.transition = _client_transition(client, message).to(device)
        module.sharpness = self._sharpness(client.round, message.scalars["gap"])
        # Only the first pass is counted. Later passes have trained on these very labels.
        module.samples_to_count = len(client.train)
        targets = [client.train.labels]
        if (is_checked := client.trusted).any():
            targets.append(is_checked)
        client.fit(module, client.train.with_targets(*targets), self.plan)

        counts = cast(Tensor, module.counts)
        worth = 1.0
        if self.by_client:
            agreement = agreement_rate(counts)
            client.save({"agreement": agreement})
            # A client whose labels are near chance has little to teach, however large its steps.
            worth = max(agreement - 1 / len(counts), MIN_CLIENT_WORTH)
        scalars = {"count": len(client.train), "worth": worth}
        return Message({**weights_of(module), "counts": counts.float()}, scalars)

    def validate(self, client: Client, message: Message) -> Message:
        if is_outvoted(client, "balance"):
            return Message(scalars={"score": 0, "held_out": 0})
        return super().validate(client, message)

    def test_own(self, client: Client, message: Message) -> None:
        if not is_outvoted(client, "balance"):
            super().test_own(client, message)

    def hand_over(self, client: Client, message: Message) -> None:
        """Keep the client's T for the audit."""
        transition = _client_transition(client, message)
        client.save({"transition": transition, "outvoted": is_outvoted(client, "balance")})
        report_shared_transition(client, transition)

    def _sharpness(self, round: int, gap: float) -> float:
        """Return β. It starts low: taking sides early would lock in a weak classifier's errors."""
        progress = self.plan.progress(round)
        return min(1 + self.annealing * progress + self.caution * gap, MAX_SHARPNESS)


def _transition_message(state: Counted) -> Message:
    """Return the shared T, with the two numbers by which a client adjusts it."""
    message = Message.of_groups(table={"values": estimate_transition(state.counts)})
    return replace(message, scalars={"gap": state.gap, "agreement": agreement_rate(state.counts)})


def _client_transition(client: Client, message: Message) -> Tensor:
    """Return T with its diagonal lowered by the gap, and moved by the client's own agreement."""
    shared = message.group("table")["values"].cpu()
    transition = shift_diagonal_odds(shared, -message.scalars["gap"], MIN_DIAGONAL_RATIO)
    if saved := client.load():
        shift = _log_odds_ratio(saved["agreement"], len(client.train), message.scalars["agreement"])
        return shift_diagonal_odds(transition, shift)
    return transition


def _log_odds_ratio(measured: float, samples: float, expected: float) -> float:
    """Return the log-odds of a share that was measured on so many samples, less those expected."""
    smoothed = (measured * samples + expected * PRIOR_SAMPLES) / (samples + PRIOR_SAMPLES)
    smoothed = min(max(smoothed, 0.01), 0.99)
    expected = min(max(expected, 0.01), 0.99)
    return math.log(smoothed / (1 - smoothed) * (1 - expected) / expected)


def _warn_of_failed_classes(server: Server, counts: Tensor) -> None:
    has_vanished = counts.sum(1) < VANISHED_RATIO * counts.sum(0)
    is_disputed = ~has_vanished & (counts.diagonal() < counts.amax(1))
    for metric, has_failed, finding in (
        ("vanished_classes", has_vanished, "are hardly ever predicted"),
        ("disputed_classes", is_disputed, "carry another label more often than their own"),
    ):
        names = [repr(server.description.classes[index]) for index in has_failed.nonzero()[:, 0]]
        server.log(metric, len(names))
        if names:
            log.warning(
                "JointTransition may have failed: the classes %s %s. Check their labels, and "
                "compare with --method GCE.",
                format_list(names, len(names)),
                finding,
            )
