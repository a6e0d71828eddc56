import gc
import math
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fedbeat as fb
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.pipeline import load
from tests import toys
from tests.runs import GPU, Wiretap, fit, small_fedbeat, small_fedmd, workplace_of

SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def network():
    return fb.SmallCNN([1, 8, 8], 3)


MODULES = {
    "noisy": (lambda: fb.NoisyClassifier(network(), SGD, proximal=0.5), [torch.arange(40) % 3]),
    "estimator": (
        lambda: fb.TransitionEstimator(network(), 3, SGD),
        [torch.arange(40) % 3, torch.arange(40) % 2],
    ),
    "corrected": (
        lambda: fb.CorrectedClassifier(network(), SGD, fb.TransitionEstimator(network(), 3)),
        [torch.arange(40) % 3],
    ),
    "student": (lambda: fb.DistillStudent(network(), SGD), [torch.arange(120.0).view(40, 3).sin()]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_gets_the_same_weights_on_a_client_and_under_a_stock_trainer(name):
    build, targets = MODULES[name]
    images = torch.randint(256, (40, 8, 8, 1), dtype=torch.uint8)
    samples = fb.Samples(Arrays(images), torch.arange(40), tuple(targets))
    description = fb.Description(
        "image", [1, 8, 8], "abc", {"a": 40}, mean=[99.0], deviation=[70.0]
    )
    population = load(fb.FederatedData("digits"), 0)
    workplace = workplace_of(population, description)
    client = fb.Client(workplace, "a", (samples,) * 3, "stage", (1, 1))
    order = torch.Generator().set_state(client.random.get_state())
    batches = [(description.prepare(x), *rest) for x, *rest in samples.shuffled_batches(16, order)]
    federated, stock = build(), build()
    first = fb.weights_of(federated)
    stock.load_state_dict(first)

    client.fit(federated, samples, fb.Plan(batch_size=16))
    lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(
        stock, DataLoader(batches, batch_size=None)
    )

    torch.testing.assert_close(federated.state_dict(), stock.state_dict(), rtol=0, atol=0)
    changed = {key for key, value in stock.state_dict().items() if not value.equal(first[key])}
    assert "network.features.0.weight" in changed
    assert not any(key.startswith("estimator") for key in changed)


@pytest.mark.parametrize("size", [1, 3, 33])
def test_batch_norm_trains_on_one_sample_on_less_than_a_batch_and_with_one_over(size, caplog):
    tap = Wiretap()
    data = fb.FederatedData("digits", clients=2, samples_per_client=size, holdout=0)
    fit(fb.FedAvg(fb.Plan(rounds=1, batch_size=32)), data, toys.ViewingNetwork, [tap])
    assert "left out" not in caplog.text
    for _, sent, reply in tap.of("train", "train"):
        assert not reply.tensors["network.out.bias"].equal(sent.tensors["network.out.bias"])


def test_a_client_trains_again_at_each_visit():
    tap = Wiretap()
    data = fb.FederatedData("digits", clients=1, samples_per_client=64, holdout=0)
    fit(fb.FedAvg(fb.Plan(rounds=3, epochs=2, batch_size=32)), data, callbacks=[tap])
    steps = [
        r.tensors["network.features.2.num_batches_tracked"] for *_, r in tap.of("train", "train")
    ]
    assert steps == [4, 8, 12]


def test_hundreds_of_visits_leave_no_tensor_or_module_behind():
    class Census:
        def __init__(self):
            self.counts = []

        def on_round_end(self, row):
            gc.collect()
            kinds = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
            self.counts.append(sum(issubclass(type(each), kinds) for each in gc.get_objects()))

    census = Census()
    fit(fb.FedAvg(fb.Plan(rounds=4)), fb.FederatedData("digits", clients=100), "MLP", [census])
    assert census.counts[-1] <= census.counts[0]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + 2**0.5 / 4, 0.5, 0.5 - 2**0.5 / 4]),
        ("step", [1, 1, 0.1, 0.01]),
    ],
)
def test_the_learning_rate_follows_the_schedule_over_rounds(schedule, factors):
    rates = []

    class Spy(torch.optim.SGD):
        def step(self, closure=None):
            rates.append(self.param_groups[0]["lr"])

    toys.Spy = Spy
    plan = fb.Plan(rounds=4, max_steps=1, optimizer="tests.toys.Spy", lr=2.0, schedule=schedule)
    fit(fb.FedAvg(plan), fb.FederatedData("digits", clients=1), "MLP")
    np.testing.assert_allclose(rates, 2 * np.array(factors))


@pytest.mark.parametrize("method", [small_fedbeat(), small_fedmd()], ids=["fedbeat", "fedmd"])
@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [
        ("cpu", "bf16-mixed"),
        *(pytest.param("gpu", each, marks=GPU) for each in ("32-true", "bf16-mixed", "16-mixed")),
    ],
)
def test_other_precisions_and_devices_stay_close_to_the_cpu(sites, method, accelerator, precision):
    data = fb.FederatedData(**sites, public=sites["test"], noise=fb.Symmetric(0.1))
    exact = fit(method, data)
    trainer = {"accelerator": accelerator, "precision": precision}
    fit(method, data, trainer=trainer, run_dir="other", stage=exact.finished[0])
    other = fit(method, data, trainer=trainer, run_dir="other")
    assert all(math.isfinite(row.get("loss", 0)) for row in other.metrics)
    assert other.metrics[0]["loss"] != exact.metrics[0]["loss"] or precision == "32-true"
    assert other.test_accuracy == pytest.approx(exact.test_accuracy, abs=0.1)


def test_a_client_builds_the_module_that_is_asked_for_and_loads_what_it_saved():
    population = load(fb.FederatedData("digits"), 0)
    workplace = workplace_of(population, fb.Description("image", [1, 8, 8], "ab", {"a": 1}))
    first, later = (fb.Client(workplace, "a", (None,) * 3, "stage", (n, 1)) for n in (1, 2))
    relu = first.module(torch.nn.ReLU, {})
    assert later.module(torch.nn.ReLU, {}) is relu
    assert isinstance(later.module(torch.nn.Tanh, {}), torch.nn.Tanh)
    first.save({"visits": 1})
    first.end_visit()
    assert later.load() == {"visits": 1}
