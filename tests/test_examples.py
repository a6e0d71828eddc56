"""The programs in examples/ run as they are."""

import runpy
from pathlib import Path

import pytest

import fedbeat as fb
from tests.own import read_rows
from tests.pretrained import bert
from tests.runs import ROOT, weights


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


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
