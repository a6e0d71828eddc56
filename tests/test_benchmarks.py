import shutil
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from benchmarks.measuring import Setup, measure
from benchmarks.parties import largest_difference
from benchmarks.real import __main__ as real
from benchmarks.workloads import Workload
from tests.own import write_patients
from tests.runs import ROOT, fit


@pytest.mark.slow
def test_the_bare_loop_and_fedbeat_learn_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    workload = Workload("SmallCNN", clients=4, samples=300, cohort=4, rounds=8, source="digits")
    workload.write(tmp_path)
    for loop in ("bare", "ours"):
        assert measure(Setup(loop, 1), workload, tmp_path).accuracy > 0.9


def test_the_table_of_real_data_has_a_row_for_each_set_in_a_folder(monkeypatch, capsys):
    Path("sets").mkdir()
    write_patients("sets/patients.csv", count=90)
    monkeypatch.setattr("sys.argv", ["real", "sets", "--seeds", "1"])
    monkeypatch.setattr("logging.disable", lambda level: None)
    real.main()
    name, auroc, rival, *_ = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert name == "patients" and float(auroc.split()[0]) == pytest.approx(float(rival), abs=0.1)


def test_the_comparison_of_two_runs_sees_one_changed_weight():
    write_patients("own.csv", count=60)
    run = fit(fb.FedAvg(fb.Plan(rounds=1)), fb.FederatedData("own.csv"), trainer={"devices": 1})
    copy = shutil.copytree(run.path, Path("copy"))
    assert largest_difference(run.path, copy) == 0
    checkpoint = torch.load(copy / "train/final.ckpt")
    next(iter(checkpoint["state_dict"].values())).view(-1)[0] += 0.5
    torch.save(checkpoint, copy / "train/final.ckpt")
    assert largest_difference(run.path, copy) == pytest.approx(0.5, abs=1e-4)
