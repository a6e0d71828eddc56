"""The trainer's options for the way from clients' weights to the server's."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation.aggregation.compression import Half, Int8, TopK
from fedbeat.federation.aggregation.options import Aggregation, personal_names
from fedbeat.federation.aggregation.server_optimizers import ServerOptimizer
from fedbeat.federation.aggregation.updates import Update
from tests.runs import Wiretap, assert_same_weights, figures_by_round, fit, killed, small_fedbeat
from tests.toys import Halving, Number, Trimmed, ViewingNetwork

SHORT = fb.Plan(rounds=3, lr=0.03)
EVERYTHING = {"server_optimizer": "adam", "compress": "int8", "personal": "batch_norm", "clip": 5.0}


@dataclass(frozen=True)
class Stepping(fb.Stage):
    """Each client adds its number of samples to one weight, and sends sums beside it."""

    name: str = "toy"
    state_type = Number
    rounds = 2

    def start(self, server):
        return Number(torch.zeros(1))

    def round(self, server, state):
        like = {"counts": torch.zeros(2)}
        totals = server.aggregate(
            self.train, weights={"w": state.value}, like=like, numbers=["count"]
        )
        server.log("w", totals.weights["w"].item())
        server.log("counted", totals.tensors["counts"].sum().item())
        server.log("samples", totals.scalars["count"])
        return Number(totals.weights["w"])

    def train(self, client, message):
        size = len(client.train)
        tensors = {"w": message.weights["w"] + size, "counts": torch.tensor([size, 3.0 * size])}
        return fb.Message(tensors, {"count": size})


@dataclass(frozen=True)
class Toy(fb.Method):
    def stages(self, description, network):
        return [Stepping()]


MEAN = (150**2 + 90**2 + 41**2 + 9**2) / 290


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [MEAN, 2 * MEAN]),
        ({"merge": "median"}, [65.5, 131]),
        ({"clip": 9.0}, [9, 18]),
        ({"server_optimizer": "momentum"}, [MEAN, 2 * MEAN]),
        ({"server_optimizer": "momentum", "steps": Halving()}, [MEAN / 2, MEAN * 7 / 8]),
        ({"server_optimizer": "adam", "server_lr": 0.5}, [0.5, 1]),
        ({"steps": Trimmed()}, [65.5, 131]),
        ({"steps": [Halving(), Trimmed()]}, [65.5 / 2, 65.5 / 2 + 65.5 / 4]),
    ],
)
def test_totals_are_as_worked_out_by_hand(sites, options, expected):
    rows = fit(Toy(), fb.FederatedData(**sites, holdout=0), trainer=options).metrics
    assert [row["w"] for row in rows] == pytest.approx(expected, rel=1e-3)
    assert (rows[0]["samples"], rows[0]["counted"]) == (290, pytest.approx(290))


def test_yogi_follows_its_formula():
    yogi, memory = ServerOptimizer("yogi", lr=1.0), {}
    steps = [yogi.on_server(torch.tensor([each]), memory).item() for each in (2.0, 0.1)]
    mean, power = 0.5 * 1.0 + 0.5 * 0.1, 0.04 - 0.01 * 0.1**2
    second = mean / 0.75 / ((power / (1 - 0.99**2)) ** 0.5 + 0.04)
    assert steps == pytest.approx([2 / 2.04, second], rel=1e-4)


@pytest.mark.parametrize(
    ("codec", "most_bytes"), [(Half(), 0.5), (Int8(), 0.26), (TopK(0.1), 0.16)]
)
def test_a_codec_is_small_and_loses_little(codec, most_bytes):
    for size in (1000, 4096, 5001):
        vector = torch.randn(size) * 10.0 ** torch.randint(-3, 1, (1,))
        parts = codec.encode(vector)
        assert sum(each.nbytes for each in parts.values()) <= most_bytes * vector.nbytes
        error = (codec.decode(parts, size) - vector).norm() / vector.norm()
        assert error < (0.8 if isinstance(codec, TopK) else 0.01)


@pytest.mark.parametrize("compress", ["fp16", "int8", "topk"])
def test_what_compression_loses_arrives_later(compress):
    sent = {"w": torch.zeros(7, 9), "bn.running_var": torch.ones(2), "n": torch.tensor(3)}
    update, memory, missing = Update(sent, Aggregation(compress=compress)), {}, 0
    for _ in range(20):
        trained = {"w": torch.randn(7, 9), "bn.running_var": torch.rand(2), "n": torch.tensor(9)}
        arrived = update.decode(fb.Message(update.encode(trained, memory)))
        assert all(torch.equal(arrived[name], trained[name]) for name in ("bn.running_var", "n"))
        missing = missing + trained["w"] - arrived["w"]
    torch.testing.assert_close(missing.flatten(), memory["feedback"]["residue"])


def test_logged_bytes_are_those_of_the_messages_and_int8_saves_most(sites):
    totals = {}
    for compress in (None, "int8"):
        tap, method = Wiretap(), fb.JointTransition(SHORT, SHORT)
        run = fit(method, fb.FederatedData(**sites), "MLP", [tap], {"compress": compress})
        totals[compress] = run.figure("bytes_up")
        assert totals[compress] == sum(each[4].nbytes for each in tap.messages)
        assert run.figure("bytes_down") == sum(each[3].nbytes for each in tap.messages)
    assert totals["int8"] < 0.3 * totals[None]


def test_scores_and_the_best_round_see_the_servers_step(sites):
    tap, method = Wiretap(), fb.FedAvg(SHORT, keep_best=True)
    run = fit(method, fb.FederatedData(**sites), "MLP", [tap], {"server_optimizer": "yogi"})
    scored, trained = ([sent for _, sent, _ in tap.of("train", t)] for t in ("validate", "train"))
    torch.testing.assert_close(scored[0].tensors, trained[4].tensors, rtol=0, atol=0)
    best = scored[4 * (run.figure("chosen_round") - 1)].tensors
    torch.testing.assert_close(torch.load(run.checkpoint("train"))["state_dict"], best)


@pytest.mark.parametrize(
    ("method", "stage"),
    [
        (small_fedbeat(threshold=0), "correct"),
        (fb.JointTransition(SHORT, replace(SHORT, participation=0.5)), "joint"),
        (fb.SCAFFOLD(replace(SHORT, momentum=0)), "train"),
    ],
)
def test_all_options_together_survive_a_kill_and_more_workers(sites, method, stage):
    options = {**EVERYTHING, "steps": Halving(), "threads": 1}
    run = partial(fit, method, fb.FederatedData(**sites), ViewingNetwork)
    whole = run(trainer={**options, "devices": 2}, run_dir="whole")
    killed(lambda callbacks: run(callbacks, options, run_dir="cut"), stage, 3, "train")
    assert_same_weights(whole, run(trainer=options, run_dir="cut"))
    assert figures_by_round("whole") == figures_by_round("cut")
    assert all(len(list(steps.iterdir())) == 1 for steps in Path("whole").rglob("steps"))


def test_personal_weights_never_leave_and_serve_predict_audit_and_export(sites, cli):
    tap, method = Wiretap(), fb.JointTransition(SHORT, SHORT)
    run = fit(method, fb.FederatedData(**sites), ViewingNetwork, [tap], {"personal": "head"})
    left = {name for *_, reply in tap.messages for name in reply.tensors}
    assert "network.conv.weight" in left and not any("out" in name for name in left)
    test = np.load(sites["test"])
    for client, own in run.summary["stages"]["joint"]["clients"].items():
        predicted = fb.Predictor(run, client).probabilities(test["x"]).argmax(1)
        assert (predicted == test["y"]).mean() == pytest.approx(own["test_accuracy"])
    assert run.by_client["north"]["joint"] > 0.6 > run.by_client["west"]["joint"]
    status, _, error = cli("predict", run.path, "--input", sites["test"])
    assert (status, "--client" in error) == (2, True)
    assert cli("audit", run.path)[0] == cli("export", run.path, "--client north")[0] == 0
    assert cli("test", run.path)[0] == 0


def test_patterns_name_weights():
    names = ["network.0.weight", "network.1.weight", "network.1.running_mean", "network.2.bias"]
    assert personal_names(names, ["batch_norm"]) == names[1:3]
    assert personal_names(names, ["head", "*.0.*"]) == [names[0], names[3]]


@dataclass(frozen=True)
class Polish(fb.Stage):
    name: str = "polish"

    def round(self, server, state):
        server.merger()
        return state


@dataclass(frozen=True)
class MergesByItself(fb.Method):
    def stages(self, description, network):
        return [Polish()]


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        (fb.FedAvg(SHORT), {"personal": "batch_norm"}, "matches no weight"),
        (fb.FedAvg(SHORT), {"personal": "*"}, "no weight to share"),
        (fb.FedAvg(SHORT), {"server_lr": 0.1}, "needs --trainer.server_optimizer"),
        (fb.FedAvg(SHORT), {"steps": Trimmed(), "merge": "median"}, "Only one"),
        (MergesByItself(), {"compress": "int8"}, "polish merges single replies itself"),
        (fb.SCAFFOLD(SHORT), {}, "momentum of 0"),
    ],
)
def test_options_that_cannot_apply_are_refused(sites, method, options, cause):
    with pytest.raises(fb.UserError, match=cause):
        fit(method, fb.FederatedData(**sites), "MLP", trainer=options)


def test_a_step_comes_by_class_path_and_is_part_of_the_run(sites, cli):
    flags = (
        f"fit --data.source {sites['source']} --method FedAvg --method.train.rounds 1 --run_dir r"
    )
    assert cli(flags, "--trainer.steps tests.toys.Trimmed --trainer.personal head")[0] == 0
    assert cli("fit --run_dir r")[0] == 0
    status, _, error = cli(flags, "--trainer.personal head")
    assert (status, "trainer.steps" in error) == (2, True)


@pytest.mark.parametrize(
    "method",
    [
        fb.FedAvg(fb.Plan(rounds=10, participation=0.1), keep_best=True),
        fb.JointTransition(*(fb.Plan(rounds=each, participation=0.1) for each in (3, 10))),
    ],
)
def test_held_out_scoring_follows_participation(method):
    data = fb.FederatedData("digits", clients=100, test_samples=1)
    scored, plain = (fit(method, each, "MLP") for each in (data, replace(data, holdout=0)))
    assert all("holdout_agreement" in row for row in scored.metrics if row["stage"] != "balance")
    assert scored.figure("bytes") <= 1.5 * plain.figure("bytes")


def test_a_score_that_rides_along_belongs_to_the_weights_that_were_sent():
    tap, method = Wiretap(), fb.FedAvg(fb.Plan(rounds=5, lr=3.0, participation=0.5), True)
    run = fit(method, fb.FederatedData("digits", clients=4), "MLP", [tap])
    chosen, scores = run.figure("chosen_round"), [row["holdout_agreement"] for row in run.metrics]
    assert chosen < 4 and scores[chosen] == max(scores[1:])
    sent = tap.of("train", "train")[2 * chosen][1].tensors
    torch.testing.assert_close(torch.load(run.checkpoint("train"))["state_dict"], sent)
