import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation import trainer
from fedbeat.runs.lock import locked
from tests.runs import (
    Wiretap,
    assert_same_weights,
    contents,
    figures_by_round,
    fit,
    killed,
    small_fedbeat,
)


@pytest.fixture
def data(sites):
    return fb.FederatedData(**sites, noise=fb.Symmetric(0.2))


@pytest.fixture
def run(data):
    return fit(small_fedbeat(), data, run_dir="run")


def test_the_summary_and_the_metrics_keep_their_contract(run):
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["format_version"], summary["method"]) == (3, "FedBeat")
    assert list(summary["stages"]) == ["warmup", "extract", "estimate", "correct"]
    assert summary["test_accuracy"] == summary["stages"]["correct"]["test_accuracy"]
    assert summary["test_accuracy"] == run.metrics[-1]["test_accuracy"]
    assert summary["seconds"] == pytest.approx(sum(row["seconds"] for row in run.metrics))
    assert Path("run/metrics.csv").read_text().startswith("stage,round,seconds,loss,")
    assert [row["round"] for row in run.metrics] == [1, 2, 3, 1, 1, 2, 3, 1, 2, 3]
    assert {"client/north/loss", "client/west/holdout_agreement"} <= run.metrics[0].keys()
    may_go_on = {path.parent.name for path in Path("run").rglob("last.ckpt")}
    assert may_go_on == {"warmup", "estimate", "correct"}


@pytest.mark.parametrize(
    ("stage", "kind"),
    [
        ("warmup", fb.NoisyClassifier),
        ("extract", fb.NoisyClassifier),
        ("estimate", fb.TransitionEstimator),
        ("correct", fb.CorrectedClassifier),
    ],
)
def test_a_final_checkpoint_loads_with_its_module(run, stage, kind):
    module = kind.load_from_checkpoint(run.checkpoint(stage), weights_only=True)
    stored = torch.load(run.checkpoint(stage), weights_only=True)
    torch.testing.assert_close(dict(module.state_dict()), stored["state_dict"], rtol=0, atol=0)


def test_a_checkpoint_cannot_make_a_module_call_just_anything(run, tmp_path):
    stored = torch.load(run.checkpoint("warmup"))
    stored["hyper_parameters"]["network"] = {
        "class_path": "os.makedirs",
        "init_args": {"name": "marker"},
    }
    torch.save(stored, "forged.ckpt")
    with pytest.raises(fb.UserError, match="subclass of Module"):
        fb.NoisyClassifier.load_from_checkpoint("forged.ckpt")
    assert not (tmp_path / "marker").exists()


def test_a_finished_run_is_not_trained_again_and_its_data_may_move(run, data):
    tap = Wiretap()
    moved = replace(data, source=Path(data.source).rename("elsewhere.npz"))
    again = fit(small_fedbeat(), moved, callbacks=[tap], run_dir="run")
    assert not tap.messages
    assert again.config["data"]["source"] == str(Path("elsewhere.npz").absolute())


def test_changed_options_are_refused_by_name_and_the_run_is_unharmed(run, data):
    before = contents("run")
    changes = {
        "method.threshold: was 0.12, now 0.3": (small_fedbeat(threshold=0.3), data, None, 0),
        "method: was fedbeat.FedBeat, now fedbeat.FedAvg": (fb.FedAvg(), data, None, 0),
        "data.noise.rate": (small_fedbeat(), replace(data, noise=fb.Symmetric(0.3)), None, 0),
        "network: was None": (small_fedbeat(), data, "MLP", 0),
        "seed_everything: was 0, now 1": (small_fedbeat(), data, None, 1),
    }
    for message, (method, other, network, seed) in changes.items():
        with pytest.raises(fb.UserError, match=message):
            fit(method, other, network, run_dir="run", seed=seed)
    assert contents("run") == before


def test_one_changed_pixel_is_refused(run, data):
    arrays = dict(np.load(data.source))
    arrays["x"][7, 3, 3] += 1
    np.savez(data.source, **arrays)
    with pytest.raises(fb.UserError, match=r"data\.source: its samples or labels are not the same"):
        fit(small_fedbeat(), data, run_dir="run")


