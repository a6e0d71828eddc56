"""The two promises: what a release offered stays, and what it stored opens."""

import json
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fedbeat as fb
from tests.own import read_rows
from tests.releases import program, record
from tests.runs import contents

VERSIONS = ["0.1.0", "0.2.0"]


@pytest.fixture(params=VERSIONS)
def stored(request):
    """Unpacks a release's folders here, and gives what that release made of them."""
    with tarfile.open(record.HERE / f"{request.param}.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def expected_of(stored, name):
    if name not in stored["runs"]:
        pytest.skip("That release had no such run.")
    return stored["runs"][name]


def assert_predicts(run_dir, expected, tolerance=1e-5, client=None):
    found = fb.Predictor(run_dir, client).probabilities(expected["input"])
    np.testing.assert_allclose(found, expected["gives"], atol=tolerance)


def test_a_program_written_against_the_first_release_runs():
    program.main()


@pytest.mark.parametrize("name", ["table", "text", "image", "fedmd", "north", "terms", "epsilon"])
def test_a_finished_run_predicts_audits_reports_and_exports(stored, cli, name):
    expected, before = expected_of(stored, name), contents(name)
    assert_predicts(name, expected)
    client = "--client north" if name == "fedmd" else "--output model.onnx"
    for command in ("audit", "--output", "new-audit.csv"), ("report",), ("export", client):
        status, _, error = cli(command[0], name, *command[1:])
        assert (status, "no longer" in error) == (0, False), error
    outputs = onnxruntime.InferenceSession("model.onnx").get_outputs()
    assert outputs[0].shape[1] == len(expected["gives"][0])
    assert contents(name) == before


@pytest.mark.parametrize("name", record.RUNS)
@pytest.mark.parametrize("by", ["its folder", "the same command"])
def test_a_run_resumes_as_it_began(stored, cli, name, by):
    expected, method = expected_of(stored, name), fb.Run(name).summary["method"]
    flags = [expected["flags"]] * (by == "the same command")
    status, _, error = cli("fit", *flags, record.ONE_THREAD, "--run_dir", name)
    assert status == 0, error
    assert fb.Run(name).summary["finished"] and fb.Run(name).summary["method"] == method
    assert_predicts(name, expected, tolerance=2e-3)  # Training rounds differently by processor.


def test_an_adapted_client_keeps_its_model(stored):
    assert_predicts("adapted", expected_of(stored, "adapted"), client="north")


def test_a_stored_config_gives_its_run_again(stored, cli):
    status, _, error = cli("fit --config table/config.yaml --run_dir again", record.ONE_THREAD)
    assert status == 0, error
    assert_predicts("again", stored["runs"]["table"], tolerance=2e-3)


def test_a_coordinators_folder_predicts_tests_and_reports(stored, cli):
    assert_predicts("coordinator", stored["runs"]["north"])
    assert cli("test coordinator --data.test patients.csv")[0] == cli("report coordinator")[0] == 0


@pytest.mark.slow
def test_a_stopped_federation_resumes(stored):
    record.federation("stopped-")
    assert_predicts("stopped-north", stored["runs"]["north"], tolerance=2e-3)


def test_a_comparison_opens_and_finds_its_runs_finished(stored, cli):
    table = read_rows("comparison/table.csv")
    status, _, error = cli("compare --config comparison.yaml --run_dir comparison")
    assert (status, "of which 4 are finished" in error) == (0, True), error
    assert [row["mean"] for row in read_rows("comparison/table.csv")] == [r["mean"] for r in table]
    assert cli("report comparison")[0] == 0


def test_a_reviewed_audit_corrects_labels_and_is_not_replaced(stored, cli):
    rows = read_rows("reviewed.csv")
    changes = sum(row["corrected"] not in ("", "drop", row["label"]) for row in rows)
    status, _, error = cli("inspect patients.csv --data.corrections reviewed.csv")
    assert (status, f"changes {changes} labels, and drops 1 rows" in error) == (0, True), error
    assert cli("audit table --output reviewed.csv")[0] == 2


def test_every_output_keeps_its_columns(stored):
    Path("comparison").rename("earlier")
    Path("table").rename("table-earlier")
    method = fb.Run("table-earlier").summary["method"]
    flags = record.short(method) if method in record.PLANS else f"--method {method}"
    record.run(f"fit {record.TABLE} {flags} --run_dir table")
    for name, columns in record.record_outputs().items():
        assert set(stored["columns"][name]) <= set(columns), name
