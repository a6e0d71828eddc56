"""More rounds for a run, and new options for the stages that have not begun."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.reports.revisions import describe_revisions
from fedbeat.runs import revisions
from fedbeat.runs.choices import choices_of
from tests.releases.archives import unpack
from tests.runs import Wiretap, contents, fit, killed, small_fedbeat, small_fedmd, weights
from tests.toys import Halving

FLAGS = "--data.source digits --data.clients 2 --data.samples_per_client 60 --network MLP"
FEDAVG = f"fit {FLAGS} --method FedAvg --method.train.rounds 2 --trainer.devices 1 --run_dir run"
MEMORY = {"server_optimizer": "adam", "compress": "topk", "personal": "head", "steps": Halving()}


def plan(rounds, **options):
    return fb.Plan(rounds, max_steps=2, lr=0.03, **options)


def fedmd(rounds):
    short = replace(plan(1), optimizer="Adam")
    collaborate = replace(short, rounds=rounds)
    return small_fedmd(public=short, private=short, collaborate=collaborate, with_control=True)


def joint(rounds):
    return fb.Calibrated(fb.JointTransition(plan(1), plan(rounds), annealing=0))


@pytest.fixture
def data(sites):
    return fb.FederatedData(**sites, public_share=0.2)


def assert_same_run(run, expected):
    found = {key: value for key, value in weights(run).items() if "earlier" not in key[0]}
    torch.testing.assert_close(found, weights(expected), rtol=0, atol=0)
    assert run.config == expected.config and run.summary["finished"]
    assert run.test_accuracy == expected.test_accuracy
    rows, expected_rows = (
        sorted((row["stage"], row["round"], row.get("loss")) for row in each.metrics)
        for each in (run, expected)
    )
    assert rows == expected_rows


@pytest.mark.parametrize(
    ("method", "trainer"),
    [
        (lambda rounds: fb.FedAvg(plan(rounds, participation=0.5)), {}),
        (lambda rounds: fb.FedAvg(plan(rounds)), MEMORY),
        (lambda rounds: fb.FedAvg(plan(rounds)), {"privacy": fb.Privacy(secure=True)}),
        (lambda rounds: small_fedbeat(correct=plan(rounds), keep_best=True), {}),
        (lambda rounds: small_fedbeat(warmup=plan(rounds), threshold=0), {}),
        (joint, {}),
        pytest.param(fedmd, {}, marks=pytest.mark.slow),
    ],
    ids=["sampled", "memory", "secure", "keep_best", "followers", "calibrated", "FedMD"],
)
def test_two_rounds_and_two_more_give_the_bits_of_four(data, method, trainer):
    run = partial(fit, data=data, network="MLP", trainer={**trainer, "devices": 1})
    before = weights(run(method(2), run_dir="run"))
    assert_same_run(run(method(4), run_dir="run"), run(method(4)))
    torch.testing.assert_close(weights("run/earlier/1"), before, rtol=0, atol=0)


def test_only_the_new_rounds_are_played_and_the_run_says_so(cli):
    assert cli(FEDAVG)[0] == 0
    first = fb.Run("run").metrics
    status, output, _ = cli("fit --run_dir run --method.train.rounds 4")
    assert status == 0 and "After round 2 of train" in output and "was 2, now 4" in output
    run = fb.Run("run")
    assert run.metrics[:2] == first and run.figure("rounds") == 4
    assert cli("report run")[0] == 0 and "was 2, now 4" in Path("report.html").read_text()
    assert fb.Run("run/earlier/1").figure("rounds") == 2 and cli("test run/earlier/1")[0] == 0


def test_from_run_goes_on_in_a_copy_and_resumes_there(data):
    run = partial(fit, data=data, network="MLP", trainer={**MEMORY, "devices": 1})
    run(fb.FedAvg(plan(2)), run_dir="run")
    before, tap = contents("run"), Wiretap()
    longer = partial(run, fb.FedAvg(plan(5)), run_dir="next", from_run="run")
    killed(lambda callbacks: longer(callbacks=callbacks), "train", 5, "train")
    assert_same_run(longer(callbacks=[tap]), run(fb.FedAvg(plan(5))))
    assert len(tap.of("train", "train")) == 4 and contents("run") == before


def test_a_stage_that_has_not_begun_takes_new_options(cli):
    flags = f"{FLAGS} --method.warmup.rounds 1 --trainer.devices 1 --run_dir run"
    assert cli(f"warmup {flags}")[0] == cli("extract --run_dir run")[0] == 0
    before = contents("run/warmup")
    assert cli("estimate --run_dir run --method.estimate.rounds 3")[0] == 0
    run = fb.Run("run")
    assert run.figure("estimate/rounds") == 3 and contents("run/warmup") == before
    assert run.config["method"]["init_args"]["estimate"]["rounds"] == 3
    assert not Path("run/earlier").exists()

    before = contents("run")
    status, _, error = cli("correct --run_dir run --method.warmup.rounds 2")
    assert status == 2 and "comes after warmup" in error and contents("run") == before


@pytest.mark.parametrize("rounds", [2, 4])
@pytest.mark.parametrize("step", ["_archive_run", "rewind_stage", "write_config"])
def test_a_revision_that_is_interrupted_goes_on_with_either_options(
    data, monkeypatch, step, rounds
):
    run = partial(fit, data=data, network="MLP", trainer={"devices": 1})
    run(joint(2), run_dir="run")
    original = getattr(revisions, step)

    def interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(revisions, step, interrupt)
        run(joint(4), run_dir="run")
    assert_same_run(run(joint(rounds), run_dir="run"), run(joint(rounds)))
    assert fb.Run("run/earlier/1").summary["finished"]
    assert describe_revisions(fb.Run("run"))[-1].endswith(f"now {rounds}.")


def test_each_earlier_run_tells_of_its_own_revisions(data):
    for rounds in (1, 2, 3):
        fit(fb.FedAvg(plan(rounds)), data, "MLP", trainer={"devices": 1}, run_dir="run")
    assert [len(fb.Run(f"run/earlier/{number}").revisions) for number in (1, 2)] == [0, 1]


@pytest.mark.slow
def test_a_stopped_stage_can_end_sooner_but_not_before_its_last_round(data):
    run = partial(fit, data=data, network="MLP", trainer={"devices": 1})
    stopped = partial(run, fedmd(9), run_dir="run")
    killed(lambda callbacks: stopped(callbacks=callbacks), "collaborate", 3, "learn")
    with pytest.raises(fb.UserError, match="collaborate has played 2 rounds already"):
        run(fedmd(2), run_dir="run")
    assert_same_run(run(fedmd(3), run_dir="run"), run(fedmd(3)))


def test_a_schedule_goes_on_where_the_longer_plan_stands(data, monkeypatch):
    fit(fb.FedAvg(plan(2, schedule="linear")), data, "MLP", run_dir="run")
    factors, lr_factor = set(), fb.Plan.lr_factor

    def record(self, round):
        factors.add(lr_factor(self, round))
        return lr_factor(self, round)

    monkeypatch.setattr(fb.Plan, "lr_factor", record)
    fit(fb.FedAvg(plan(4, schedule="linear")), data, "MLP", trainer={"devices": 1}, run_dir="run")
    assert factors == {0.5, 0.25}


def test_adapted_clients_are_adapted_to_the_longer_run():
    data = fb.FederatedData("digits", clients=1, samples_per_client=100, holdout=0.5)
    fb.adapt(fit(fb.FedAvg(plan(1)), data, "MLP", run_dir="run"))
    run = fit(fb.FedAvg(plan(3)), data, "MLP", run_dir="run")
    assert choices_of(run)["0"]["kept"] != "pending"
    assert fb.Run("run/adapted/clients/0/alone").figure("rounds") == 3


def follow_advice(cli, error, change):
    (flag,) = re.findall(r"--(?:config|from_run) [\w/.-]*\w", error)
    assert cli(f"fit {flag} {change} --run_dir new --trainer.devices 1")[0] == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("--method.train.lr 0.1", "only its number of rounds can change"),
        ("--method.train.rounds 1", "has played 2 rounds already"),
        ("--method.train.rounds 3 --seed_everything 1", "seed_everything: was 0, now 1"),
    ],
)
@pytest.mark.parametrize("place", ["--run_dir run", "--from_run run --run_dir new"])
def test_the_advice_of_a_refusal_works(cli, change, reason, place):
    cli(FEDAVG)
    before = contents("run")
    status, _, error = cli(f"fit {place} {change}")
    assert status == 2 and reason in error and contents("run") == before
    follow_advice(cli, error, change)


def test_from_run_is_advised_where_it_keeps_a_stage(cli):
    cli(f"warmup {FLAGS} --method.warmup.rounds 1 --method.correct.rounds 1 --run_dir run")
    cli("extract --run_dir run")
    error = cli("fit --run_dir run --method.ensemble 2")[2]
    assert "--from_run run, which keeps warmup." in error
    follow_advice(cli, error, "--method.ensemble 2")


def test_under_epsilon_more_rounds_are_refused_and_nothing_is_spent(cli):
    assert cli(f"{FEDAVG} --trainer.privacy.epsilon 8")[0] == 0
    before = contents("run")
    status, _, error = cli("fit --run_dir run --method.train.rounds 4")
    assert status == 2 and "ε was shared out" in error and contents("run") == before
    follow_advice(cli, error, "--method.train.rounds 4")


@pytest.mark.parametrize("place", ["--run_dir run", "--from_run run --run_dir new"])
def test_without_its_last_round_a_stage_goes_on_from_what_it_handed_over(cli, place):
    scaffold = FEDAVG.replace("FedAvg", "SCAFFOLD") + " --method.train.schedule constant"
    cli(scaffold)
    for path in (Path("run/train/last.ckpt"), *Path("run").rglob("round-*.ckpt")):
        path.unlink()
    assert cli(f"fit {place} --method.train.rounds 3 --trainer.devices 1")[0] == 0
    cli(f"{scaffold} --method.train.rounds 3 --run_dir whole")
    assert_same_run(fb.Run(place.split()[-1]), fb.Run("whole"))


@pytest.mark.parametrize(
    ("release", "name", "stage"),
    [("0.1.0", "text", "joint"), ("0.2.0", "jpeg", "joint"), ("0.2.0", "image", "correct")],
)
def test_a_run_that_a_release_finished_takes_more_rounds(cli, release, name, stage):
    unpack(release)
    before, rounds = weights(name), fb.Run(name).figure(f"{stage}/rounds") + 1
    status, _, error = cli(f"fit --run_dir {name} --method.{stage}.rounds {rounds}")
    assert status == 0, error
    assert fb.Run(name).figure(f"{stage}/rounds") == rounds and fb.audit(name).rows
    torch.testing.assert_close(weights(f"{name}/earlier/1"), before, rtol=0, atol=0)


def test_a_run_of_a_release_is_not_reopened_for_other_clients(cli):
    unpack("0.1.0")
    source = Path(fb.Run("table").config["data"]["source"])
    table = pd.read_csv(source)
    table[table["client"] != "east"].to_csv(source, index=False)
    before = contents("table")
    status, _, error = cli("fit --run_dir table --method.joint.rounds 99")
    assert status == 2 and "not the same" in error and contents("table") == before
