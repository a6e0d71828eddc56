"""A bound for simulations: all data in one place."""

from dataclasses import dataclass, replace
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.plan import Plan
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Method, Stage
from fedbeat.methods.baselines.fedavg import DEFAULT_PLAN, with_calibration
from fedbeat.methods.stages.averaging import Averaging, GlobalModel
from fedbeat.methods.stages.building import network_for, supervised_module


@dataclass(frozen=True)
class Pooled(Method):
    """One model trains on all clients' samples together, with their labels as they are.

    Args:
        train: Rounds, local work and optimiser. An epoch is a pass over all samples.
        keep_best: Hand over the round that does best on the clients' held-out labels.
    """

    train: Plan = DEFAULT_PLAN
    keep_best: bool = False

    is_bound = True
    needs_classes = False
    simulation_only = "it trains on all sites' samples in one place."

    def stages(self, description: Description, network: Blueprint | None) -> list[Stage[Any]]:
        module = supervised_module(description, network_for(description, network, own_loss=True))
        trained = OnPooled("train", self.train, module, keep_best=self.keep_best)
        return with_calibration(description, trained)


class OnPooled(Averaging):
    """Has the first client train on all clients' samples."""

    def round(self, server: Server, state: GlobalModel) -> GlobalModel:
        return self.average(server, state, server.clients[:1])

    def samples(self, client: Client) -> Samples:
        return client.pooled

    def train(self, client: Client, message: Message) -> Message:
        return replace(super().train(client, message), scalars={"count": 1})
