"""A temperature for a finished classifier, fitted on the held-out labels in one exchange."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.methods.stages.averaging import Averaging
from fedbeat.methods.stages.scoring import class_logits, report_own, report_test
from fedbeat.noise.beliefs import Tempered, doubted_columns

log = logging.getLogger(__name__)

TEMPERATURES = 2 ** torch.linspace(-2, 4, 49)
# How far labels went wrong: from not at all, to as far as T says or, with no T, to pure chance.
DOUBTS = torch.linspace(0, 1, 21)
# In nats over all held-out samples: what any doubt must gain.
EVIDENCE = 3.0


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    doubt: float = 1.0


@dataclass(frozen=True)
class Calibrate(Stage[Calibration]):
    """Picks the temperature and the doubt together, as those under which the labels are likeliest.

    So the probabilities are those of the true class, and not of the label that it may be given.
    """

    name: str
    classifier: Averaging = field(compare=False)
    needs_every_client: bool = field(default=False, compare=False, kw_only=True)

    state_type = Calibration

    @property
    def hands_over(self) -> Product:
        return "calibration"

    # On the server

    def round(self, server: Server, state: Calibration) -> Calibration:
        if not server.description.held_out:
            log.warning("No labels are held out, so the probabilities are not calibrated.")
            return state
        message = Message(server.result(self.classifier.name).weights)
        like = {"losses": torch.zeros(len(TEMPERATURES), len(DOUBTS), dtype=torch.float64)}
        losses = server.aggregate(self.try_all, message, like=like).tensors["losses"]
        # The pull towards 1 matters only where a handful of labels are all predicted right.
        losses += TEMPERATURES.log().square()[:, None] / 2 + EVIDENCE * (DOUBTS > 0)
        row, column = divmod(int(losses.argmin()), len(DOUBTS))
        server.log("temperature", temperature := float(TEMPERATURES[row]))
        server.log("doubt", doubt := float(DOUBTS[column]))
        return Calibration(temperature, doubt)

    def evaluate(self, server: Server, state: Calibration) -> None:
        weights, described = server.result(self.classifier.name).weights, server.description
        message = Message(weights, {"temperature": state.temperature})
        server.test(self.test, message)
        if described.held_out or described.client_tests:
            server.aggregate(self.test_own, message)

    def checkpoint(self, server: Server, state: Calibration) -> dict[str, Any]:
        return {"state_dict": {name: torch.tensor(each) for name, each in vars(state).items()}}

    # On a client

    def try_all(self, client: Client, message: Message) -> Message:
        saved = client.load(self.classifier.name) or {}
        samples = client.holdout[:0] if saved.get("outvoted") else client.holdout
        module, labels = client.module(self.classifier.build, message.tensors), samples.labels
        logits = class_logits(client, module, samples)
        if "transition" in saved:
            columns = saved["transition"].T[labels]
        elif "holdout_log_columns" in saved:
            columns = saved["holdout_log_columns"].exp()
        else:
            columns = torch.full_like(logits, 1 / logits.shape[1])
        ends = torch.stack([doubted_columns(columns, labels, doubt) for doubt in (0, 1)])
        losses = []
        for temperature in TEMPERATURES:
            trusting, doubting = ((logits / temperature).softmax(1) * ends).sum(2)
            likelihood = trusting.lerp(doubting, DOUBTS[:, None])
            losses.append(-likelihood.clamp(min=1e-30).log().double().sum(1))
        return Message({"losses": torch.stack(losses)})

    def test(self, client: Client, message: Message) -> None:
        report_test(client, self._tempered(client, message), client.test)

    def test_own(self, client: Client, message: Message) -> None:
        if not (client.load(self.classifier.name) or {}).get("outvoted"):
            report_own(client, self._tempered(client, message))

    def _tempered(self, client: Client, message: Message) -> nn.Module:
        module = client.module(self.classifier.build, message.tensors)
        return Tempered(module, message.scalars["temperature"])
