"""What a release stored still opens, and gives the results that the release itself recorded."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from scipy import stats

import fedbeat as fb
from fedbeat.inference.label_scores import CREDENCE
from fedbeat.runs.migration import migrate_config
from tests.own import read_rows, write_rows
from tests.releases import archives, program, record
from tests.releases.archives import RUNS_BY_RELEASE, stored_runs, unpack
from tests.releases.commands import ONE_THREAD, audited, federate, predictions, run
from tests.runs import contents

SIMULATED = {*record.FITS, *record.REVIEWS, "checked"}
FINISHED = (SIMULATED - set(record.STOPS)) | {"north", "spent-north", "spent-south"}
# An export takes seconds, so only one run of each kind is tried.
KINDS_OF_MODEL = {"table", "text", "image", "fedmd", "north", "terms", "epsilon"}
KINDS_OF_MODEL |= {"number", "survival", "labels", "glm", "checked"}
KINDS_OF_INPUT = {
    "excel",
    "json",
    "jpeg",
    "parts",
    "many-classes",
    "visits",
    "page-by-row",
    "study",
}
# Today's readers take these shards for one table, and no longer for three clients.
READ_OTHERWISE = {"shards"}
# These were stopped in a stage of Auto or BoostedTrees that no longer exists.
RESTARTED = {("0.2.0", name) for name in record.STOPS if name not in ("steps", "secure")}
# Their scores before any check were not hedged, and without a T ignored the classes' shares.
UNHEDGED = {"0.1.0", "0.2.0"}
AFTER_LOADING = 1e-5
# Training rounds differently by processor, which has moved Auto's probabilities by up to 0.0024.
AFTER_TRAINING = 1e-2


@pytest.fixture(params=RUNS_BY_RELEASE)
def stored(request):
    return unpack(request.param)


def assert_predicts(run_dir, expected, tolerance=AFTER_LOADING, client=None):
    found = predictions(run_dir, expected["input"], client)
    np.testing.assert_allclose(found, expected["gives"], atol=tolerance)


def assert_audits(run_dir, expected, tolerance=AFTER_LOADING):
    found, recorded = audited(run_dir), expected["audit"]
    assert (found["row"], found["label"]) == (recorded["row"], recorded["label"])
    if expected["release"] not in UNHEDGED:
        np.testing.assert_allclose(found["score"], recorded["score"], atol=tolerance)
    elif fb.Run(run_dir).summary["method"] in ("Auto", "FedBeat", "JointTransition"):
        hedged = CREDENCE * np.array(recorded["score"])
        np.testing.assert_allclose(found["score"], hedged, atol=tolerance)
    else:
        assert stats.spearmanr(found["score"], recorded["score"]).statistic > 0.7


def assert_predicts_alike(run_dir, expected):
    """For a model that today's rules have trained on the same data as the recorded one."""
    probabilities = fb.Predictor(run_dir).probabilities(expected["input"])
    assert np.corrcoef(probabilities[:, 1], np.array(expected["gives"])[:, 1])[0, 1] > 0.8


def test_every_archive_is_listed():
    assert set(archives.HERE.glob("*.tar.xz")) == set(map(archives.archive_of, RUNS_BY_RELEASE))


@pytest.mark.parametrize("release", RUNS_BY_RELEASE)
def test_an_archive_holds_the_runs_of_its_release(release):
    assert set(unpack(release)["runs"]) == set(RUNS_BY_RELEASE[release])
    assert [name for name in RUNS_BY_RELEASE[release] if not Path(name).is_dir()] == []


def test_a_program_written_against_the_first_release_runs():
    program.main()


@pytest.mark.parametrize(("release", "name"), stored_runs(FINISHED - READ_OTHERWISE))
def test_a_finished_run_predicts_and_audits_as_it_did(release, name, caplog):
    expected, before = unpack(release)["runs"][name], contents(name)
    assert_predicts(name, expected)
    assert_audits(name, expected)
    assert "no longer" not in caplog.text and contents(name) == before


