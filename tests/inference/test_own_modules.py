"""A user's own module, from training to `predict`."""

from dataclasses import dataclass

import numpy as np
import pytest
from torch import nn

import fedbeat as fb
from tests.runs import fit


class WithHead(fb.NoisyClassifier):
    """Its logits are not those of its network."""

    def __init__(self, network, optimizer, head: int):
        super().__init__(network, optimizer)
        self.head = nn.Linear(head, head)

    def forward(self, x):
        return self.head(self.network(x))


class WithoutOptimizer(fb.NoisyClassifier):
    def __init__(self, network):
        super().__init__(network)


@dataclass(frozen=True)
class TwoStages(fb.Method):
    second: fb.Blueprint

    def stages(self, description, network):
        network = fb.network_for(description, network)
        first, second = fb.Blueprint(fb.NoisyClassifier, network=network), self.second
        return [
            fb.Averaging("warmup", fb.Plan(rounds=1, max_steps=1), first),
            fb.Averaging(
                "main", fb.Plan(rounds=4, lr=0.05), second.with_arguments(network=network)
            ),
        ]


def test_the_predictor_is_the_module_that_was_scored(sites):
    run = fit(TwoStages(fb.Blueprint(WithHead, head=10)), fb.FederatedData(**sites), "MLP")
    predicted = fb.Predictor(run).probabilities(sites["test"]).argmax(1)
    labels = np.load(sites["test"])["y"]
    assert (predicted == labels).mean() == pytest.approx(run.test_accuracy)
    assert run.test_accuracy > run.figure("warmup/test_accuracy") + 0.2


def test_a_module_without_an_optimizer_is_told_so(sites):
    with pytest.raises(fb.UserError, match="WithoutOptimizer must take an argument `optimizer`"):
        fit(TwoStages(fb.Blueprint(WithoutOptimizer)), fb.FederatedData(**sites), "MLP")
