"""What a private linear model and a private network share: steps, T and a temperature."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.private_server import PrivateServer
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.blending import MIN_NOISE_RATE
from fedbeat.methods.stages.building import module_checkpoint
from fedbeat.methods.stages.diagnostics import report_table
from fedbeat.methods.stages.scoring import report_test
from fedbeat.modules.joint_classifier import transition_of
from fedbeat.noise.beliefs import even_transition
from fedbeat.privacy.noise import Bounded, portions

# Shares of the budget that the description has left. The rest is for gradients.
COUNTS_SHARE, TEMPERATURE_SHARE = 0.05, 0.02
COUNTINGS = 5
TEMPERATURES = 2 ** torch.linspace(-2, 2, 9)
# Labels are taken for noisy if the surest fifth of the samples disagree with this many of them.
SUREST, DISPUTED = 0.2, 0.15
CONFIDENCE_BINS = 20


@dataclass(frozen=True)
class Descended:
    """The server's state.

    Args:
        point: All weights as one vector.
        average: Their running mean, which has less of the noise, and is handed over.
        memory: The optimiser's, and what else a subclass keeps.
        transition: T, or empty while labels are taken as they are.
        temperature: What the logits of `average` are divided by.
    """

    point: Tensor
    average: Tensor
    memory: dict[str, Any] = field(default_factory=dict)
    transition: Tensor = field(default_factory=lambda: torch.empty(0))
    temperature: float = 1.0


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
    steps_a_round: ClassVar[int]

    @property
    def rounds(self) -> int:
        return self.length

    @abstractmethod
    def model(self, server: Server, state: Descended) -> Message:
        """The weights to hand over, for `module_of`."""

    @abstractmethod
    def module_of(self, model: Message) -> Blueprint: ...

    @abstractmethod
    def step(self, server: PrivateServer, state: Descended, number: int) -> Descended:
        """Move `point` by one release. Steps are counted from 0."""

    @abstractmethod
    def logits(self, client: Client, model: Message) -> Tensor:
        """For all of a client's training samples."""

    # On the server

    def round(self, server: Server, state: Descended) -> Descended:
        server, first = cast(PrivateServer, server), (server.round - 1) * self.steps_a_round
        for number in range(first, first + self.steps_a_round):
            state = self.step(server, state, number)
            state = replace(state, average=state.average.lerp(state.point, 6 / (number + 6)))
        if server.round in self._countings:
            state = self._counted(server, state)
        # T's counts take the model's own errors for wrong labels, so they cannot calibrate it.
        is_due = server.round == self.rounds and not len(state.transition)
        return self._calibrated(server, state) if is_due else state

    def finish(self, server: Server, state: Descended) -> Descended:
        model = self.model(server, state)
        server.aggregate(self.hand_over, self.with_transition(model, state))
        return state

    def evaluate(self, server: Server, state: Descended) -> None:
        server.test(self.test, self.model(server, state))

    def checkpoint(self, server: Server, state: Descended) -> dict[str, Any]:
        model = self.model(server, state)
        return module_checkpoint(self.module_of(model), model.tensors)

    @property
    def gradient_share(self) -> float:
        return 1 - TEMPERATURE_SHARE - COUNTS_SHARE * bool(self._countings)

    @staticmethod
    def with_transition(message: Message, state: Descended) -> Message:
        table = Message.of_groups(table={"values": state.transition}).tensors
        return replace(message, tensors={**message.tensors, **table})

    @property
    def _countings(self) -> Sequence[int]:
        """The rounds after which T is counted."""
        later = range(self.warmup, self.rounds * (self.correct != "never"))
        return later[:: math.ceil(len(later) / COUNTINGS) or 1]

    def _counted(self, server: PrivateServer, state: Descended) -> Descended:
        classes = server.description.num_classes
        noise = server.noise_for(COUNTS_SHARE, len(self._countings))
        model, shape = self.model(server, state), [classes**2 + 2 * CONFIDENCE_BINS]
        total = server.release(self.count, model, shape, noise) * 2**0.5
        counts, by_confidence = total[: classes**2].view(classes, -1), total[classes**2 :]
        error = server.terms.total_noise(noise) * 2**0.5
        is_noisy = len(state.transition) or _is_evident(by_confidence.view(-1, 2), error)
        if not (is_noisy or self.correct == "always"):
            return state
        return replace(state, transition=transition_of(_shrunk(counts, error)))

    def _calibrated(self, server: PrivateServer, state: Descended) -> Descended:
        """With the temperature at which the model agrees with the labels as often as it expects."""
        noise, size = server.noise_for(TEMPERATURE_SHARE), server.description.size
        gaps = server.release(
            self.try_temperatures, self.model(server, state), TEMPERATURES.shape, noise
        )
        fine = nn.functional.interpolate(gaps[None, None], 65, mode="linear", align_corners=True)
        logs = torch.linspace(TEMPERATURES[0].log(), TEMPERATURES[-1].log(), 65)
        variance = server.terms.total_noise(noise) ** 2 + size / (4 * len(TEMPERATURES))
        temperature = float(logs[(fine[0, 0] ** 2 / variance + 2 * logs**2).argmin()].exp())
        server.log("temperature", temperature)
        return replace(state, temperature=temperature)

    # On a client

    def count(self, client: Client, message: Message) -> Bounded:
        """Predictions against labels, and agreement by confidence. A row is in one cell of each."""
        labels, classes = client.train.labels, client.description.num_classes
        beliefs = self.logits(client, message).softmax(1).nan_to_num()
        confidence, predicted = beliefs.max(1)
        bins = (confidence * CONFIDENCE_BINS).long().clamp(0, CONFIDENCE_BINS - 1)
        cells = [predicted * classes + labels, classes**2 + 2 * bins + (predicted == labels)]
        own, size = portions(client.units).double(), classes**2 + 2 * CONFIDENCE_BINS
        return Bounded({"sum": torch.cat(cells).bincount(own.repeat(2), size) / 2**0.5})

    def try_temperatures(self, client: Client, message: Message) -> Bounded:
        """For each, the expected agreement less the real one."""
        logits = self.logits(client, message)
        confidence = (logits / TEMPERATURES[:, None, None]).softmax(2).amax(2)
        gaps = confidence - (logits.argmax(1) == client.train.labels).float()
        total = gaps.nan_to_num().clamp(-1, 1).double() @ portions(client.units).double()
        return Bounded({"sum": total / len(TEMPERATURES) ** 0.5})

    def hand_over(self, client: Client, message: Message) -> None:
        """Each client keeps T to audit its labels by, and notes how the model does on them."""
        logits, labels = self.logits(client, message), client.train.labels
        client.report("train_agreement", (logits.argmax(1) == labels).sum(), len(labels))
        if (transition := transition_in(message, client)) is not None:
            report_table(client, transition)
        least = even_transition(logits.shape[1], MIN_NOISE_RATE)
        client.save({"transition": least if transition is None else transition})

    def test(self, client: Client, message: Message) -> None:
        module = client.module(self.module_of(message), message.weights)
        report_test(client, module, client.test, with_ranking=client.round >= self.rounds)


def transition_in(message: Message, client: Client) -> Tensor | None:
    values, classes = message.group("table")["values"].cpu(), client.description.num_classes
    return values.view(classes, classes) if len(values) else None


def _is_evident(counts: Tensor, error: float) -> bool:
    """From [confidence, disagrees or agrees]: whether even the surest samples are disputed."""
    from_top = counts.flip(0).cumsum(0)
    bins = int(
        (from_top.sum(1) < SUREST * counts.sum()).cumprod(0).sum().clamp(max=len(counts) - 1)
    )
    disputed, agreed = from_top[bins].tolist()
    return disputed - 2 * error * (bins + 1) ** 0.5 > DISPUTED * (disputed + agreed)


def _shrunk(counts: Tensor, error: float) -> Tensor:
    """Each row's wrong labels are pulled towards an even spread, as far as noise explains them."""
    is_wrong = ~torch.eye(len(counts), dtype=torch.bool)
    wrong = counts[is_wrong].view(len(counts), -1)
    even = wrong.mean(1, keepdim=True)
    trust = (1 - error**2 / (wrong - even).square().clamp(min=1e-9)).clamp(min=0)
    return counts.masked_scatter(is_wrong, even + trust * (wrong - even)).clamp(min=0)
