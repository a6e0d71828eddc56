"""Small MLPs that train side by side give what each would give alone."""

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation.transport.worker import Worker
from fedbeat.methods.stages import batched_mlps
from tests.runs import Wiretap, assert_same_weights, figures_by_round, fit, weights

ONE = {"devices": 1, "threads": 1}
CASES = {
    "one step": (fb.FedAvg(fb.Plan(2, participation=0.6)), [7]),
    "epochs": (fb.GCE(train=fb.Plan(2, epochs=2, batch_size=8, weight_decay=0.01)), [9, 5]),
    "most steps": (fb.SCE(train=fb.Plan(2, epochs=3, batch_size=6, max_steps=2)), []),
    "Adam": (fb.FedAvg(fb.Plan(2, batch_size=8, optimizer="Adam", lr=0.01)), [6]),
}


def crowd(columns=11, classes=3):
    """Forty clients with 1 to 30 samples."""
    random = np.random.default_rng(0)
    client = np.repeat(np.arange(40), [1, 2, *random.integers(3, 31, 38)])
    y = random.integers(classes, size=len(client))
    x = random.normal(size=(len(y), columns)) + y[:, None]
    np.savez("crowd.npz", x=x.astype(np.float32), y=y, client=client)
    return fb.FederatedData("crowd.npz")


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that this process has trained."""
    sizes, train = [], batched_mlps._BatchedTasks.train

    def counted(self, batch, message):
        sizes.append(len(batch.members))
        return train(self, batch, message)

    monkeypatch.setattr(batched_mlps._BatchedTasks, "train", counted)
    return sizes


@pytest.mark.parametrize("case", CASES)
def test_a_stack_trains_as_the_module_does_and_not_by_who_is_in_it(case, stacks, monkeypatch):
    (method, hidden), data = CASES[case], crowd()

    def run(name, **trainer):
        stacks.clear()
        network = fb.Blueprint("MLP", hidden=hidden)
        return fit(method, data, network, trainer=ONE | trainer, run_dir=name)

    stacked = run("stacked")
    assert max(stacks) > 20
    monkeypatch.setattr(batched_mlps, "MAX_STACK_WEIGHTS", 500)
    spread = run("spread", devices=2)
    monkeypatch.setattr(Worker, "vectorized_size", lambda self, call: 1)
    as_at_sites = run("alone")
    assert max(stacks) == 1
    for other in (spread, as_at_sites):
        assert_same_weights(stacked, other)
        assert figures_by_round(stacked) == figures_by_round(other)

    monkeypatch.setattr(batched_mlps, "MIN_CLIENTS", 41)
    usual = run("usual")
    assert not stacks
    torch.testing.assert_close(weights(stacked), weights(usual), rtol=0, atol=1e-5)
    for own, theirs in zip(figures_by_round(stacked), figures_by_round(usual), strict=True):
        assert own.keys() == theirs.keys() and own["loss"] == pytest.approx(theirs["loss"])
        assert own["holdout_agreement"] == theirs["holdout_agreement"]


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("widths", [(11, 17), (11, 9, 5, 10), (50, 17), (3, 33, 2)], ids=str)
def test_no_bit_of_a_reply_depends_on_the_stack(widths, optimizer, monkeypatch):
    columns, *hidden, classes = widths
    data, network = crowd(columns, classes), fb.Blueprint("MLP", hidden=hidden)
    method = fb.FedAvg(fb.Plan(1, epochs=2, lr=0.5, optimizer=optimizer))

    def replies(name):
        fit(method, data, network, [tap := Wiretap()], ONE, run_dir=name)
        return {client: reply.tensors for client, _, reply in tap.of("train", "train")}

    stacked = replies("stacked")
    monkeypatch.setattr(Worker, "vectorized_size", lambda self, call: 1)
    torch.testing.assert_close(stacked, replies("alone"), rtol=0, atol=0)


def test_a_callback_sees_each_clients_reply(stacks):
    tap = Wiretap()
    fit(fb.FedAvg(fb.Plan(1)), crowd(), "MLP", [tap], ONE)
    replies = tap.of("train", "train")
    assert stacks == [40] and len({client for client, _, _ in replies}) == 40
    assert len({reply.tensors["network.head.bias"][0].item() for _, _, reply in replies}) == 40


def test_a_member_that_diverges_is_named_and_the_others_count(caplog, monkeypatch):
    train = batched_mlps._BatchedTasks.train

    def spoilt(self, batch, message):
        stack, names = train(self, batch, message), [each.name for each in batch.members]
        stack.tensors["network.head.bias"][names.index("7")] = torch.nan
        return stack

    monkeypatch.setattr(batched_mlps._BatchedTasks, "train", spoilt)
    run = fit(fb.FedAvg(fb.Plan(1)), crowd(), "MLP", trainer=ONE)
    assert caplog.text.count("is left out") == 1 and "Client 7 is left out" in caplog.text
    assert all(each.isfinite().all() for each in weights(run).values())


@pytest.mark.parametrize(
    ("method", "network", "trainer"),
    [
        (fb.FedProx(train=fb.Plan(1)), "MLP", {}),
        (fb.FedAvg(fb.Plan(1)), fb.Blueprint("MLP", dropout=0.5), {}),
        (fb.FedAvg(fb.Plan(1, batch_size=2)), "MLP", {}),
        (fb.FedAvg(fb.Plan(1)), "MLP", {"personal": "head"}),
    ],
    ids=["proximal", "dropout", "many batches", "personal"],
)
def test_what_a_stack_would_ignore_takes_the_usual_way(stacks, method, network, trainer):
    fit(method, crowd(), network, trainer=ONE | trainer)
    assert not stacks


@pytest.mark.parametrize("options", [{"compress": "int8"}, {"privacy": {"secure": True}}], ids=str)
def test_steps_on_the_clients_still_apply(options):
    method, data, tap = fb.FedAvg(fb.Plan(1)), crowd(), Wiretap()
    fit(method, data, "MLP", [tap], ONE | options)
    replies = [reply for _, _, reply in tap.of("train", "train")]
    assert replies and not any("network.head.weight" in each.tensors for each in replies)
