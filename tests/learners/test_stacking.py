import pytest
import torch

from fedbeat.learners.stacking import Predictions, equal_weights
from fedbeat.noise.by_client import ClientLabels
from fedbeat.noise.evidence import hypotheses


def predictions_of(logits, labels, clients):
    everyone = torch.ones(len(labels), dtype=torch.bool)
    count = len(clients.unique())
    return Predictions(logits, ClientLabels(labels, clients, count, everyone, ~everyone))


@pytest.mark.parametrize("hypothesis", ["true", "even", "full"])
def test_two_clients_together_give_the_sum_of_their_statistics(hypothesis):
    torch.manual_seed(0)
    logits, labels = torch.randn(50, 2, 3).double(), torch.randint(3, (50,))
    clients, stack = (torch.arange(50) >= 30).long(), hypotheses(equal_weights(2, 3))[hypothesis]
    together = predictions_of(logits, labels, clients).statistics(stack)
    first, second = (
        predictions_of(logits[rows], labels[rows], clients[rows] * 0).statistics(stack)
        for rows in (clients == 0, clients == 1)
    )
    for name, total in together.items():
        torch.testing.assert_close(total, first[name] + second[name])
