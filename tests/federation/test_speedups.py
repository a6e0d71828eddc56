"""Options that are there for speed leave the result alone."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import fedbeat as fb
from fedbeat.federation.client.working_copy import WorkingCopy
from fedbeat.federation.transport import devices
from fedbeat.runs.writer import Writer
from tests.runs import GPU, assert_same_weights, finish, fit, small_fedbeat, start, weights

FORKS = pytest.mark.skipif(not fb.FederatedTrainer().devices.forks, reason="needs fork")
FEDAVG = fb.FedAvg(fb.Plan(rounds=2, batch_size=16))


def test_more_clients_and_rounds_compile_nothing_more():
    def graphs(clients, rounds):
        torch.compiler.reset()
        counter = CompileCounter()
        data = fb.FederatedData("digits", clients=clients, samples_per_client=40)
        fit(fb.FedAvg(fb.Plan(rounds)), data, "MLP", trainer={"compile": {"backend": counter}})
        return counter.frame_count

    assert 0 < graphs(clients=8, rounds=4) == graphs(clients=1, rounds=1)


def test_data_on_the_device_gives_the_same_weights(sites):
    data = fb.FederatedData(**sites, noise=fb.Symmetric(0.2), augment=fb.Augment(1, True))
    resident = fit(small_fedbeat(), data, trainer={"data_on_device": True})
    assert_same_weights(resident, fit(small_fedbeat(), data))


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_a_fused_optimiser_takes_the_same_steps_as_a_plain_one(sites, optimizer):
    def trained(**arguments):
        plan = fb.Plan(1, max_steps=3, optimizer=optimizer, lr=0.001, optimizer_args=arguments)
        return weights(fit(fb.FedAvg(plan), fb.FederatedData(**sites), "MLP"))

    assert fb.Plan(optimizer=optimizer).optimizer_blueprint().init_args["fused"]
    torch.testing.assert_close(trained(), trained(fused=False))


@FORKS
@pytest.mark.parametrize(
    ("options", "clients", "layout"),
    [
        ({}, 10, (8, 1)),
        ({}, 2, (2, 4)),
        ({"threads": 2}, 10, (4, 2)),
        ({"devices": 1}, 10, (1, 8)),
        ({"devices": 3}, 10, (3, 2)),
    ],
)
def test_eight_cores_are_shared_among_processes(options, clients, layout, monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 8)
    assert fb.FederatedTrainer(**options).devices.layout(clients) == layout


@FORKS
def test_a_worker_that_dies_stops_the_run_which_then_resumes(sites):
    class Assassin:
        def on_round_end(self, row):
            (worker,) = multiprocessing.active_children()
            os.kill(worker.pid, signal.SIGKILL)

    data, two = fb.FederatedData(**sites), {"devices": 2}
    with pytest.raises(fb.UserError, match="worker process died"):
        fit(FEDAVG, data, callbacks=[Assassin()], trainer=two, run_dir="run")
    assert len(fb.Run("run").metrics) == 1
    assert_same_weights(fit(FEDAVG, data, trainer=two, run_dir="run"), fit(FEDAVG, data))
    assert not multiprocessing.active_children()


COMPILED_FIRST = """
import torch, fedbeat as fb
torch.compile(torch.nn.Linear(1, 1), backend="eager")(torch.ones(1)).backward()
data = fb.FederatedData("digits", clients=2)
fb.FederatedTrainer(devices=2, min_replies=2).fit(fb.FedAvg(fb.Plan(1)), data, "MLP")
"""


@FORKS
@pytest.mark.slow
def test_a_process_that_has_compiled_something_still_trains_every_client():
    finish(start(program=["-c", COMPILED_FIRST]))


class Counter(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls = self.calls + 1  # A new tensor, where batch norm would add in place.


class Extra(Counter):
    def get_extra_state(self):
        return torch.tensor(self.bias.sum().item())

    def set_extra_state(self, state):
        self.was_told = True


@pytest.mark.parametrize("kind", [Counter, Extra])
def test_a_working_copy_loads_what_load_state_dict_would(kind):
    copy, sent = WorkingCopy(kind()), kind().state_dict()
    copy.module(None)
    torch.testing.assert_close(copy.load(sent).state_dict(), sent, rtol=0, atol=0)
    assert hasattr(copy.module, "was_told") == (kind is Extra)
    with pytest.raises(RuntimeError, match="size mismatch"):
        copy.load({**sent, "bias": torch.zeros(1)})


def test_an_error_in_writing_comes_out_of_the_next_call():
    writer = Writer()
    writer.start(lambda: open("no/such/folder", "w").close())  # noqa: PTH123
    with pytest.raises(FileNotFoundError):
        writer.close()


@GPU
@pytest.mark.parametrize(
    "option",
    [{"data_on_device": True}, {"compile": True}, {"compile": {"mode": "reduce-overhead"}}],
)
def test_on_a_gpu_an_option_stays_close_to_the_eager_run(sites, option):
    data = fb.FederatedData(**sites, noise=fb.Symmetric(0.1), augment=fb.Augment(1))
    eager = fit(small_fedbeat(), data, trainer={"accelerator": "gpu"})
    fast = fit(small_fedbeat(), data, trainer={"accelerator": "gpu", **option})
    assert fast.metrics[0]["loss"] == pytest.approx(eager.metrics[0]["loss"], rel=0.02)
    assert fast.test_accuracy == pytest.approx(eager.test_accuracy, abs=0.1)
