import os
import signal
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from tests.runs import Signal, Wiretap, assert_same_weights, contents, fit, small_fedbeat

PLAN = fb.Plan(rounds=2)
DATA = fb.FederatedData("digits", clients=2, samples_per_client=50, noise=fb.Symmetric(0.3))


def compare(methods, settings=DATA, callback=None, **options):
    trainer = partial(fb.FederatedTrainer, accelerator="cpu", callbacks=callback)
    options = {"run_dir": "all", "seeds": [1, 2], "workers": 1, **options}
    return fb.compare(methods, settings, "MLP", trainer=trainer, **options)


class Stages:
    """Notes each stage that is trained, in a file, since that may be in another process."""

    def __init__(self):
        self.path = Path("stages.txt").absolute()

    def on_stage_start(self, stage, rounds, done):
        with self.path.open("a") as file:
            print(stage, file=file)

    def count(self, stage):
        return self.path.read_text().split().count(stage)


@dataclass(frozen=True)
class Dies(fb.FedAvg):
    def stages(self, description, network):
        (stage,) = super().stages(description, network)
        return [Dying(stage.name, stage.plan, stage.module)]


class Dying(fb.Averaging):
    def round(self, server, state):
        os.kill(os.getpid(), signal.SIGKILL)


def test_within_a_seed_methods_get_the_same_data_and_first_weights():
    tap = Wiretap()
    methods = [fb.FedAvg(fb.Plan(rounds=1)), fb.GCE(fb.Plan(rounds=1))]
    runs = [entry.run for entry in compare(methods, callback=tap).entries]
    first = [sent.tensors for _, sent, _ in tap.of("train", "train")[::2]]
    prints = [run.data["fingerprint"]["data.source"] for run in runs]
    assert prints[0] == prints[1] != prints[2] == prints[3]
    torch.testing.assert_close(first[0], first[1], rtol=0, atol=0)
    assert not torch.equal(first[0]["network.head.weight"], first[2]["network.head.weight"])


@pytest.mark.slow
def test_workers_compute_a_shared_stage_once_and_go_on_past_a_killed_run():
    stages = Stages()
    methods = {
        "low": small_fedbeat(threshold=0.1),
        "killed": Dies(PLAN),
        "zero": small_fedbeat(threshold=0.0),
        "longer": small_fedbeat(threshold=0.0, correct=fb.Plan(rounds=4)),
    }
    comparison = compare(methods, callback=stages, seeds=[1], workers=2)
    counts = [stages.count(each) for each in ("warmup", "extract", "estimate", "correct")]
    assert counts == [1, 2, 2, 3]
    assert [(each.method, "died" in each.error) for each in comparison.failed] == [("killed", True)]
    assert_same_weights("all/longer/seed-1", fit(methods["longer"], DATA, "MLP", seed=1))


def test_a_bound_with_fedavgs_settings_does_not_take_its_training_over():
    stages = Stages()
    compare([fb.FedAvg(PLAN), fb.TrueLabels(PLAN)], callback=stages, seeds=[1])
    assert stages.count("train") == 2
    with pytest.raises(fb.UserError, match=r"train\.kind: was Averaging"):
        fit(fb.TrueLabels(PLAN), DATA, "MLP", seed=1, from_run="all/fedavg/seed-1")


def test_a_failed_run_is_named_and_lends_its_finished_stage():
    stages = Stages()
    methods = {"strict": small_fedbeat(threshold=1.0), "lax": small_fedbeat(threshold=0.0)}
    compare(methods, callback=stages, seeds=[1])
    (failed,) = fb.Comparison.open("all").failed
    assert (failed.method, stages.count("warmup")) == ("strict", 1)
    assert "No client extracted" in failed.error
    assert list(fb.Comparison.open("all").scores()) == ["lax"]


def test_it_resumes_skips_finished_runs_and_takes_more_seeds():
    class Stop(Signal):
        def on_round_end(self, row):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare([fb.FedAvg(PLAN)], callback=Stop("", 0, ""), seeds=[1])
    tap = Wiretap()
    compare([fb.FedAvg(PLAN)], callback=tap, seeds=[1])
    assert len(tap.of("train", "train")) == 2  # One round of two clients was left.
    before = contents("all/fedavg/seed-1")
    assert compare([fb.FedAvg(PLAN)]).scores()["FedAvg"].value.seeds == 2
    assert contents("all/fedavg/seed-1") == before


def test_a_stored_run_with_other_settings_is_never_shown_as_the_new_one():
    compare([fb.FedAvg(PLAN)], seeds=[1])
    before = contents("all")
    with pytest.raises(fb.UserError, match=r"(?s)FedAvg, seed 1.*rounds: was 2, now 3"):
        compare([fb.GCE(PLAN), fb.FedAvg(fb.Plan(rounds=3))], seeds=[1])
    assert contents("all") == before


def test_data_that_privacy_does_not_cover_is_refused_with_the_name_of_the_run():
    trainer = partial(fb.FederatedTrainer, privacy=fb.Privacy(epsilon=1))
    settings = {"ward": fb.FederatedData("rows.csv")}
    with pytest.raises(fb.UserError, match=r"FedAvg, ward, seed 1: .*--data\.classes"):
        fb.compare([fb.FedAvg(PLAN)], settings, run_dir="all", trainer=trainer)


def test_names_cannot_lead_out_of_the_folder():
    (entry,) = compare({"../../x": fb.FedAvg(PLAN)}, {"/": DATA}, seeds=[1]).entries
    assert entry.path == Path("all/x/seed-1")
