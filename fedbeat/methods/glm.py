"""GLM: the regression that a paper reports, with the estimates and errors of pooled rows."""

from dataclasses import dataclass, replace
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.options import FederatedData
from fedbeat.errors import require
from fedbeat.federation.stage import Method, Stage
from fedbeat.learners.glm.families import family_for
from fedbeat.methods.stages.regression import Regression
from fedbeat.methods.stages.target_calibration import CalibrateTarget


@dataclass(frozen=True)
class GLM(Method):
    """Logistic, multinomial, linear or Cox regression, on all rows and without a penalty.

    It writes `coefficients.csv`, and takes the labels as true. Rows with a gap are left out.
    Unless a column names clients or the options simulate some, all rows are one client's.
    """

    needs_classes = False

    def data_options(self, data: FederatedData) -> FederatedData:
        simulated = data.split, data.noise, data.samples_per_client, data.availability.absences
        if data.clients == FederatedData.clients and not any(simulated):
            data = replace(data, clients=1)  # Clients drawn by chance would be Cox's strata.
        return replace(data, holdout=0.0)

    def reading(self, description: Description, network: Blueprint | None) -> Description:
        return replace(description, linear_range=None)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(network is None, "GLM is a linear model. Leave out --network.")
        require(
            description.kind == "vector" and not description.encoder,
            "GLM takes columns of numbers and categories, and no texts or images. List such "
            "columns in --data.features, or use --method Auto.",
        )
        regression = Regression("regression", family_for(description))
        if description.predicts_classes:
            return [regression]
        return [regression, CalibrateTarget("calibrate", regression, is_out_of_fold=True)]
