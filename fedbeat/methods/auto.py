"""Auto: the plain models that win on real data, fitted from sums and blended by cross-validation.

linear  Logistic regression at its pooled optimum, with the best of a path of penalties.
vote    Leave out a client whose labels contradict that model, and then fit it again.
trees   Boosted trees from summed histograms, stopped where they no longer gain.
blend   Weigh the two, calibrate them, and correct for wrong labels if there is evidence of any.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.calibrated import Calibrated
from fedbeat.methods.joint_transition import JointTransition
from fedbeat.methods.stages.blend.blending import Blending
from fedbeat.methods.stages.blend.linear import Linear, Vote
from fedbeat.methods.stages.blend.trees import Trees
from fedbeat.methods.stages.private.descent import Descent
from fedbeat.methods.stages.private.linear import PrivateLinear

PRIVATE_ROUNDS = 20


@dataclass(frozen=True)
class Auto(Method):
    """Chooses, calibrates and corrects a model by itself, from labels that were left out.

    Tables, vectors and texts get a linear model or its blend with boosted trees. Images, a
    fine-tuned encoder and any `--network` get JointTransition.

    Args:
        trees: Try boosted trees on tables and vectors. They take most of the time and of the bytes.
        correct: Correct the linear model or the blend for wrong labels, given evidence of them.
        warmup: JointTransition's plan of that name, where it runs.
        joint: Likewise.
    """

    trees: bool = True
    correct: bool = True
    warmup: Plan = JointTransition.warmup
    joint: Plan = JointTransition.joint

    def reading(self, description: Description, network: Blueprint | None) -> Description:
        if description.kind != "text" or _needs_network(description, network):
            return description
        assert description.tokenizer is not None
        tokenizer = replace(description.tokenizer, vocabulary=None, ngrams=True)
        return replace(description, tokenizer=tokenizer, common_tokens=None)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        if _needs_network(description, network):
            method = Calibrated(JointTransition(self.warmup, self.joint))
            stages: list[Any] = method.stages(description, network)
            return [replace(stage, needs_every_client=True) for stage in stages]
        wanted = self.trees and description.kind == "vector" and not description.encoder
        trees = Trees.suiting("trees", description) if wanted else None
        blend = Blending("blend", with_linear=True, with_trees=bool(trees), correct=self.correct)
        return [Linear("linear"), Vote("vote"), *([trees] if trees else []), blend]

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        """With two classes or a table, noised counts cannot tell wrong labels from overlap."""
        may_correct = self.correct and description.num_classes > 2 and not description.columns
        correct: Any = "given evidence" if may_correct else "never"
        if not _needs_network(description, network):
            return [PrivateLinear("linear", PRIVATE_ROUNDS, PRIVATE_ROUNDS // 5, correct)]
        (stage,) = JointTransition(self.warmup, self.joint).private_stages(description, network)
        return [replace(cast(Descent, stage), correct=correct)]


def _needs_network(description: Description, network: Blueprint | None) -> bool:
    is_tuned = description.encoder is not None and not description.encoder.digest
    return network is not None or description.kind == "image" or is_tuned