@pytest.mark.parametrize(("release", "name"), stored_runs(READ_OTHERWISE))
def test_rows_that_are_read_otherwise_today_are_audited_as_changed_data(release, name, caplog):
    expected = unpack(release)["runs"][name]
    assert_predicts(name, expected)
    assert audited(name)["label"] == expected["audit"]["label"]
    assert "no longer quite that" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), stored_runs(KINDS_OF_MODEL | KINDS_OF_INPUT))
def test_a_finished_run_writes_its_audit_report_and_export(release, name, cli):
    expected, before = unpack(release)["runs"][name], contents(name)
    client = "--client north" if name == "fedmd" else "--output model.onnx"
    for command in ("audit", "--output", "new-audit.csv"), ("report",), ("export", client):
        status, _, error = cli(command[0], name, *command[1:])
        assert (status, "no longer" in error) == (0, False), error
    outputs = onnxruntime.InferenceSession("model.onnx").get_outputs()
    assert outputs[0].name != "probabilities" or outputs[0].shape[1] == len(expected["gives"][0])
    assert contents(name) == before


@pytest.mark.parametrize(("release", "name"), stored_runs(SIMULATED & FINISHED))
def test_a_finished_run_says_so_and_stays_as_it_is(release, name, cli):
    expected, before = unpack(release)["runs"][name], contents(name)
    for flags in ([], [expected["flags"]]):
        status, _, error = cli("fit", *flags, ONE_THREAD, "--run_dir", name)
        assert (status, "finished already" in error) == (0, True), error
        assert ("not read as it was" in error) == (name in READ_OTHERWISE)
    assert contents(name) == before


@pytest.mark.parametrize(("release", "name"), stored_runs(record.STOPS))
@pytest.mark.parametrize("by", ["its folder", "the same command"])
@pytest.mark.slow
def test_a_stopped_run_goes_on_and_keeps_its_finished_stages(release, name, by, cli, caplog):
    expected, stopped = unpack(release)["runs"][name], fb.Run(name)
    method, finished = stopped.summary["method"], stopped.finished
    files = [contents(Path(name, stage)) for stage in finished]
    rows = [row for row in stopped.metrics if row["stage"] in finished]

    flags = [expected["flags"]] * (by == "the same command")
    status, _, error = cli("fit", *flags, ONE_THREAD, "--run_dir", name)
    assert (status, "not read as it was" in error) == (0, False), error
    run = fb.Run(name)
    assert run.summary["finished"] and run.summary["method"] == method
    assert run.finished[: len(finished)] == finished and run.metrics[: len(rows)] == rows
    assert [contents(Path(name, stage)) for stage in finished] == files
    assert ("starts again" in error) == ((release, name) in RESTARTED)
    if (release, name) in RESTARTED:
        assert_predicts_alike(name, expected)
        assert audited(name)["row"] == expected["audit"]["row"]
    else:
        assert_predicts(name, expected, AFTER_TRAINING)
        assert_audits(name, expected, AFTER_TRAINING)
    assert "no longer quite" not in caplog.text


@pytest.mark.parametrize("stored", ["0.1.0", "0.2.0"], indirect=True)
def test_an_earlier_fedmd_goes_on_without_the_correction(stored, cli):
    flags = f"{stored['runs']['fedmd']['flags']} {ONE_THREAD} --run_dir fedmd"
    assert cli("control", flags)[0] == 0
    status, _, error = cli("fit", flags, "--method.collaborate.rounds 5")
    assert status == 0, error
    run = fb.Run("fedmd")
    assert run.config["method"]["init_args"]["correct"] is False
    assert run.details("collaborate")["settings"]["kind"] == "Collaborate"


def test_a_config_that_relabelled_now_corrects():
    method = {"class_path": "fedbeat.FedMD", "init_args": {"relabel": True}}
    migrated = migrate_config({"format_version": 2, "method": method})
    assert migrated["method"]["init_args"] == {"correct": True}


