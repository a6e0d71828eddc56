"""Auto: the plain models that win on tables, fitted from sums and blended by cross-validation.

linear  Logistic regression at its pooled optimum, with the best of a path of penalties.
trees   Boosted trees from summed histograms, stopped where they no longer gain.
blend   Weigh the two, calibrate them, and correct for wrong labels if there is evidence of any.
"""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.joint_transition import JointTransition
from fedbeat.methods.stages.blending import Blending
from fedbeat.methods.stages.linear import Linear
from fedbeat.methods.stages.trees import Trees

# T has an entry for each pair of classes, which few data sets can fill beyond this.
MOST_CLASSES_CORRECTED = 30


@dataclass(frozen=True)
class Auto(Method):
    """For tables and vectors, blends a linear model and boosted trees, and calibrates them.

    For images and texts with no frozen encoder, or with `--network`, it is JointTransition.

    Args:
        trees: Try boosted trees on tables. They take most of the time and of the bytes.
        correct: Correct for wrong labels where there is evidence of them.
    """

    trees: bool = True
    correct: bool = True

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        if network is not None or description.kind != "vector":
            return JointTransition().stages(description, network)
        trees = Trees.suiting("trees", description) if self.trees and description.columns else None
        correct = self.correct and description.num_classes <= MOST_CLASSES_CORRECTED
        blend = Blending("blend", with_trees=trees is not None, correct=correct)
        return [Linear("linear"), *([trees] if trees else []), blend]
