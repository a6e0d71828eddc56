"""Training through T, while the same steps count predictions against labels for the next T.

In round r of R, the sharpness of `sharpened_loss` is β = min(1 + annealing · (r − 1)/R + caution ·
gap, 3). `shared_transition.py` gives each client's T.

Alternatives were tried on one or two tuning seeds. An entropy penalty or a fixed β above 1 lets
classes vanish, and a penalty towards equal class shares ruins a rare class. A T that depends on x
does worse than the table. Counting posteriors, faster annealing, anchoring to earlier predictions
and GCE's power each help on some data and hurt on other. Averaging T over rounds, weighting counts
by confidence, mixup and weight decay give little.
"""

import logging
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.listing import format_list
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.diagnostics import report_shared_transition
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.methods.stages.shared_transition import (
    MAX_SHARPNESS,
    client_transition,
    log_odds_ratio,
    transition_message,
)
from fedbeat.modules.joint_classifier import JointClassifier
from fedbeat.noise.transition import agreement_rate
from fedbeat.notices import Serious

log = logging.getLogger(__name__)

# The least factor on a client's weight in the average, which is sent as `worth`.
MIN_CLIENT_WORTH = 0.01
# A class has vanished if it is predicted less than this often for each time that it is the label.
VANISHED_RATIO = 0.1


@dataclass(frozen=True, kw_only=True)
class Counted(GlobalModel):
    """The weights, with what T follows from.

    Args:
        counts: The `confusion_counts` of all clients, [C, C].
        gap: The `memorising_gap`.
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
        message = transition_message(state.counts, state.gap)
        like = {"counts": state.counts}
        averaged, totals = self.aggregate(server, state, clients, message, like, ["worth"])
        # Earlier rounds stand in for the clients that sat this one out.
        unseen_share = 1 - totals.scalars["count"] / server.description.size
        counts = totals.tensors["counts"] + unseen_share * state.counts.cpu()
        return self._measure_gap(server, averaged.weights, counts, totals.scalars["holdout_score"])

    def finish(self, server: Server, state: Any) -> Counted:
        server.aggregate(self.hand_over, transition_message(state.counts, state.gap))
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
            gap = memorising_gap(trained_agreement, holdout_agreement, scored_samples)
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

    def test_locally(self, client: Client, message: Message) -> None:
        if not is_outvoted(client, "balance"):
            super().test_locally(client, message)

    def hand_over(self, client: Client, message: Message) -> None:
        """Keep the client's T for the audit."""
        transition = _client_transition(client, message)
        client.save({"transition": transition, "outvoted": is_outvoted(client, "balance")})
        report_shared_transition(client, transition)

    def _sharpness(self, round: int, gap: float) -> float:
        """Return β. It starts low: taking sides early would lock in a weak classifier's errors."""
        progress = self.plan.progress(round)
        return min(1 + self.annealing * progress + self.caution * gap, MAX_SHARPNESS)


def memorising_gap(trained_agreement: float, holdout_agreement: float, held_out: float) -> float:
    """Return by how much the log-odds of agreeing with a trained label exceed a held-out label's.

    The gap is 0 or more. `held_out` is the number of the held-out labels that were scored.
    """
    return max(0, -log_odds_ratio(holdout_agreement, held_out, trained_agreement))


def _client_transition(client: Client, message: Message) -> Tensor:
    return client_transition(message, (client.load() or {}).get("agreement"), len(client.train))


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
                Serious(
                    "JointTransition may have failed: the classes %s %s. Check their labels, and "
                    "compare with --method GCE."
                ),
                format_list(names),
                finding,
            )
