"""A bound for simulations: forward correction with the true T(x)."""

from dataclasses import dataclass
from typing import Any

import torch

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
from fedbeat.modules.corrected_classifier import CorrectedClassifier


@dataclass(frozen=True)
class Oracle(Method):
    """FedAvg through each sample's true transition matrix: what a perfect estimator would give.

    Where a sample can flip to one class only, its true T nearly gives its true label away.

    Args:
        train: Rounds, local work and optimiser.
    """

    train: Plan = DEFAULT_PLAN

    is_bound = True
    simulation_only = "it needs the true transition matrix, which only a simulation knows."

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        require(description.has_truth, "Oracle needs a simulation with --data.noise.")
        module = Blueprint(CorrectedClassifier, network=network_for(description, network))
        return [ThroughTrueTransition("train", self.train, module)]


class ThroughTrueTransition(Averaging):
    def samples(self, client: Client) -> Samples:
        assert client.truth is not None
        rows, noisy = client.train.rows, client.train.labels
        if (saved := client.load()) is None:
            entries = [
                client.truth.transition(rows, torch.full_like(rows, true)).gather(1, noisy[:, None])
                for true in range(client.description.num_classes)
            ]
            client.save(saved := {"log_columns": torch.cat(entries, 1).log()})
        return client.train.with_targets(noisy, saved["log_columns"])
