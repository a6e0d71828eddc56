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
    """Gives each sample the column of its true T(x) as a second target."""

    def samples(self, client: Client) -> Samples:
        assert client.truth is not None
        rows, labels = client.train.rows, client.train.labels
        if (saved := client.load()) is None:
            entries = []
            for true_class in range(client.description.num_classes):
                transition_rows = client.truth.transition(rows, torch.full_like(rows, true_class))
                entries.append(transition_rows.gather(1, labels[:, None]))
            saved = {"log_columns": torch.cat(entries, 1).log()}
            client.save(saved)
        return client.train.with_targets(labels, saved["log_columns"])
