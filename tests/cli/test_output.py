"""Output that is cut off, cannot be encoded or finds no room."""

import io
import sys
from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.cli.main import main
from tests.own import write_patients
from tests.runs import finish, start

SHORT = "--method FedAvg --method.train.rounds 2 --trainer.devices 1"


@pytest.mark.parametrize(
    "command", ["configs", "fit --method.help FedBeat", f"fit --data.source patients.csv {SHORT}"]
)
def test_text_outside_the_code_page_is_escaped(monkeypatch, command):
    write_patients("patients.csv", count=30, classes=("猫", "犬"))
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252"))
    try:
        main(command.split())
    except SystemExit as exit:
        assert exit.code == 0
    sys.stdout.flush()
    assert b"\\u" in sys.stdout.buffer.getvalue()


@pytest.mark.slow
def test_a_run_outlives_its_reader_and_a_full_disk_is_named():
    write_patients("patients.csv", count=30)
    fit = f'"$0" -m fedbeat fit --data.source patients.csv {SHORT} --network.hidden [4000]'
    fit = fit.replace("--network", "--network MLP --network")
    script = f"{fit} --run_dir piped 2>&1 | head -1; ulimit -f 40; {fit} --run_dir full"
    output = finish(start(program=[], within=["sh", "-c", script]), status=2)
    assert fb.Run("piped").summary["finished"]
    assert "Cannot write full/train/last.ckpt: File too large" in output
    assert "Traceback" not in output and not list(Path("full").rglob("*.partial"))