def test_from_run_starts_a_new_threshold_on_the_same_warmup(run, data):
    before, tap, method = contents("run"), Wiretap(), small_fedbeat(threshold=0.3)
    fit(method, data, callbacks=[tap], run_dir="next", from_run="run", stage="extract")
    resumed = fit(method, data, callbacks=[tap], run_dir="next")
    assert "warmup" not in {stage for stage, *_ in tap.messages}
    fresh = fit(method, data)
    assert_same_weights(resumed, fresh)
    assert figures_by_round(resumed) == figures_by_round(fresh)
    assert contents("run") == before


def test_fit_from_run_takes_over_the_stages_that_a_change_leaves_alone(run, data):
    tap = Wiretap()
    fit(small_fedbeat(correct=fb.Plan(rounds=1)), data, callbacks=[tap], from_run="run")
    assert {stage for stage, *_ in tap.messages} == {"correct"}


def test_from_run_refuses_a_stage_that_ran_with_other_settings(run, data):
    with pytest.raises(fb.UserError, match=r"extract\.threshold: was 0\.12, now 0\.3"):
        fit(small_fedbeat(threshold=0.3), data, run_dir="next", from_run="run", stage="correct")
    assert not Path("next").exists()


@pytest.mark.parametrize(
    "name", ["warmup/final.ckpt", "extract/clients/north/final.ckpt", "correct/last.ckpt"]
)
@pytest.mark.parametrize("damage", ["cut", "flip", "empty"])
def test_a_damaged_checkpoint_is_named_before_training(data, name, damage):
    def run(callbacks):
        fit(small_fedbeat(), data, "MLP", callbacks, run_dir="run")

    killed(run, "correct", 2, "train")
    path = Path("run", name)
    content = bytearray(path.read_bytes())
    content[content.index(b"format_version")] ^= 1
    path.write_bytes({"cut": path.read_bytes()[:-30], "flip": content, "empty": b""}[damage])
    before = contents("run")
    with pytest.raises(fb.UserError, match=f"{name} is damaged"):
        run([])
    assert contents("run") == before


def test_two_processes_cannot_write_one_run(data):
    with locked(Path("run")), pytest.raises(fb.UserError, match="Another process"):
        fit(small_fedbeat(), data, run_dir="run")


def test_a_folder_of_other_things_is_left_alone(data):
    Path("project").mkdir()
    Path("project/metrics.csv").write_text("mine")
    with pytest.raises(fb.UserError, match="not a fedbeat run"):
        fit(small_fedbeat(), data, run_dir="project")
    assert Path("project/metrics.csv").read_text() == "mine"


def test_a_config_that_the_user_put_in_the_folder_is_used_and_kept(cli):
    text = "data: {source: digits}  # mine\nmethod: tests.toys.Relay"
    Path("run").mkdir()
    Path("run/config.yaml").write_text(text)
    assert cli("fit --run_dir run")[0] == 0
    assert Path("run/config.given.yaml").read_text() == text


def test_a_run_of_a_later_format_is_refused(run, data):
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("format_version: ", "format_version: 9"))
    with pytest.raises(fb.UserError, match="Upgrade fedbeat"):
        fit(small_fedbeat(), data, run_dir="run")


def test_any_text_can_name_a_client(sites, tmp_path):
    arrays = dict(np.load(sites["source"]))
    names = ["../../up", "A", "a", '=1+1,\n"x"', "日本" * 200]
    np.savez("odd.npz", x=arrays["x"], y=arrays["y"], client=np.resize(names, 290))
    run = fit(small_fedbeat(threshold=0), fb.FederatedData("odd.npz"), run_dir="run")
    assert len({path.name.lower() for path in Path("run/extract/clients").iterdir()}) == 5
    assert all(f"client/{name}/loss" in run.metrics[0] for name in names)
    assert not (tmp_path / "run" / "up").exists()


def test_runs_that_start_in_the_same_second_get_folders_of_their_own(monkeypatch):
    monkeypatch.setattr(trainer.time, "strftime", lambda _: "noon")
    assert len({trainer.new_run_dir(fb.FedAvg()) for _ in range(5000)}) == 5000
