"""The stage that finishes a target, such as a number's intervals, on rows left out of training."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.federation.stage import Product, Stage
from fedbeat.learners.exact import round_total
from fedbeat.methods.stages.checks.rows import ClassifierStage, labelled_samples
from fedbeat.methods.stages.scoring import report_client_scores, report_out_of_fold, report_test
from fedbeat.targets.kinds import target_from_plain, target_to_plain
from fedbeat.targets.target import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibratedTarget:
    """The finished target, in its plain form."""

    target: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CalibrateTarget(Stage[CalibratedTarget]):
    """Sums the target's `calibration_sums`, and scores the model with the finished target.

    Each client also keeps a version of that target which suits its own rows.

    Args:
        trained: The stage that made the model.
        is_out_of_fold: Whether clients kept `out_of_fold` outputs in that stage. Otherwise the
            held-out rows serve.
    """

    name: str
    trained: ClassifierStage = field(compare=False)
    is_out_of_fold: bool = field(default=False, compare=False)

    state_type = CalibratedTarget
    needs_every_client = True

    @property
    def hands_over(self) -> Product:
        return "calibration"

    # On the server

    def round(self, server: Server, state: CalibratedTarget) -> CalibratedTarget:
        if not (self.is_out_of_fold or server.description.held_out):
            log.warning("No rows are held out, so the predictions are not calibrated.")
        target, check_like = server.description.target, {}
        if server.description.drawn:
            no_labels = target.encode([])
            check_like = target.check_sums(
                no_labels, no_labels, torch.empty(0, dtype=torch.float64)
            )
        model = Message() if self.is_out_of_fold else self.trained.classifier(server)
        target = calibrate_target(server, self.sum_up, model, target, check_like)
        state = CalibratedTarget(target_to_plain(target))
        server.aggregate(self.keep_and_score, self._model_with_target(server, state))
        return state

    def evaluate(self, server: Server, state: CalibratedTarget) -> None:
        server.test(self.test, self._model_with_target(server, state))

    def checkpoint(self, server: Server, state: CalibratedTarget) -> dict[str, Any]:
        return {"state_dict": {}, "target": state.target}

    def _model_with_target(self, server: Server, state: CalibratedTarget) -> Message:
        model = self.trained.classifier(server)
        return Message(model.tensors, {**model.scalars, "target": state.target})

    # On a client

    def sum_up(self, client: Client, message: Message) -> Message:
        sums = self._calibration_sums(client, message)
        return Message(sums | client.check_sums(labelled_samples(client)))

    def keep_and_score(self, client: Client, message: Message) -> None:
        """Keep the client's own target, and score the model by it on the client's unseen rows."""
        target = _sent_target(message).for_client(self._calibration_sums(client, message))
        client.save({"target": target_to_plain(target)})
        report_client_scores(client, self.trained.load_classifier(client, message), target=target)
        if self.is_out_of_fold:
            report_out_of_fold(client, self._out_of_fold(client), target)

    def test(self, client: Client, message: Message) -> None:
        module = self.trained.load_classifier(client, message)
        report_test(client, module, client.test, target=_sent_target(message))

    def _out_of_fold(self, client: Client) -> Tensor:
        saved = client.load(self.trained.name)
        assert saved is not None
        return saved["out_of_fold"]

    def _calibration_sums(self, client: Client, message: Message) -> dict[str, Tensor]:
        if self.is_out_of_fold:
            outputs, labels = self._out_of_fold(client), client.train.labels
        else:
            module = self.trained.load_classifier(client, message)
            outputs, labels = client.predict(module, client.holdout), client.holdout.labels
        return _sent_target(message).calibration_sums(outputs, labels)


def calibrate_target(
    server: Server, task: Task, model: Message, target: Target, also_like: Tensors | None = None
) -> Target:
    """Return the target after all its passes of calibration, one exchange each.

    Args:
        task: Returns the `calibration_sums` of the target that is sent along with `model`.
        also_like: The shapes of any further sums that the task returns.
    """
    for _ in range(target.calibration_passes):
        like = target.calibration_sums(torch.empty(0, target.width), target.encode([]))
        message = Message(model.tensors, {**model.scalars, "target": target_to_plain(target)})
        totals = server.aggregate(task, message, like={**like, **(also_like or {})}).tensors
        rounded = {
            name: round_total(total) if total.is_floating_point() else total
            for name, total in totals.items()
        }
        target = target.calibrated(rounded)
    return target


def _sent_target(message: Message) -> Target:
    return target_from_plain(message.scalars["target"])
