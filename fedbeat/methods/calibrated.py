"""Any method that trains one classifier, with calibrated probabilities."""

from dataclasses import dataclass, field
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import UserError
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.joint_transition import JointTransition
from fedbeat.methods.stages.averaging import Averaging
from fedbeat.methods.stages.calibrating import Calibrate


@dataclass(frozen=True)
class Calibrated(Method):
    """Runs another method, and then fits a temperature on the held-out labels.

    Args:
        method: It must hand over one classifier, trained by averaging.
    """

    method: Method = field(default_factory=JointTransition)

    @property
    def simulation_only(self) -> str | None:
        return self.method.simulation_only

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        stages = self.method.stages(description, network)
        classifiers = [
            stage for stage in stages if stage.hands_over == "classifier" and not stage.is_yardstick
        ]
        if not (classifiers and isinstance(classifiers[-1], Averaging)):
            raise UserError(
                f"Calibrated takes a method that averages one classifier, which "
                f"{type(self.method).__name__} does not. Auto calibrates by itself."
            )
        return [*stages, Calibrate("calibrate", classifiers[-1])]
