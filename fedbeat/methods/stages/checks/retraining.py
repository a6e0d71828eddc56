"""Training a network on the beliefs."""

from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message
from fedbeat.federation.stage import Stage
from fedbeat.methods.stages.averaging import Averaging
from fedbeat.methods.stages.checks.assessing import Assess
from fedbeat.methods.stages.checks.checking import Checking
from fedbeat.methods.stages.checks.rows import has_enough_checks, weighted_beliefs
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.modules.noisy_classifier import NoisyClassifier
from fedbeat.noise.saved_state import CHECKS


class Retraining(Averaging):
    """Averages classifiers that clients train on their weighted beliefs."""

    def samples(self, client: Client) -> Samples:
        beliefs = client.cached("beliefs", lambda: weighted_beliefs(client))
        return client.train.with_targets(beliefs)

    def test_locally(self, client: Client, message: Message) -> None:
        if not is_outvoted(client, CHECKS):
            super().test_locally(client, message)

    def train(self, client: Client, message: Message) -> Message:
        if is_outvoted(client, CHECKS):
            return Message(message.tensors, {"count": 0})
        return super().train(client, message)


def retraining_stages(
    first: Averaging, network: Blueprint, description: Description
) -> list[Stage[Any]]:
    """Return the stages that follow a network's own, if enough drawn rows have been checked."""
    if not has_enough_checks(description):
        return []
    module = Blueprint(NoisyClassifier, network=network)
    retrain = Retraining("retrain", first.plan, module, after=first.name)
    return [Checking(CHECKS, first), retrain, Assess("assess", retrain)]
