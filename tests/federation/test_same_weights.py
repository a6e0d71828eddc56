"""However a run is cut up or spread out, it ends with the same weights, bit for bit."""

import shutil
import subprocess

import pytest
import torch

import fedbeat as fb
from fedbeat.federation.transport import worker
from tests import toys
from tests.runs import (
    assert_same_weights,
    figures_by_round,
    finish,
    fit,
    killed,
    small_fedbeat,
    small_fedmd,
    start,
    weights,
)

NETWORK = fb.Blueprint("SmallCNN", dropout=0.2)
SOME_CLIENTS = fb.Plan(rounds=3, batch_size=16, participation=0.75)
METHODS = {
    "fedbeat": small_fedbeat(correct=SOME_CLIENTS),
    "fedmd": small_fedmd(with_pooled=True, with_control=True),
    "relay": toys.Relay(),
    "ledger": toys.Ledger(),
}


def data_of(sites):
    return fb.FederatedData(
        **sites, public=sites["test"], noise=fb.InstanceDependent(0.2), augment=fb.Augment(1, True)
    )


@pytest.fixture
def run(sites):
    return lambda name, **options: fit(METHODS[name], data_of(sites), NETWORK, **options)


def test_a_seed_gives_one_result_whatever_the_global_generator_did(run):
    first = run("fedbeat", seed=1)
    torch.manual_seed(99)
    assert_same_weights(first, run("fedbeat", seed=1))
    with pytest.raises(AssertionError):
        assert_same_weights(first, run("fedbeat", seed=2))


@pytest.mark.parametrize("name", ["fedbeat", "fedmd"])
def test_stage_by_stage_in_a_folder_that_moves_equals_one_go(run, name):
    whole = run(name)
    for stage in whole.finished:
        assert run(name, run_dir="parts", stage=stage).finished[-1] == stage
    shutil.move("parts", "moved")
    assert_same_weights(whole, run(name, run_dir="moved"))
    assert figures_by_round(whole) == figures_by_round("moved")


@pytest.mark.parametrize(
    ("name", "moments"),
    [
        (
            "fedbeat",
            [
                ("warmup", 2, "train"),
                ("extract", 1, "label"),
                ("estimate", 2, "train"),
                ("correct", 1, "brief"),
                ("correct", 3, "train"),
            ],
        ),
        (
            "fedmd",
            [
                ("public", 2, "train"),
                ("private", 1, "train"),
                ("private", 3, "hand_over"),
                ("collaborate", 2, "learn"),
                ("pooled", 2, "test"),
            ],
        ),
        ("relay", [("toy", 2, "relay")]),
        ("ledger", [("toy", 2, "deposit"), ("toy", 2, "reward"), ("toy", 3, "reward")]),
    ],
)
def test_a_run_killed_in_each_stage_resumes_to_the_same_end(run, name, moments):
    for moment in moments:
        killed(lambda callbacks: run(name, run_dir="killed", callbacks=callbacks), *moment)
    whole = run(name)
    assert_same_weights(whole, run(name, run_dir="killed"))
    assert figures_by_round(whole) == figures_by_round("killed")


def test_the_order_in_which_clients_run_does_not_matter(run, monkeypatch):
    def backwards(self, call, visits):
        replies = [self.answer(call, each.recipient, each.message) for each in visits[::-1]]
        return iter(replies[::-1])

    forwards = run("fedbeat")
    monkeypatch.setattr(worker.Worker, "deliver", backwards)
    assert_same_weights(forwards, run("fedbeat"))


SCRIPT = """
import json, sys
from tests.federation.test_same_weights import METHODS, NETWORK, data_of, fit

data = data_of({"source": "sites.npz", "test": "test.npz"})
for name, method in METHODS.items():
    fit(method, data, NETWORK, trainer=json.loads(sys.argv[1]), run_dir=name)
"""


def assert_each_equals_one_worker(run):
    for name in METHODS:
        alone = run(name)
        assert_same_weights(alone, name)
        assert figures_by_round(alone) == figures_by_round(name)


@pytest.mark.parametrize(
    "trainer",
    [
        '{"devices": 2}',
        pytest.param('{"devices": 3}', marks=pytest.mark.slow),
        pytest.param(
            '{"devices": 1, "workers_per_device": 3, "strategy": "ddp"}', marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.slow
def test_several_workers_with_unequal_clients_equal_one(run, tmp_path, trainer):
    (tmp_path / "script.py").write_text(SCRIPT)
    finish(start(trainer, program=["script.py"]))
    assert_each_equals_one_worker(run)


TWO_NODES = """
ip link set lo up
node() {
    "$0" -m torch.distributed.run --nnodes 2 --node-rank $1 --master-addr 127.0.0.1 \
        script.py '{"num_nodes": 2}'
}
export GLOO_SOCKET_IFNAME=lo
node 1 &
node 0 && wait $!
"""


@pytest.mark.slow
def test_two_nodes_under_torchrun_equal_one_worker(run, tmp_path):
    # torchrun listens on every interface, so it gets a network that has only loopback.
    if subprocess.run("unshare -rn ip link set lo up", shell=True).returncode:
        pytest.skip("needs a network namespace")
    (tmp_path / "script.py").write_text(SCRIPT)
    finish(start(program=[], within=["unshare", "-rn", "sh", "-c", TWO_NODES]))
    assert_each_equals_one_worker(run)


def test_a_method_may_visit_clients_in_turn(sites):
    # The clients east, north, south and west hold 41, 150, 90 and 9 samples.
    one_round = ((41 * 2 + 150) * 2 + 90) * 2 + 9
    run = fit(toys.Relay(), fb.FederatedData(**sites, holdout=0))
    assert weights(run)["toy/final.ckpt", "value"] == one_round * (16**2 + 16 + 1)


def test_a_method_may_exchange_twice_a_round_and_keep_private_state(sites):
    # In round r, a client's balance is r deposits and r - 1 bonuses, and the bonuses add up to 18.
    run = fit(toys.Ledger(), fb.FederatedData(**sites))
    assert weights(run)["toy/final.ckpt", "value"] == sum(4 * r + 18 * (r - 1) for r in (1, 2, 3))
    assert torch.load(run.checkpoint("toy", "north"))["balance"] == 3 + 3 * 5
    assert [path.name for path in run.checkpoint("toy", "north").parent.iterdir()] == ["final.ckpt"]
