"""A bound for simulations: no label noise."""

from dataclasses import dataclass
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.errors import require
from fedbeat.federation.client import Client
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.fedavg import DEFAULT_PLAN
from fedbeat.methods.stages.averaging import Averaging
from fedbeat.methods.stages.building import network_for
from fedbeat.modules.noisy_classifier import NoisyClassifier


@dataclass(frozen=True)
class TrueLabels(Method):
    """FedAvg on the labels as they were before noise was added.

    Args:
        train: Rounds, local work and optimiser.
    """

    train: Plan = DEFAULT_PLAN

    is_bound = True
    simulation_only = "it needs the true labels, which only a simulation knows."

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(description.has_truth, "TrueLabels needs a simulation with --data.noise.")
        module = Blueprint(
            NoisyClassifier, network=network_for(description, network, own_loss=True)
        )
        return [OnTrueLabels("train", self.train, module)]


class OnTrueLabels(Averaging):
    """Gives each sample the label that it had before noise was added."""

    def samples(self, client: Client) -> Samples:
        assert client.truth is not None
        return client.train.with_targets(client.truth.labels[client.train.rows])
