"""The programs in examples/ run as they are."""

import importlib
import math
import runpy
from pathlib import Path

import pytest

import fedbeat as fb
from tests.own import read_rows, write_patients
from tests.pretrained import bert
from tests.runs import ROOT, weights


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def last_number(capsys):
    return float(capsys.readouterr().out.split()[-1])


@pytest.mark.parametrize("name", ["new_aggregation_rule", "new_stage", "extend_averaging"])
def test_an_extension_learns_the_digits_far_above_chance(name, capsys):
    importlib.import_module(name).main()
    assert last_number(capsys) > 0.5


def test_the_new_learner_is_stacked_and_beats_a_coin(capsys):
    write_patients("patients.csv", count=60)
    importlib.import_module("new_learner").main("patients.csv")
    assert last_number(capsys) < math.log(2)


def test_the_made_up_patients_do_not_replace_a_users_file():
    Path("new.csv").write_text("mine")
    with pytest.raises(SystemExit, match="would replace"):
        importlib.import_module("patients").main()
    assert Path("new.csv").read_text() == "mine"


def test_the_new_noise_flips_half_of_one_class_in_ten_at_one_client_in_two(capsys):
    importlib.import_module("new_noise_model").main()
    assert last_number(capsys) == pytest.approx(1 / 2 / 10 / 2, abs=0.01)


def test_lora_trains_and_sends_the_adapters_and_the_head_alone(capsys):
    runpy.run_path(str(ROOT / "examples/lora.py"))["main"](bert(), "model")
    assert "joint 3" in capsys.readouterr().out
    run = fb.Run("runs/lora")
    stored = weights(run)
    changed = {
        name.removeprefix("network.")
        for file, name in stored
        if not stored["warmup/final.ckpt", name].equal(stored["joint/final.ckpt", name])
    }
    attention = "encoder.model.encoder.layer.0.attention.self"
    adapters = {
        f"{attention}.{layer}.lora_{factor}.default.weight"
        for layer in ("query", "value")
        for factor in "AB"
    }
    assert changed == {"head.weight", "head.bias", *adapters}
    trained_bytes = 4 * (4 * 8 * 8 + 2 * 8 + 2)
    clients = len(run.data["description"]["sizes"])
    assert trained_bytes < run.metrics[1]["bytes_down"] / clients < 1.1 * trained_bytes


@pytest.mark.slow
def test_lora_is_a_network_on_the_command_line(cli):
    data = f"--data.source {bert()} --data.encoder model --data.finetune true --data.clients 2"
    plans = "--method.warmup.rounds 1 --method.joint.rounds 1"
    status, _, error = cli("fit", data, "--network lora.LoRA --network.rank 2 --run_dir run", plans)
    assert status == 0, error
    status, _, error = cli("predict run --input data.csv --output labels.csv")
    assert status == 0, error
    assert {row["label"] for row in read_rows("labels.csv")} <= {"good", "bad"}
    assert len(read_rows("labels.csv")) == 60
    status, _, error = cli("export run --output model.onnx")
    assert (status, Path("model.onnx").exists()) == (0, True), error
