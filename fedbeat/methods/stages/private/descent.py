"""The private gradient descent that the linear model and the network share.

For classes, it counts T between rounds of steps, and fits a temperature at the end. Any other
target is calibrated at the end by one release of its `bounded_terms`.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.private_server import PrivateServer
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.learners.calibration import (
    PRIVATE_TEMPERATURES,
    choose_private_temperature,
    confidence_gaps,
)
from fedbeat.methods.stages.building import module_checkpoint, supervised_module
from fedbeat.methods.stages.diagnostics import report_shared_transition
from fedbeat.methods.stages.scoring import report_test
from fedbeat.noise.private_counts import (
    CONFIDENCE_BINS,
    count_by_class_and_confidence,
    has_evidence_of_noise,
    shrink_counts,
)
from fedbeat.noise.transition import estimate_transition
from fedbeat.privacy.noise import Bounded, unit_weights
from fedbeat.targets.kinds import target_from_plain, target_to_plain

# Shares of the privacy budget that describing the data has left. The rest is for gradients.
COUNTS_SHARE, TEMPERATURE_SHARE, CALIBRATION_SHARE = 0.05, 0.02, 0.1
MAX_COUNTING_ROUNDS = 5
# A row falls into one cell of each of two tables, so this is the norm of its counts.
COUNTS_NORM = 2**0.5
# The running mean of the weights reaches back over about one in so many of the steps so far.
AVERAGING_DECAY = 6


@dataclass(frozen=True)
class Descended:
    """The server's state.

    Args:
        point: All weights as one vector.
        average: Their running mean, which has less of the noise, and is handed over.
        memory: The optimiser's state, and whatever else a subclass keeps.
        transition: T, or empty while labels are taken as they are.
        temperature: What the logits of `average` are divided by.
        target: The calibrated target in its plain form, unless it is classes.
    """

    point: Tensor
    average: Tensor
    memory: dict[str, Any] = field(default_factory=dict)
    transition: Tensor = field(default_factory=lambda: torch.empty(0))
    temperature: float = 1.0
    target: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Descent(Stage[Descended]):
    """Rounds of a fixed number of steps, so that the cost of each is known from the start.

    Args:
        length: The number of rounds.
        warmup: The rounds before T is first counted.
        correct: Whether to train through T after those.
    """

    name: str
    length: int
    warmup: int
    correct: Literal["always", "never", "given evidence"]

    state_type = Descended
    steps_per_round: ClassVar[int]
    # Whether every step takes all rows, whatever their number, so that the exact bound holds.
    is_full_batch: ClassVar[bool] = False

    @property
    def rounds(self) -> int:
        return self.length

    @abstractmethod
    def model(self, server: Server, state: Descended) -> Message:
        """Return the weights to hand over, with any arguments of their network as scalars."""

    @abstractmethod
    def network_of(self, model: Message) -> Blueprint:
        """Return the network whose weights `model` holds."""

    @abstractmethod
    def step(self, server: PrivateServer, state: Descended, index: int) -> Descended:
        """Move `point` along one noised gradient. Steps are counted from 0."""

    def module_of(self, model: Message, description: Description) -> Blueprint:
        """Return the module that loads the weights of `model`."""
        return supervised_module(description, self.network_of(model))

    # On the server

    def round(self, server: Server, state: Descended) -> Descended:
        server = cast(PrivateServer, server)
        first_step = (server.round - 1) * self.steps_per_round
        for index in range(first_step, first_step + self.steps_per_round):
            state = self.step(server, state, index)
            newest_share = AVERAGING_DECAY / (index + AVERAGING_DECAY)
            state = replace(state, average=state.average.lerp(state.point, newest_share))
        if server.round in self._counting_rounds:
            state = self._count_transition(server, state)
        # T's counts take the model's own errors for wrong labels, so they cannot calibrate it.
        if server.round == self.rounds and not len(state.transition):
            calibrate = (
                self._fit_temperature if server.description.predicts_classes else self._calibrate
            )
            state = calibrate(server, state)
        return state

    def finish(self, server: Server, state: Descended) -> Descended:
        if server.description.predicts_classes:
            model = self.model(server, state)
            server.aggregate(self.hand_over, attach_transition(model, state.transition))
        return state

    def evaluate(self, server: Server, state: Descended) -> None:
        model = self.model(server, state)
        server.test(self.test, Message(model.tensors, {**model.scalars, "target": state.target}))

    def checkpoint(self, server: Server, state: Descended) -> dict[str, Any]:
        model = self.model(server, state)
        checkpoint = module_checkpoint(self.module_of(model, server.description), model.tensors)
        return checkpoint | ({"target": state.target} if state.target else {})

    @property
    def total_steps(self) -> int:
        return self.rounds * self.steps_per_round

    def gradient_share(self, description: Description) -> float:
        """Return the share of the privacy budget that all steps together may spend."""
        last_share = TEMPERATURE_SHARE if description.predicts_classes else CALIBRATION_SHARE
        return 1 - last_share - (COUNTS_SHARE if self._counting_rounds else 0)

    @property
    def _counting_rounds(self) -> Sequence[int]:
        """The rounds after which T is counted, spread evenly over those after the warm-up."""
        if self.correct == "never":
            return ()
        candidates = range(self.warmup, self.rounds)
        stride = math.ceil(len(candidates) / MAX_COUNTING_ROUNDS) or 1
        return candidates[::stride]

    def _count_transition(self, server: PrivateServer, state: Descended) -> Descended:
        """Return the state with a new T, unless T needs evidence of wrong labels and has none."""
        classes = server.description.num_classes
        releases = len(self._counting_rounds)
        noise = server.noise_for(COUNTS_SHARE, releases, is_exact=self.is_full_batch)
        noise_std = server.terms.total_noise(noise) * COUNTS_NORM
        sizes = [classes**2, 2 * CONFIDENCE_BINS]
        totals = server.release(self.count, self.model(server, state), [sum(sizes)], noise)
        by_class, by_confidence = (totals * COUNTS_NORM).split(sizes)
        if (
            self.correct == "always"
            or len(state.transition)
            or has_evidence_of_noise(by_confidence.view(-1, 2), noise_std)
        ):
            counts = shrink_counts(by_class.view(classes, classes), noise_std)
            return replace(state, transition=estimate_transition(counts))
        return state

    def _fit_temperature(self, server: PrivateServer, state: Descended) -> Descended:
        noise = server.noise_for(TEMPERATURE_SHARE, is_exact=self.is_full_batch)
        model = self.model(server, state)
        gap_sums = server.release(self.try_temperatures, model, PRIVATE_TEMPERATURES.shape, noise)
        sampling_variance = server.description.size / (4 * len(PRIVATE_TEMPERATURES))
        variance = server.terms.total_noise(noise) ** 2 + sampling_variance
        temperature = choose_private_temperature(gap_sums, variance)
        server.log("temperature", temperature)
        return replace(state, temperature=temperature)

    def _calibrate(self, server: PrivateServer, state: Descended) -> Descended:
        """Return the state with the target calibrated on the training rows.

        None are held out under ε. The noise keeps the model from fitting them much more closely
        than new rows.
        """
        target = server.description.target
        shape = target.bounded_terms(torch.empty(0, target.width), target.encode([])).shape[1:]
        noise = server.noise_for(CALIBRATION_SHARE, is_exact=self.is_full_batch)
        totals = server.release(self.sum_calibration, self.model(server, state), shape, noise)
        target = target.calibrated_from_noised(totals.double(), server.terms.total_noise(noise))
        return replace(state, target=target_to_plain(target))

    # On a client

    def sum_calibration(self, client: Client, message: Message) -> Bounded:
        """Sum the rows' `bounded_terms`. Their bound is enforced here, whatever the target does."""
        outputs = self._train_outputs(client, message)
        terms = client.description.target.bounded_terms(outputs, client.train.labels)
        terms = terms.double().nan_to_num(0, 0, 0)
        scales = row_weights(client) / terms.norm(dim=1).clamp(min=1)
        return Bounded({"sum": scales @ terms})

    def count(self, client: Client, message: Message) -> Bounded:
        """Count predictions against labels, and agreement by confidence."""
        logits = self._train_outputs(client, message)
        weights = row_weights(client).double()
        counts = count_by_class_and_confidence(logits, client.train.labels, weights)
        return Bounded({"sum": counts / COUNTS_NORM})

    def try_temperatures(self, client: Client, message: Message) -> Bounded:
        """Sum the model's confidence less its hits, at each temperature."""
        gaps = confidence_gaps(self._train_outputs(client, message), client.train.labels)
        gap_sums = gaps.double() @ row_weights(client).double()
        return Bounded({"sum": gap_sums / len(PRIVATE_TEMPERATURES) ** 0.5})

    def hand_over(self, client: Client, message: Message) -> None:
        """Keep T for the audit, and note how often the model agrees with the client's labels."""
        logits = self._train_outputs(client, message)
        labels = client.train.labels
        client.report("train_agreement", (logits.argmax(1) == labels).sum(), len(labels))
        if (transition := read_transition(message, client)) is not None:
            report_shared_transition(client, transition)
            client.save({"transition": transition})

    def test(self, client: Client, message: Message) -> None:
        scalars = dict(message.scalars)
        calibrated = scalars.pop("target")
        module = self._load(client, Message(message.tensors, scalars))
        target = target_from_plain(calibrated) if calibrated else None
        report_test(client, module, client.test, client.round >= self.rounds, target)

    def _load(self, client: Client, model: Message) -> nn.Module:
        return client.module(self.module_of(model, client.description), model.weights)

    def _train_outputs(self, client: Client, model: Message) -> Tensor:
        """Return the model's outputs for all of a client's training rows, [N, W]."""
        outputs = client.predict(self._load(client, model), client.train)
        return outputs.view(len(outputs), client.description.target.width)


def row_weights(client: Client) -> Tensor:
    """Return the weight of each training row, [N], such that each protected unit weighs 1."""
    return client.cached("row weights", lambda: unit_weights(client.units))


def attach_transition(message: Message, transition: Tensor) -> Message:
    """Return the message with T added. It is empty while there is none."""
    table = Message.of_groups(table={"values": transition}).tensors
    return replace(message, tensors={**message.tensors, **table})


def read_transition(message: Message, client: Client) -> Tensor | None:
    """Return the T, [C, C], that `attach_transition` added, or None if there is none yet."""
    values = message.group("table")["values"].cpu()
    classes = client.description.num_classes
    return values.view(classes, classes) if len(values) else None
