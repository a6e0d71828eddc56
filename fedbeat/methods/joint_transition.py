"""JointTransition: the classifier and T are estimated in turns, T from counts alone.

warmup   Average classifiers trained on the noisy labels.
balance  Where two labels are about equally likely, settle it so that no class goes empty.
joint    Train through T. The same steps count predictions against labels, for the next T.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.source import listed
from fedbeat.errors import require_between
from fedbeat.federation.aggregation.merging import weights_of
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.diagnostics import report_table
from fedbeat.modules.joint_classifier import (
    JointClassifier,
    label_counts,
    transition_of,
    with_odds,
)
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.settings import plain

log = logging.getLogger(__name__)

BALANCE_STEPS, BALANCE_TOLERANCE = 20, 0.01
# Shares are taken at this inverse temperature: nearly by the top class, but smoothly.
BALANCE_SHARPNESS = 4.0
MOST_SHARPNESS = 3.0
# However much is memorised, a label stays this many times as likely to name its own class as to
# name a typical other one. With few classes, the labels would otherwise soon count for nothing.
LEAST_LEAD = math.e
LEAST_WORTH = 0.01
# A share is measured as if so many more samples had come out as expected.
PRIOR_SAMPLES = 10
# A class has vanished if it is predicted less than this often for each time that it is the label.
VANISHED = 0.1


@dataclass(frozen=True)
class JointTransition(Method):
    """Learns the classifier and how labels go wrong together. It needs no noise rate.

    Args:
        warmup: The training of the first classifier, on the noisy labels.
        joint: The training through T.
        tilt: How far `balance` may raise or lower a class's logit. 0 turns it off.
        by_client: Give each client its own odds that a label is right, and weigh its update by
            how far its labels beat chance.
        caution: How strongly to resist memorising, which shows as a gap between the agreement
            with trained and with held-out labels. 0 turns it off.
        annealing: By how much the sharpness β rises over the joint rounds, so that samples which
            lie between two classes come to take a side. 0 turns it off.
    """

    warmup: Plan = Plan(rounds=6, epochs=None, optimizer="Adam", lr=0.001)
    joint: Plan = Plan(rounds=20, epochs=None, optimizer="Adam", lr=0.002, schedule="cosine")
    tilt: float = 1.0
    by_client: bool = True
    caution: float = 2.0
    annealing: float = 1.0

    def __post_init__(self) -> None:
        require_between("method.tilt", self.tilt, 0, 10)
        require_between("method.caution", self.caution, 0, 10)
        require_between("method.annealing", self.annealing, 0, 10)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        noisy, joint = (Blueprint(m, network=network) for m in (NoisyClassifier, JointClassifier))
        return [
            Averaging("warmup", self.warmup, noisy),
            Balance("balance", noisy, self.tilt),
            Joint(
                "joint",
                self.joint,
                joint,
                after="warmup",
                by_client=self.by_client,
                caution=self.caution,
                annealing=self.annealing,
            ),
        ]


@dataclass(frozen=True)
class Balanced:
    counts: Tensor = field(default_factory=lambda: torch.empty(0))


@dataclass(frozen=True)
class Balance(Stage[Balanced]):
    """Sinkhorn's iteration over all clients, for a bias that evens out the classes' shares.

    The bias is bounded, so it moves only samples that are near a tie. It shapes the first counts,
    and nothing else: the classes need not be of one size.
    """

    name: str
    module: Blueprint
    tilt: float

    state_type = Balanced

    def round(self, server: Server, state: Balanced) -> Balanced:
        classes, weights = server.description.num_classes, server.result("warmup").weights
        clients = list(server.exchange(self.score, Message(weights), server.choose(), {}))
        bias = torch.zeros(classes)
        for _ in range(BALANCE_STEPS):
            shares = _total(server, self.share, bias, clients, torch.zeros(classes))
            excess = (classes * shares / shares.sum().clamp(min=1e-6) + 1e-6).log()
            before, bias = bias, bias - excess / BALANCE_SHARPNESS
            bias = (bias - bias.median()).clamp(-self.tilt, self.tilt)
            if (bias - before).abs().max() < BALANCE_TOLERANCE:
                break
        return Balanced(_total(server, self.count, bias, clients, torch.zeros(classes, classes)))

    def checkpoint(self, server: Server, state: Balanced) -> dict[str, Any]:
        weights = server.result("warmup").weights
        return {"state_dict": weights, "hyper_parameters": plain(self.module.init_args)}

    def score(self, client: Client, message: Message) -> None:
        module = client.module(self.module, message.tensors)
        client.save({"logits": client.predict(module, client.train)})

    def share(self, client: Client, message: Message) -> Message:
        beliefs = (BALANCE_SHARPNESS * self._tilted(client, message)).softmax(1)
        return Message({"counts": beliefs.sum(0)})

    def count(self, client: Client, message: Message) -> Message:
        return Message({"counts": label_counts(self._tilted(client, message), client.train.labels)})

    def _tilted(self, client: Client, message: Message) -> Tensor:
        return cast(dict[str, Tensor], client.load())["logits"] + message.tensors["bias"].cpu()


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
        return self._judged(server, super().start(server).weights, server.result("balance").counts)

    def round(self, server: Server, state: Any) -> Counted:
        message, clients = _briefing(state), server.choose(self.plan.participation)
        mean, counts, seen = server.merger(), torch.zeros_like(state.counts, device="cpu"), 0
        for client, reply in server.stream(
            self.train, message, clients, message.tensors, ["count"]
        ):
            own = _plausible(reply.group("table")["values"], server.description.sizes[client])
            # A client whose labels are near chance has little to teach, however large its steps.
            worth = max(_agreement(own) - 1 / len(own), LEAST_WORTH) if self.by_client else 1
            weights = server.clipped(reply.group("weights"), state.weights)
            mean.add(weights, worth * reply.scalars["count"])
            counts, seen = counts + own, seen + reply.scalars["count"]
        # Earlier rounds stand in for the clients that sat this one out.
        unseen = 1 - seen / sum(server.description.sizes.values())
        counts += unseen * state.counts.cpu()
        return self._judged(server, mean.mean() if mean.total else state.weights, counts)

    def finish(self, server: Server, state: Any) -> Counted:
        server.exchange(self.hand_over, _briefing(replace(state, weights={})), like={})
        counts, names = state.counts.cpu(), server.description.classes
        vanished = counts.sum(1) < VANISHED * counts.sum(0)
        disputed = ~vanished & (counts.diagonal() < counts.amax(1))
        for figure, flags, finding in (
            ("vanished_classes", vanished, "are hardly ever predicted"),
            ("disputed_classes", disputed, "carry another label more often than their own"),
        ):
            server.log(figure, count := int(flags.sum()))
            if count:
                log.warning(
                    "JointTransition may have failed: the classes %s %s. Check their labels, and "
                    "compare with --method GCE.",
                    listed((repr(names[index]) for index in flags.nonzero()[:, 0]), count),
                    finding,
                )
        return state

    def _judged(self, server: Server, weights: Any, counts: Tensor) -> Counted:
        trained = _agreement(counts)
        held_out, gap = self.holdout_score(server, weights), 0.0
        if held_out is not None and self.caution:
            gap = max(0, -_odds_against(held_out, server.description.held_out, trained))
        server.log("trained_agreement", trained)
        server.log("memorising", gap)
        return Counted(weights, counts=counts, gap=gap)

    # On a client

    def train(self, client: Client, message: Message) -> Message:
        module = cast(JointClassifier, client.module(self.build, message.group("weights")))
        module.transition = self._own_transition(client, message).to(
            next(module.parameters()).device
        )
        module.sharpness = self._sharpness(client.round, message.scalars["gap"])
        module.to_count = len(client.train)  # One pass. Later ones have seen these very labels.
        client.fit(module, client.train, self.plan)
        counts = cast(Tensor, module.counts)
        if self.by_client:
            client.save({"agreement": _agreement(counts)})
        reply = Message.of_groups(weights=weights_of(module), table={"values": counts})
        return replace(reply, scalars={"count": len(client.train)})

    def hand_over(self, client: Client, message: Message) -> None:
        """Each client keeps its own T, to audit its labels by."""
        transition = self._own_transition(client, message)
        client.save({"transition": transition})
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
    message = Message.of_groups(
        weights=state.weights, table={"values": transition_of(state.counts)}
    )
    return replace(message, scalars={"gap": state.gap, "agreement": _agreement(state.counts)})


def _total(server: Server, task: Any, bias: Tensor, clients: list[str], total: Tensor) -> Tensor:
    for client, reply in server.stream(task, Message({"bias": bias}), clients, {"counts": total}):
        total += _plausible(reply.tensors["counts"], server.description.sizes[client])
    return total


def _plausible(counts: Tensor, size: int) -> Tensor:
    """No client's counts weigh more than its samples."""
    counts = counts.cpu().clamp(min=0)
    return counts * (size / counts.sum().clamp(min=size))
