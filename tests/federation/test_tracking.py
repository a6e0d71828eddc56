import csv
from pathlib import Path

import pytest
import wandb
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import WandbLogger

import fedbeat as fb
from tests import wandb_records
from tests.runs import fit, small_fedbeat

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
