"""What one row or group can change in a network's releases, with dropout and augmentation on."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import dp_accounting
import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.federation.job import Job
from fedbeat.federation.launching import launch
from fedbeat.federation.protocol import Call
from fedbeat.methods.stages.private import network as private_network
from fedbeat.methods.stages.private.gradients import GradientClipper
from fedbeat.privacy import noise
from fedbeat.privacy.accountant import Budget
from fedbeat.seeding import generator
from tests.privacy.test_differential import ONE, Recording, private
from tests.runs import fit

ROWS, GROUP_ROWS = 72, 3  # The rows fill more than one piece.
DESCRIPTION = fb.Description(
    "image", [1, 6, 6], list("012"), {"0": ROWS}, mean=[100], deviation=[75], releases=[[9, 1]]
)
NETWORKS = {
    "MLP": fb.Blueprint("MLP", hidden=[16, 8], dropout=0.5),
    "SmallCNN": fb.Blueprint("SmallCNN", channels=[4], hidden=8, dropout=0.5),
}
METHODS = [fb.FedAvg(ONE), fb.GCE(ONE), fb.SCE(ONE), fb.JointTransition(ONE, ONE), fb.Auto()]


class Releases:
    """One client's replies before their noise, for any selection of its rows in any order."""

    def __init__(self, method, network, is_grouped=False, seed=0):
        random = np.random.default_rng(0)
        x = random.integers(256, size=(ROWS, 6, 6, 1), dtype=np.uint8)
        np.savez("own", x=x, y=np.arange(ROWS) % 3, patient=np.arange(ROWS) // GROUP_ROWS)
        options = {"augment": fb.Augment(shift=2, flip=True), "clients": 1, "holdout": 0}
        data = fb.FederatedData("own.npz", group_column="patient" * is_grouped or None, **options)
        self._population = load(data, seed)
        self._job = Job.prepare(method, data, network, seed, {}, self._population, DESCRIPTION)
        (self._stage,) = self._job.stages
        with torch.random.fork_rng():
            torch.manual_seed(0)
            module = self._stage.module_of(fb.Message(), DESCRIPTION)()
        point = torch.cat([each.detach().flatten() for each in module.parameters()])
        tables = {"plain": torch.empty(0), "through T": 0.7 * torch.eye(3) + 0.1}
        self._questions = {
            name: ("slope", fb.Message({"point": point, "table/values": table}))
            for name, table in tables.items()
        }
        model = fb.Message(fb.weights_of(module))
        self._questions |= {task: (task, model) for task in ("count", "try_temperatures")}

    def __call__(self, rows, before_each=lambda: None):
        ((name, holdings),) = self._population.clients.items()
        clients = {name: replace(holdings, train=holdings.train[rows])}
        job = replace(self._job, population=replace(self._population, clients=clients))
        worker = launch(fb.FederatedTrainer("cpu", 1), job, Path(), Recording())[0]
        sums = {}
        for label, (task, message) in self._questions.items():
            before_each()
            reply = worker.answer(Call(self._stage.name, task, 1, 1), name, message)
            sums[label] = reply.tensors["sum"].double()
        return sums


class FixedDraws:
    """In place of `secret_row_draws`: a row's n-th draws depend on that row and n alone."""

    def __init__(self):
        self.calls = Counter()

    def __call__(self, rows, width):
        self.calls.update(rows.tolist())
        generators = (generator(row, self.calls[row]) for row in rows.tolist())
        return torch.stack([torch.rand(width, generator=each) for each in generators])


@pytest.mark.parametrize("is_grouped", [False, True], ids=["rows", "groups"])
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_with_fixed_draws_a_unit_moves_each_sum_by_at_most_one_and_the_order_not_at_all(
    method, network, is_grouped, monkeypatch
):
    monkeypatch.setattr(private_network, "secret_row_draws", draws := FixedDraws())
    releases, rows = Releases(method, NETWORKS[network], is_grouped), torch.arange(ROWS)
    whole = releases(rows, draws.calls.clear)
    shuffled = releases(torch.randperm(ROWS, generator=generator("order")), draws.calls.clear)
    torch.testing.assert_close(shuffled, whole, rtol=0, atol=1e-4)
    fewer = releases(rows[GROUP_ROWS if is_grouped else 1 :], draws.calls.clear)
    for label, total in whole.items():
        assert 0 < (total - fewer[label]).norm() <= 1 + 1e-4, label


@pytest.mark.parametrize("network", NETWORKS)
def test_draws_follow_no_seed_and_are_new_in_each_step_and_run(network, monkeypatch):
    """An image is shifted and flipped by its first draws, and dropped out by the later ones."""
    drawn = []

    def note_draws(rows, width):
        drawn.append(noise.secret_row_draws(rows, width))
        return drawn[-1]

    monkeypatch.setattr(private_network, "secret_row_draws", note_draws)
    runs = []
    for _ in range(2):
        lightning.seed_everything(0, verbose=False)
        runs.append(Releases(METHODS[0], NETWORKS[network])(torch.arange(64)))
    assert (runs[0]["plain"] - runs[1]["plain"]).norm() > 1
    assert [each.shape[1] == 3 for each in drawn] == [True, False, False] * 4
    steps = torch.stack([torch.cat(drawn[at : at + 3], 1) for at in range(0, 12, 3)])
    assert len(steps.unique()) == steps.numel()
    assert stats.kstest(steps.flatten(), "uniform").pvalue > 1e-7
    pairs = [(steps[0], steps[1]), (steps[0], steps[2]), (steps[:, ::2], steps[:, 1::2])]
    for first, second in pairs:  # Of steps, of runs and of neighbouring rows.
        assert stats.pearsonr(first.flatten(), second.flatten()).pvalue > 1e-7


def test_every_bit_of_a_draw_comes_from_the_operating_system(monkeypatch):
    asked = []
    monkeypatch.setattr(noise.os, "urandom", lambda count: asked.append(count) or b"\x80" * count)
    draws = noise.secret_row_draws(torch.arange(5), 7)
    assert asked == [5 * 7 * 8] and torch.allclose(draws, torch.tensor(128 / 255).double())


@pytest.mark.parametrize("network", NETWORKS)
def test_a_step_draws_nothing_from_torchs_generator(network):
    module = private_network.private_network(DESCRIPTION, NETWORKS[network])()
    clipping = GradientClipper(
        module, torch.ones(sum(each.numel() for each in module.parameters()))
    )
    state = torch.get_rng_state()
    draw = partial(noise.secret_row_draws, torch.arange(4))
    clipping.sum_gradients(lambda logits: logits[:, 0], draw, torch.ones(4), torch.ones(4, 1, 6, 6))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_keeps_the_stated_share_and_scales_it_up():
    network = nn.Sequential(nn.Dropout(0.75), nn.Linear(4, 1, bias=False))
    clipping, draws = GradientClipper(network, torch.zeros(4)), torch.tensor([[0.1, 0.7, 0.8, 0.9]])
    x = torch.full((1, 4), 0.01)  # Its gradient is shorter than the clip of 0.1.
    total = clipping.sum_gradients(lambda logits: logits, lambda _: draws, torch.ones(1), x)
    assert total.tolist() == pytest.approx([0, 0, 0.4, 0.4])


def test_each_image_is_shifted_and_flipped_by_its_own_draws():
    images = torch.arange(1, 5).view(1, 2, 2, 1).expand(3, -1, -1, -1)
    draws = torch.tensor([[0.5, 0.5, 0.9], [0.5, 0.5, 0.1], [0.0, 0.99, 0.9]])
    augmented = fb.Augment(shift=1, flip=True).apply_draws(images, draws)
    assert augmented.flatten(1).tolist() == [[1, 2, 3, 4], [2, 1, 4, 3], [0, 0, 2, 0]]


class Noisy(fb.MLP):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize("network", [Noisy, "ResNet18"])
def test_a_network_that_draws_by_itself_or_mixes_rows_is_refused(network):
    with pytest.raises(fb.UserError, match="covers the networks SmallCNN and MLP"):
        Releases(METHODS[0], fb.Blueprint(network))


def test_a_run_under_epsilon_takes_dropout_and_augmentation(monkeypatch):
    monkeypatch.setattr(private_network.PrivateNetwork, "steps_per_round", 1)
    data = fb.FederatedData("digits", clients=1, samples_per_client=40, augment=fb.Augment(shift=1))
    run = fit(fb.FedAvg(ONE), data, NETWORKS["SmallCNN"], trainer=private())
    # A network's noise is planned for sampling. These few rows were all taken, which costs less.
    planned = Budget(3, 1e-5).noise_for(1.0)
    exact = dp_accounting.get_epsilon_gaussian(planned, 1e-5)
    assert run.summary["privacy"]["epsilon"] == pytest.approx(exact, abs=0.01)


def test_one_cell_cannot_decide_the_decimal_mark_of_the_others():
    def fit_doses(doses, **options):
        rows = pd.DataFrame({"dose": doses, "label": ["a", "b"] * (len(doses) // 2)})
        rows.to_csv("own.csv", index=False)
        data = fb.FederatedData("own.csv", classes=["a", "b"], clients=1, **options)
        trainer = fb.FederatedTrainer("cpu", **private()).recorded
        Job.prepare(fb.Auto(), data, None, 0, trainer, load(data, 0))

    doses = [f"{n}.234" for n in range(1, 21)]
    fit_doses(doses)
    with pytest.raises(fb.UserError, match=r"--data\.decimal ','"):
        fit_doses([*doses, "1,5", "2.234"])
    fit_doses([*doses, "1,5", "2.234"], decimal=",")
