"""Auto: the plain models that win on real data, fitted from sums and stacked by cross-validation.

learners  A linear model and boosted trees, for every fold, all in the same exchanges.
          First, a client whose labels contradict the others' model is left out.
blend     Weigh and calibrate them, and allow for wrong labels if that fits better.

With drawn checks, the stages of `stages/checks` follow, and the learners are fitted again. For a
target other than classes, `calibrate` follows: it finds intervals, survival curves or thresholds.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, cast

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.learners.learner import Learner, Problem
from fedbeat.learners.linear.learner import Linear
from fedbeat.learners.trees.learner import MAX_HISTOGRAM_VALUES, Trees
from fedbeat.methods.baselines.fedavg import FedAvg
from fedbeat.methods.calibrated import Calibrated
from fedbeat.methods.joint_transition import JointTransition
from fedbeat.methods.stages.auto.blending import Blending
from fedbeat.methods.stages.auto.learning import Learning
from fedbeat.methods.stages.auto.relearning import relearning_stages
from fedbeat.methods.stages.auto.screening import screened_stages
from fedbeat.methods.stages.checks.rows import has_enough_checks
from fedbeat.methods.stages.private.descent import Descent
from fedbeat.methods.stages.private.linear import PrivateLinear
from fedbeat.noise.noisy_classes import BelievedClasses

log = logging.getLogger(__name__)

PRIVATE_ROUNDS = 20


@dataclass(frozen=True)
class Auto(Method):
    """Chooses, calibrates and corrects a model by itself, from labels that were left out.

    Tables, vectors and texts get a linear model or its blend with boosted trees. Images, a
    fine-tuned encoder and any `--network` get JointTransition.

    Args:
        trees: Try boosted trees on tables and vectors. They take most of the time and of the bytes.
        correct: Allow for wrong labels where that fits better, and learn from drawn checks.
        warmup: JointTransition's plan of that name, where it runs.
        joint: Likewise.
    """

    trees: bool = True
    correct: bool = True
    warmup: Plan = JointTransition.warmup
    joint: Plan = JointTransition.joint

    needs_classes = False

    def reading(self, description: Description, network: Blueprint | None) -> Description:
        if description.kind != "text" or _needs_network(description, network):
            return description
        assert description.tokenizer is not None
        tokenizer = replace(description.tokenizer, vocabulary=None, ngrams=True)
        return replace(description, tokenizer=tokenizer, common_tokens=None)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        if not description.predicts_classes:
            return self._stages_without_classes(description, network)
        if _needs_network(description, network):
            method = Calibrated(JointTransition(self.warmup, self.joint))
            stages: list[Any] = method.stages(description, network)
            return [replace(stage, needs_every_client=True) for stage in stages]
        learning = Learning("learners", self.learners(Problem.of(description)), may_outvote=True)
        blending = Blending("blend", learning, self.correct)
        if not (self.correct and has_enough_checks(description)):
            return [learning, blending]
        on_beliefs = Problem(description, BelievedClasses(description.num_classes))
        return [learning, blending, *relearning_stages(blending, self.learners(on_beliefs))]

    def _stages_without_classes(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        """Return the stages for a number, a time to an event or several labels."""
        if _needs_network(description, network):
            return FedAvg().stages(description, network)
        return screened_stages(Problem.of(description), self.learners, self.correct)

    def learners(self, problem: Problem) -> list[Learner[Any]]:
        """Return the models to stack, the linear one first. Override it to add your own."""
        description = problem.description
        is_wanted = self.trees and description.kind == "vector" and not description.encoder
        linear_alone = Linear(problem)
        if not description.predicts_classes:
            # With a number's rough model and calibration, that makes fewer than 80 round trips.
            linear_alone = Linear(problem, max_evaluations=48, max_per_penalty=6)
        if not is_wanted:
            return [linear_alone]
        trees = Trees.for_problem(problem)
        if trees.histogram_values > MAX_HISTOGRAM_VALUES:
            log.info("There are too many clients, features and classes to send trees' histograms.")
            return [linear_alone]
        # The linear model takes no more exchanges than the trees do.
        return [Linear(problem, max_evaluations=trees.steps, max_per_penalty=5), trees]

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        """With two classes or a table, noised counts cannot tell wrong labels from overlap."""
        has_many_classes = description.predicts_classes and description.num_classes > 2
        may_correct = self.correct and has_many_classes and not description.columns
        correct: Any = "given evidence" if may_correct else "never"
        if not _needs_network(description, network):
            return [PrivateLinear("linear", PRIVATE_ROUNDS, PRIVATE_ROUNDS // 5, correct)]
        (stage,) = JointTransition(self.warmup, self.joint).private_stages(description, network)
        return [replace(cast(Descent, stage), correct=correct)]


def _needs_network(description: Description, network: Blueprint | None) -> bool:
    return network is not None or inputs_need_network(description.kind, description.encoder)


def inputs_need_network(kind: str, encoder: Any) -> bool:
    """Return whether Auto trains a network unasked: for images, or to tune an encoder."""
    return kind == "image" or (encoder is not None and not encoder.digest)
