import csv
import sys
from pathlib import Path

import pytest
import wandb
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import WandbLogger

import fedbeat as fb
from tests import wandb_records
from tests.own import write_patients
from tests.runs import ROOT, fit, small_fedbeat

ROUNDS = {"warmup": [1, 2, 3], "extract": [1], "estimate": [1, 2, 3], "correct": [1, 2, 3]}


class Crash:
    def on_round_end(self, row):
        if (row["stage"], row["round"]) == ("estimate", 2):
            raise KeyboardInterrupt


def test_wandb_without_a_login_keeps_one_whole_history_across_stages_and_a_resume(sites):
    data = fb.FederatedData(**sites, noise=fb.Symmetric(0.2))
    with pytest.raises(KeyboardInterrupt):
        fit(small_fedbeat(), data, None, [Crash()], {"logger": True}, run_dir="run")
    logger = WandbLogger(project="trial", tags=["mine"])
    run = fit(small_fedbeat(), data, trainer={"logger": logger}, run_dir="run")

    history, records = wandb_records.history("run"), list(wandb_records.records("run"))
    for stage, rounds in ROUNDS.items():
        assert [row[f"{stage}/round"] for row in history if f"{stage}/round" in row] == rounds
    logged = set().union(*history)
    assert {"warmup/client/north/loss", "extract/pseudo_label_accuracy"} <= logged
    assert {"extract/extracted", "estimate/transition_error", "correct/bytes_up"} <= logged
    accuracies = [row["correct/test_accuracy"] for row in history if "correct/round" in row]
    assert accuracies[-1] == run.test_accuracy
    axes = {each.metric.glob_name: each.metric.step_metric for each in records}
    assert all(axes[f"{stage}/*"] == f"{stage}/round" for stage in ROUNDS)
    opened = next(each.run for each in records if each.HasField("run"))
    assert (opened.project, opened.run_id) == ("trial", run.data["run_id"])
    assert "mine" in opened.tags


def test_any_lightning_logger_gets_every_round(sites):
    fit(small_fedbeat(), fb.FederatedData(**sites), trainer={"logger": CSVLogger("logs")})
    (path,) = Path("logs").rglob("metrics.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(1, 11))


def test_a_callback_that_needs_a_trainer_is_refused():
    with pytest.raises(fb.UserError, match=r"EarlyStopping needs a lightning\.Trainer"):
        fb.FederatedTrainer(callbacks=[EarlyStopping("loss")])


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_a_logged_in_user_who_turned_wandb_off_stays_off(sites, monkeypatch, mode):
    def init(**options):
        raise KeyboardInterrupt(options["mode"])

    wandb.teardown()  # It reads its settings once.
    Path("wandb").mkdir()
    Path("wandb/settings").write_text(f"[default]\nmode = {mode}\n")
    monkeypatch.setattr("fedbeat.federation.tracking.weights_and_biases.is_logged_in", lambda: True)
    monkeypatch.setattr(wandb, "init", init)
    with pytest.raises(KeyboardInterrupt, match=mode):
        fit(small_fedbeat(), fb.FederatedData(**sites), trainer={"logger": True})
    wandb.teardown()


ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))


def opened_run(folder):
    return next(each.run for each in wandb_records.records(folder) if each.HasField("run"))


class Chatty:
    def on_round_end(self, row):
        print("Row 7 is Ada Lovelace")
        print("Row 8 is Ada Lovelace", file=sys.stderr)


def test_wandb_gets_neither_the_console_nor_local_paths(tmp_path, monkeypatch):
    Path("oncology ward").mkdir()
    write_patients("oncology ward/rows.csv")
    monkeypatch.setattr(sys, "argv", [*sys.argv[:1], "--data.source", "oncology ward/rows.csv"])
    data = fb.FederatedData("oncology ward/rows.csv", clients=2)
    labels = {"setting": f"source={tmp_path}/oncology ward/rows.csv, clients=2"}
    fit(ONE_ROUND, data, None, [Chatty()], {"logger": True}, run_dir="run", labels=labels)

    (folder,) = Path("run/wandb").glob("offline-run-*")
    files = [path.read_bytes() for path in folder.glob("files/**/*") if path.is_file()]
    records = list(wandb_records.records("run"))
    for entry in (entry for record in records for entry in record.artifact.manifest.contents):
        entry.ClearField("local_path")  # Where `wandb sync` finds a table. It is not uploaded.
    sent = b"".join([*files, *(record.SerializeToString() for record in records)])
    assert b'"rows.csv"' in sent and b"source=rows.csv, clients=2" in sent
    for secret in ("Lovelace", "oncology", str(tmp_path), sys.prefix, str(ROOT)):
        assert secret.encode() not in sent


def test_wandbs_variables_replace_our_names_and_the_loggers_options_replace_those(
    sites, monkeypatch
):
    given = {"NAME": "mine", "RUN_GROUP": "trial", "JOB_TYPE": "tuning", "RUN_ID": "first"}
    for name, value in given.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    logger = WandbLogger(job_type="final")
    fit(ONE_ROUND, fb.FederatedData(**sites), "MLP", trainer={"logger": logger}, run_dir="run")
    wandb.teardown()  # It may have read the variables.
    opened = opened_run("run")
    found = opened.display_name, opened.run_group, opened.job_type, opened.run_id
    assert found == ("mine", "trial", "final", "first")


def test_a_run_that_was_deleted_in_wandb_is_logged_again_under_one_new_id(sites, monkeypatch):
    asked, deleted, init = [], set(), wandb.init

    def init_as_the_service(**options):
        asked.append(options["id"])
        if options["id"] in deleted or "all" in deleted:
            raise wandb.errors.CommError("run was previously created and deleted")
        return init(**{**options, "mode": "offline", "resume": None})

    def start():
        data = fb.FederatedData(**sites)
        return fit(ONE_ROUND, data, "MLP", trainer={"logger": True}, run_dir="run")

    monkeypatch.setattr("fedbeat.federation.tracking.weights_and_biases.is_logged_in", lambda: True)
    monkeypatch.setattr(wandb, "init", init_as_the_service)
    first = start().data["run_id"]
    deleted.add(first)
    start()
    second = opened_run("run").run_id
    assert [row["round"] for row in wandb_records.history("run") if "round" in row] == [1]
    start()
    assert asked == [first, first, second, second] and first != second
    deleted.add("all")
    with pytest.raises(fb.UserError, match=r"created and deleted\n.*WANDB_MODE=offline"):
        start()
