"""The stages in which a quick, robust model finds wrong outcomes, so that they can be mended.

Each client mends its labels by their out-of-fold predictions, for the learners alone. Its data, and
the labels that it calibrates and audits by, stay as they are.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from fedbeat.federation.client.batching import ClientBatch, additive
from fedbeat.federation.message import Message
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Stage
from fedbeat.learners.learner import Learner, Problem
from fedbeat.learners.rows import Rows
from fedbeat.learners.trees.learner import Trees
from fedbeat.learners.weighing import stack_outputs
from fedbeat.methods.stages.auto.error_sizes import StackingWithErrors
from fedbeat.methods.stages.auto.fitting import bundle, unbundle
from fedbeat.methods.stages.auto.learning import Learning, labelled_rows
from fedbeat.methods.stages.auto.stacking import Stacked, Stacking
from fedbeat.methods.stages.target_calibration import CalibrateTarget, calibrate_target
from fedbeat.targets.kinds import target_from_plain, target_to_plain
from fedbeat.targets.target import MendableTarget

log = logging.getLogger(__name__)

SCREEN = "screen"
MakeLearners = Callable[[Problem], Sequence[Learner[Any]]]


@dataclass(frozen=True)
class Screening(Stacking):
    """Stacks the rough learners, calibrates their target, and has each client mend its labels."""

    # On the server

    def start(self, server: Server) -> Stacked:
        state = super().start(server)
        stack = bundle({"stack": Message(state.stack)})
        target = calibrate_target(server, self.sum_up, stack, self._target)
        message = Message(stack.tensors, {**stack.scalars, "target": target_to_plain(target)})
        like = {"mended": torch.zeros((), dtype=torch.long)}
        mended = int(server.aggregate(self.mend, message, like=like).tensors["mended"])
        server.log("mended_labels", mended)
        if mended:
            log.info(
                "%d of the training labels look like a slipped decimal point, another unit or a "
                "wild value. Training uses likelier values for those; `fedbeat audit` lists them.",
                mended,
            )
        return state

    def finish(self, server: Server, state: Stacked) -> Stacked:
        return state

    def checkpoint(self, server: Server, state: Stacked) -> dict[str, Any]:
        return {}

    # On a client

    @additive
    def sum_up(self, batch: ClientBatch, message: Message) -> Message:
        """Return the `calibration_sums` of the batch's clients, each worked out as if alone."""
        target = self._sent_target(message)
        pairs = zip(batch.members, self._outputs(batch, message), strict=True)
        sums = [target.calibration_sums(outputs, client.train.labels) for client, outputs in pairs]
        return Message(
            {name: torch.stack([part[name] for part in sums]).sum(0) for name in sums[0]}
        )

    @additive
    def mend(self, batch: ClientBatch, message: Message) -> Message:
        """Have each client keep its mended labels. A label that a person has checked stays."""
        target, count = self._sent_target(message), 0
        for client, outputs in zip(batch.members, self._outputs(batch, message), strict=True):
            given = client.train.labels
            labels = given.where(client.trusted, target.mend(outputs, given))
            client.save({"labels": labels})
            count += int((labels != given).sum())
        return Message({"mended": torch.tensor(count)})

    def _sent_target(self, message: Message) -> MendableTarget:
        """Return the rough learners' target, with what calibration has found so far."""
        calibrated = vars(target_from_plain(message.scalars["target"]))
        return replace(cast(Any, self._target), **calibrated)

    def _outputs(self, batch: ClientBatch, message: Message) -> Sequence[Tensor]:
        stack = unbundle(message)["stack"].tensors
        return stack_outputs(self._out_of_fold(batch, {}), stack).split(batch.sizes)


def _mended_rows(batch: ClientBatch) -> Rows:
    labels = batch.concatenate(lambda client: (client.load(SCREEN) or {})["labels"])
    return labelled_rows(batch).with_labels(labels)


def screened_stages(
    problem: Problem, make_learners: MakeLearners, correct: bool
) -> list[Stage[Any]]:
    """Return all of Auto's stages for a target other than classes.

    Args:
        correct: Whether to mend wrong labels first, where the target can.
    """
    if not isinstance(problem.target, MendableTarget):
        return stacking_stages(make_learners(problem))
    learners = make_learners(replace(problem, target=problem.target.for_mended_labels()))
    if not correct:
        return stacking_stages(learners)
    rough_target = problem.target.for_screening()
    candidates = (
        learner.rough() for learner in make_learners(replace(problem, target=rough_target))
    )
    rough = Learning("rough", [learner for learner in candidates if learner], may_outvote=False)
    screening = [rough, Screening(SCREEN, rough)] if rough.learners else []
    return [*screening, *stacking_stages(learners, _mended_rows if screening else labelled_rows)]


def stacking_stages(
    learners: Sequence[Learner[Any]], make_rows: Callable[[ClientBatch], Rows] = labelled_rows
) -> list[Stage[Any]]:
    """Return the stages that fit, stack and calibrate the learners."""
    learning = Learning("learners", learners, may_outvote=False, make_rows=make_rows)
    has_trees = any(isinstance(learner, Trees) for learner in learners)
    models_errors = has_trees and learners[0].problem.target.error_outputs
    stacking = (StackingWithErrors if models_errors else Stacking)("blend", learning)
    return [learning, stacking, CalibrateTarget("calibrate", stacking, is_out_of_fold=True)]
