"""A lower bound: no federation at all."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.fedavg import DEFAULT_PLAN
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.personal import Alone, ClientSetup


@dataclass(frozen=True)
class Local(Method):
    """Each client trains alone. The score is the mean over clients.

    Args:
        train: Rounds, local work and optimiser.
    """

    train: Plan = DEFAULT_PLAN

    is_bound = True
    needs_classes = False
    personal_options = ()

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        setup = ClientSetup(network_for(description, network, own_loss=True), {"train": self.train})
        return [Alone("train", self.train, dict.fromkeys(description.sizes, setup))]
