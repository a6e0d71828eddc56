"""FedAvg with the symmetric cross-entropy."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.errors import require_at_least
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.fedavg import DEFAULT_PLAN, fedavg_stages
from fedbeat.methods.stages.building import network_for
from fedbeat.methods.stages.private.network import PrivateNetwork
from fedbeat.modules.losses import SymmetricCrossEntropy


@dataclass(frozen=True)
class SCE(Method):
    """FedAvg with cross-entropy plus its reverse, which is bounded.

    Args:
        train: Rounds, local work and optimiser.
        keep_best: Hand over the round that agrees most with the clients' held-out labels.
        alpha: The weight of the cross-entropy.
        beta: The weight of the reverse cross-entropy.
    """

    train: Plan = DEFAULT_PLAN
    keep_best: bool = False
    alpha: float = 0.1
    beta: float = 1.0

    def __post_init__(self) -> None:
        require_at_least("method.alpha", self.alpha, 0)
        require_at_least("method.beta", self.beta, 0)

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network)
        return fedavg_stages(description, self.train, self.keep_best, network, loss=self._loss)

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        return [PrivateNetwork.on_labels(self.train.rounds, description, network, self._loss)]

    @property
    def _loss(self) -> Blueprint:
        return Blueprint(SymmetricCrossEntropy, alpha=self.alpha, beta=self.beta)