def test_a_stopped_run_refuses_data_with_other_clients(stored, cli):
    rows = read_rows("patients.csv")
    write_rows("patients.csv", [row for row in rows if row["client"] != "east"])
    status, _, error = cli("fit --run_dir stopped", ONE_THREAD)
    assert (status, "are not the same" in error) == (2, True), error


@pytest.mark.slow
def test_a_finished_run_is_adapted_and_updated(stored, cli):
    assert cli("adapt table")[0] == 0
    status, output, error = cli("fit --init_from table --run_dir next", ONE_THREAD)
    assert (status, "Adapted again" in error) == (0, True), error
    assert "The new one is" in output or "has trained on all the rows" in error


@pytest.mark.parametrize(("release", "name"), stored_runs({"adapted"}))
def test_an_adapted_client_keeps_its_model(release, name):
    expected = unpack(release)["runs"][name]
    assert_predicts(name, expected, client="north")
    assert_audits(name, expected)


@pytest.mark.slow
def test_a_stored_config_starts_a_new_run_by_todays_rules(stored, cli):
    status, _, error = cli("fit --config table/config.yaml --run_dir again", ONE_THREAD)
    assert status == 0, error
    assert fb.Run("again").config["method"] == fb.Run("table").config["method"]
    assert_predicts_alike("again", stored["runs"]["table"])


def test_a_coordinators_folder_predicts_tests_and_reports(stored, cli):
    assert_predicts("coordinator", stored["runs"]["north"])
    assert cli("test coordinator --data.test patients.csv")[0] == cli("report coordinator")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), stored_runs({"north", "visits-north"}))
def test_a_stopped_federation_resumes(release, name):
    expected = unpack(release)["runs"][name]
    prefix, sites = {
        "north": ("stopped-", record.PATIENT_SITES),
        "visits-north": ("visits-", record.VISIT_SITES),
    }[name]
    federate(prefix, sites)
    if "learners" in fb.Run(f"{prefix}north").finished:
        assert_predicts_alike(f"{prefix}north", expected)
    else:
        assert_predicts(f"{prefix}north", expected, AFTER_TRAINING)
        assert_audits(f"{prefix}north", expected, AFTER_TRAINING)


@pytest.mark.slow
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


@pytest.mark.parametrize(("release", "name"), stored_runs(record.REVIEWS))
def test_a_stored_review_applies_to_a_new_run_on_its_data(release, name, cli):
    unreviewed = unpack(release)["runs"][record.REVIEWS[name]]
    labels = dict(zip(unreviewed["audit"]["row"], unreviewed["audit"]["label"], strict=True))
    verdicts = {
        int(line["row"]): line["corrected"].removeprefix("'")
        for line in read_rows(f"{name}.csv")
        if line["corrected"]
    }
    assert any(verdict not in ("drop", labels[row]) for row, verdict in verdicts.items())

    review = f"--data.corrections {name}.csv --run_dir new"
    status, _, error = cli("fit", unreviewed["flags"], review, ONE_THREAD)
    assert status == 0, error
    found = audited("new")
    kept = {row: label for row, label in (labels | verdicts).items() if label != "drop"}
    assert dict(zip(found["row"], found["label"], strict=True)) == kept
    scores = dict(zip(found["row"], found["score"], strict=True))
    assert {scores[row] for row in verdicts.keys() & kept.keys()} == {0}


@pytest.mark.slow
def test_every_output_keeps_its_columns(stored):
    for name in ("comparison", "table", "predictions.csv", "audit.csv"):
        Path(name).rename(f"earlier-{name}")
    method = fb.Run("earlier-table").summary["method"]
    flags = record.short(method) if method in record.PLANS else f"--method {method}"
    run(f"fit {record.TABLE} {flags} --run_dir table")
    for name, columns in record.record_outputs().items():
        assert set(stored["columns"][name]) <= set(columns), name
