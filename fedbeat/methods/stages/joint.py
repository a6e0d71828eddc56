"""Training through T, while the same steps count predictions against labels for the next T."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.data.source import listed
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.diagnostics import report_table
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.modules.joint_classifier import (
    JointClassifier,
    transition_of,
    with_odds,
)

log = logging.getLogger(__name__)

MOST_SHARPNESS = 3.0
# However much is memorised, a label stays this many times as likely to name its own class as to
# name a typical other one. With few classes, the labels would otherwise soon count for nothing.
LEAST_LEAD = math.e
LEAST_WORTH = 0.01
# A share is measured as if so many more samples had come out as expected.
PRIOR_SAMPLES = 10
# A class has vanished if it is predicted less than this often for each time that it is the label.
VANISHED = 0.1


@dataclass(frozen=True, kw_only=True)
class Counted(GlobalModel):
    """Also the counts behind T, and the memorising: a gap in log-odds, of 0 or more."""

    counts: Tensor
    gap: float


@dataclass(frozen=True, kw_only=True)
class Joint(Averaging):
    by_client: bool
    caution: float
    annealing: float

    state_type = Counted

    # On the server

    def start(self, server: Server) -> Counted:
        weights, counts = super().start(server).weights, server.result("balance").counts
        return self._judged(server, weights, counts, self.holdout_score(server, weights))

    def round(self, server: Server, state: Any) -> Counted:
        clients, like = server.choose(self.plan.participation), {"counts": state.counts}
        new, totals = self.aggregate(server, state, clients, _briefing(state), like, ["worth"])
        # Earlier rounds stand in for the clients that sat this one out.
        unseen = 1 - totals.scalars["count"] / server.description.size
        counts = totals.tensors["counts"] + unseen * state.counts.cpu()
        return self._judged(server, new.weights, counts, totals.scalars["holdout_score"])

    def finish(self, server: Server, state: Any) -> Counted:
        server.aggregate(self.hand_over, _briefing(state))
        counts, names = state.counts.cpu(), server.description.classes
        vanished = counts.sum(1) < VANISHED * counts.sum(0)
        disputed = ~vanished & (counts.diagonal() < counts.amax(1))
        for metric, flags, finding in (
            ("vanished_classes", vanished, "are hardly ever predicted"),
            ("disputed_classes", disputed, "carry another label more often than their own"),
        ):
            server.log(metric, count := int(flags.sum()))
            if count:
                log.warning(
                    "JointTransition may have failed: the classes %s %s. Check their labels, and "
                    "compare with --method GCE.",
                    listed((repr(names[index]) for index in flags.nonzero()[:, 0]), count),
                    finding,
                )
        return state

    def _judged(
        self, server: Server, weights: Any, counts: Tensor, held_out: float | None
    ) -> Counted:
        trained, gap = _agreement(counts), 0.0
        if held_out is not None and self.caution:
            scored = server.description.held_out * self._scoring_share(server)
            gap = max(0, -_odds_against(held_out, scored, trained))
        server.log("trained_agreement", trained)
        server.log("memorising", gap)
        return Counted(weights, counts=counts, gap=gap)

    # On a client

    def train(self, client: Client, message: Message) -> Message:
        if is_outvoted(
            client, "balance"
        ):  # Its samples count as seen, so that no earlier round stands in.
            nothing = {"counts": torch.zeros_like(message.group("table")["values"])}
            return Message(message.weights | nothing, {"count": len(client.train), "worth": 0})
        module = cast(JointClassifier, client.module(self.build, message.weights))
        module.transition = self._own_transition(client, message).to(
            next(module.parameters()).device
        )
        module.sharpness = self._sharpness(client.round, message.scalars["gap"])
        module.to_count = len(client.train)  # One pass. Later ones have seen these very labels.
        marks = [trusted] if (trusted := client.trusted).any() else []
        client.fit(module, client.train.with_targets(client.train.labels, *marks), self.plan)
        counts, worth = cast(Tensor, module.counts), 1.0
        if self.by_client:
            client.save({"agreement": _agreement(counts)})
            # A client whose labels are near chance has little to teach, however large its steps.
            worth = max(_agreement(counts) - 1 / len(counts), LEAST_WORTH)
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
        """Each client keeps its own T, to audit its labels by."""
        transition = self._own_transition(client, message)
        client.save({"transition": transition, "outvoted": is_outvoted(client, "balance")})
        report_table(client, transition)

    def _sharpness(self, round: int, gap: float) -> float:
        """β rises with the rounds: taking sides early would lock in a weak classifier's errors."""
        progress = self.plan.progress(round)
        return min(1 + self.annealing * progress + self.caution * gap, MOST_SHARPNESS)

    def _own_transition(self, client: Client, message: Message) -> Tensor:
        """The common T, less sure of labels by the memorising, and by the client's own record."""
        common, scalars = message.group("table")["values"].cpu(), message.scalars
        transition = with_odds(common, -scalars["gap"], LEAST_LEAD)
        if own := client.load():
            shift = _odds_against(own["agreement"], len(client.train), scalars["agreement"])
            return with_odds(transition, shift)
        return transition


def _odds_against(measured: float, count: float, expected: float) -> float:
    """By how much the log-odds of a share, measured on so many samples, exceed those expected."""
    shrunk = (measured * count + expected * PRIOR_SAMPLES) / (count + PRIOR_SAMPLES)
    ours, theirs = (min(max(each, 0.01), 0.99) for each in (shrunk, expected))
    return math.log(ours / (1 - ours) * (1 - theirs) / theirs)


def _agreement(counts: Tensor) -> float:
    return float(counts.trace() / counts.sum().clamp(min=1e-6))


def _briefing(state: Counted) -> Message:
    message = Message.of_groups(table={"values": transition_of(state.counts)})
    return replace(message, scalars={"gap": state.gap, "agreement": _agreement(state.counts)})
