"""FedProx (Li et al., 2020)."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require_at_least
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.fedavg import DEFAULT_PLAN, fedavg_stages
from fedbeat.methods.stages.building import network_for


@dataclass(frozen=True)
class FedProx(Method):
    """FedAvg with a term that holds each client near the global weights.

    Args:
        train: Rounds, local work and optimiser.
        keep_best: Hand over the round that does best on the clients' held-out labels.
        proximal: μ in (μ/2)·‖w − w_global‖².
    """

    train: Plan = DEFAULT_PLAN
    keep_best: bool = False
    proximal: float = 0.01

    needs_classes = False

    def __post_init__(self) -> None:
        require_at_least("method.proximal", self.proximal, 0)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        return fedavg_stages(
            description, self.train, self.keep_best, network, proximal=self.proximal
        )
