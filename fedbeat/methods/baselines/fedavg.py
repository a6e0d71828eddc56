"""FedAvg (McMahan et al., 2017)."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.federation.plan import Plan
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.stages.averaging import Averaging
from fedbeat.methods.stages.building import network_for, supervised_module
from fedbeat.methods.stages.private.network import PrivateNetwork
from fedbeat.methods.stages.target_calibration import CalibrateTarget

# As many rounds as FedBeat gives its classifier by default.
DEFAULT_PLAN = Plan(rounds=26, epochs=None, optimizer="Adam", lr=0.001, schedule="cosine")


@dataclass(frozen=True)
class FedAvg(Method):
    """Clients train on their labels as they are, and the server averages the weights.

    Args:
        train: Rounds, local work and optimiser.
        keep_best: Hand over the round that does best on the clients' held-out labels.
    """

    train: Plan = DEFAULT_PLAN
    keep_best: bool = False

    needs_classes = False

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        network = network_for(description, network, own_loss=True)
        return fedavg_stages(description, self.train, self.keep_best, network)

    def private_stages(
        self, description: Description, network: Blueprint | None
    ) -> list[Stage[Any]]:
        loss = Blueprint(nn.CrossEntropyLoss)
        return [PrivateNetwork.on_labels(self.train.rounds, description, network, loss)]


def fedavg_stages(
    description: Description, plan: Plan, keep_best: bool, network: Blueprint, **options: Any
) -> list[Stage[Any]]:
    """Return the stages of FedAvg or of a variant, whose `options` go to the module."""
    module = supervised_module(description, network, **options)
    return with_calibration(description, Averaging("train", plan, module, keep_best=keep_best))


def with_calibration(description: Description, trained: Averaging) -> list[Stage[Any]]:
    """Return a network's stage and, for any target but classes, the stage that calibrates it."""
    if description.predicts_classes:
        return [trained]
    return [trained, CalibrateTarget("calibrate", trained)]
