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
from fedbeat.learners.calibration import (
    DOUBTS,
    TEMPERATURES,
    calibration_losses,
    calibration_losses_on_beliefs,
    choose_temperature_and_doubt,
)
from fedbeat.methods.stages.averaging import Averaging
from fedbeat.methods.stages.checks.rows import load_beliefs
from fedbeat.methods.stages.scoring import class_logits, report_client_scores, report_test
from fedbeat.networks.tempered import Tempered
from fedbeat.noise.saved_state import CHECKS, saved_log_columns

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """The divisor of the logits, and how far labels go wrong: see `learners/calibration.py`."""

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
        message = self.classifier.classifier(server)
        like = {"losses": torch.zeros(len(TEMPERATURES), len(DOUBTS), dtype=torch.float64)}
        losses = server.aggregate(self.score_candidates, message, like=like).tensors["losses"]
        temperature, doubt = choose_temperature_and_doubt(losses)
        server.log("temperature", temperature)
        server.log("doubt", doubt)
        return Calibration(temperature, doubt)

    def evaluate(self, server: Server, state: Calibration) -> None:
        weights = server.result(self.classifier.name).weights
        message = Message(weights, {"temperature": state.temperature})
        server.test(self.test, message)
        if server.description.held_out or server.description.client_tests:
            server.aggregate(self.test_locally, message)

    def checkpoint(self, server: Server, state: Calibration) -> dict[str, Any]:
        return {"state_dict": {name: torch.tensor(value) for name, value in vars(state).items()}}

    # On a client

    def score_candidates(self, client: Client, message: Message) -> Message:
        """Score the held-out labels at each temperature and doubt."""
        saved = self._saved(client)
        samples = client.holdout[:0] if saved.get("outvoted") else client.holdout
        module = self.classifier.load_classifier(client, message)
        logits = class_logits(client, module, samples)
        if "beliefs" in saved:
            beliefs = load_beliefs(client)[len(client.train) :][: len(samples)]
            return Message({"losses": calibration_losses_on_beliefs(logits, beliefs)})
        classes, holdout_rows = logits.shape[1], slice(len(client.train), None)
        log_columns = saved_log_columns(saved, samples.labels, classes, holdout_rows)
        # With no T, a doubt of 1 means labels that are drawn by chance.
        columns = torch.full_like(logits, 1 / classes) if log_columns is None else log_columns.exp()
        return Message({"losses": calibration_losses(logits, samples.labels, columns)})

    def test(self, client: Client, message: Message) -> None:
        report_test(client, self._load_tempered(client, message), client.test)

    def test_locally(self, client: Client, message: Message) -> None:
        if not self._saved(client).get("outvoted"):
            report_client_scores(client, self._load_tempered(client, message))

    def _saved(self, client: Client) -> dict[str, Any]:
        """Return what the client knows of its labels: from any checks, or else from training."""
        return client.load(CHECKS) or client.load(self.classifier.name) or {}

    def _load_tempered(self, client: Client, message: Message) -> nn.Module:
        module = self.classifier.load_classifier(client, message)
        return Tempered(module, message.scalars["temperature"])
