"""Commands that could lose data, or mislead."""

import shutil
from pathlib import Path

import pytest

import fedbeat as fb
from tests.own import read_rows, write_patients, write_rows
from tests.runs import contents, fit

SHORT = fb.FedAvg(fb.Plan(rounds=1))


@pytest.fixture
def run():
    Path("data").mkdir()
    for name in ("north", "south"):
        write_patients(f"data/{name}.csv", count=30)
    return fit(SHORT, fb.FederatedData("data"), run_dir="run")


@pytest.mark.parametrize(
    "command",
    [
        "predict run --input data --output data/north.csv",
        "predict run --input new --output new/../new/out.csv",
        "audit run --output data/audit.csv",
        "export run --output run/train/figures.onnx",
    ],
)
def test_no_output_lands_in_the_data_or_the_run(run, cli, command):
    shutil.copytree("data", "new")
    before = contents(".")
    assert cli(command)[0] == 2
    with pytest.raises(fb.UserError, match="taken for data"):
        fb.audit(run).write("data/audit.csv")
    assert contents(".") == before


def test_rows_without_a_label_are_predicted_and_not_called_skipped(run, cli):
    write_rows("new.csv", [{**row, "label": ""} for row in read_rows("data/north.csv")])
    status, _, error = cli("predict run --input new.csv")
    assert (status, "Skipped" in error, len(read_rows("predictions.csv"))) == (0, False, 30)


def test_an_audit_whose_data_has_gone_names_the_flag(run, cli):
    Path("data").rename("moved")
    status, _, error = cli("audit run")
    assert (status, "--data.source" in error, "cifar" in error) == (2, True, False)
    assert cli("audit run --data.source moved")[0] == 0


def test_a_stray_file_and_a_strange_test_class_are_each_named_once(cli):
    Path("set").mkdir()
    Path("set/notes.md").touch()
    write_patients("set/train.csv", count=30)
    write_patients("set/test.csv", count=30, classes=("-1", "other"))
    status, _, error = cli("inspect set")
    assert (status, error.count("notes.md")) == (2, 1)
    assert "has classes that the training data lacks: ['other']" in error
