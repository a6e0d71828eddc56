import math

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation.aggregation.merging import Median, clip_change
from tests.runs import Wiretap, fit

LINEAR = fb.Blueprint("MLP", hidden=[])


@pytest.mark.parametrize("count", [1, 4, 5])
def test_the_median_is_numpys_and_keeps_integers(count):
    values, median = torch.randn(count, 7, generator=torch.Generator().manual_seed(0)), Median()
    for weight, each in enumerate(values, 1):
        median.add({"w": each, "steps": torch.tensor(3)}, weight)
    np.testing.assert_allclose(median.mean()["w"], np.median(values, 0), atol=1e-6)
    torch.testing.assert_close(median.mean()["steps"], torch.tensor(3))


def test_a_clip_shortens_the_whole_change_and_keeps_its_direction():
    sent = {"a": torch.ones(1), "b": torch.ones(1)}
    reply = {"a": torch.tensor([4.0]), "b": torch.tensor([5.0])}
    assert [float(each) for each in clip_change(reply, sent, 2.5).values()] == [2.5, 3]
    assert clip_change(reply, sent, 5) is reply


@pytest.mark.parametrize(
    ("merge", "clip", "expected"), [("median", None, 1), ("mean", 0.01, 0.011)]
)
def test_a_median_or_a_clip_bounds_what_one_client_can_do(
    sites, monkeypatch, merge, clip, expected
):
    train = fb.Averaging.train

    def loud(self, client, message):
        reply = train(self, client, message)
        push = 1000 * (client.name == "north")
        return fb.Message(
            {name: each + push for name, each in reply.tensors.items()}, reply.scalars
        )

    monkeypatch.setattr(fb.Averaging, "train", loud)
    loud.__name__, tap = "train", Wiretap()
    options = {"trainer": {"merge": merge, "clip": clip}, "callbacks": tap}
    run = fit(fb.FedAvg(fb.Plan(rounds=1)), fb.FederatedData(**sites), LINEAR, **options)
    before = tap.of("train", "train")[0][1].tensors
    after = torch.load(run.checkpoint("train"))["state_dict"]
    assert 0 < math.hypot(*((after[name] - before[name]).norm() for name in before)) < expected
