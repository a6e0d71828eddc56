"""Boosted trees alone, from summed histograms."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require
from fedbeat.federation.stage import Method, Stage
from fedbeat.learners.learner import Problem
from fedbeat.learners.trees.learner import MAX_HISTOGRAM_VALUES, Trees
from fedbeat.methods.stages.auto.blending import Blending
from fedbeat.methods.stages.auto.learning import Learning
from fedbeat.methods.stages.auto.screening import stacking_stages


@dataclass(frozen=True)
class BoostedTrees(Method):
    """Calibrated gradient-boosted trees, for tables and vectors. It takes the labels as true."""

    needs_classes = False

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(network is None, "BoostedTrees grows its own network. Leave out --network.")
        require(description.kind == "vector", "BoostedTrees takes tables and vectors.")
        trees = Trees.for_problem(Problem.of(description))
        require(
            trees.histogram_values <= 16 * MAX_HISTOGRAM_VALUES,  # About 1.5 GB.
            "With so many clients, features and classes, the trees' histograms would be too "
            "large to send. Use --method Auto.",
        )
        if not description.predicts_classes:
            return stacking_stages([trees])
        learning = Learning("learners", [trees], may_outvote=False)
        return [learning, Blending("blend", learning, correct=False)]
