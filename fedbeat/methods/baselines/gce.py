"""FedAvg with the generalised cross-entropy."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.fedavg import DEFAULT_PLAN, fedavg_stages
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.private.network import PrivateNetwork
from fedbeat.modules.losses import GeneralisedCrossEntropy


@dataclass(frozen=True)
class GCE(Method):
    """FedAvg with the loss (1 − p^q) / q, which gives little weight to unlikely labels.

    Args:
        train: Rounds, local work and optimiser.
        keep_best: Hand over the round that agrees most with the clients' held-out labels.
        q: Near 0 it is cross-entropy, and at 1 the absolute error.
    """

    train: Plan = DEFAULT_PLAN
    keep_best: bool = False
    q: float = 0.7

    def __post_init__(self) -> None:
        require(0 < self.q <= 1, f"method.q must be above 0 and at most 1, not {self.q}.")

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        return fedavg_stages(description, self.train, self.keep_best, network, loss=self._loss)

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        return [PrivateNetwork.on_labels(self.train.rounds, description, network, self._loss)]

    @property
    def _loss(self) -> Blueprint:
        return Blueprint(GeneralisedCrossEntropy, q=self.q)
