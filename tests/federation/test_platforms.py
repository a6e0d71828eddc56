"""Macs, Windows and SLURM, with the platform's probes patched."""

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision

import fedbeat as fb
from fedbeat.federation.transport import devices
from tests.pretend import as_apple_silicon
from tests.pretrained import resnet
from tests.runs import Wiretap, fit

ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))


@pytest.mark.parametrize("in_notebook", [False, True])
@pytest.mark.parametrize("system", ["mac", "windows"])
def test_without_fork_the_default_trains_in_this_process(sites, monkeypatch, system, in_notebook):
    if system == "mac":
        as_apple_silicon(monkeypatch)
    monkeypatch.setattr(devices, "sys", type("sys", (), {"platform": system}))
    monkeypatch.setattr("lightning.fabric.connector._IS_INTERACTIVE", in_notebook)
    monkeypatch.setattr(devices, "cores", lambda: 4)
    for name in ("fork", "memfd_create"):
        monkeypatch.delattr(f"os.{name}")
    trainer = fb.FederatedTrainer(progress=False)
    assert (trainer.fabric.device.type, trainer.devices.layout(10)) == ("cpu", (1, 4))
    assert trainer.fit(ONE_ROUND, fb.FederatedData(**sites), "MLP").summary["finished"]


def test_apples_gpu_is_taken_when_asked_for_and_by_one_process(monkeypatch):
    as_apple_silicon(monkeypatch)
    monkeypatch.setattr(devices, "also_seed", lambda device: None)
    assert fb.FederatedTrainer("gpu").fabric.device.type == "mps"
    with pytest.raises(fb.UserError, match="one process"):
        fb.FederatedTrainer("mps", workers_per_device=2)


@pytest.mark.filterwarnings("ignore")
def test_a_slurm_job_of_one_task_starts_its_own_processes(monkeypatch):
    for name, value in {"NTASKS": "1", "JOB_NAME": "job", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    strategy = fb.FederatedTrainer("cpu", workers_per_device=2, strategy="ddp").fabric.strategy
    assert strategy.num_processes == 2
    assert not strategy.cluster_environment.creates_processes_externally


class OverflowsOnce(fb.Classifier):
    def training_step(self, batch, batch_idx):
        return self(batch[0]).sum() * (torch.inf if batch_idx == 0 else 0)


class Overflowing(fb.FedAvg):
    def stages(self, description, network):
        module = fb.Blueprint(OverflowsOnce, network=fb.network_for(description, network))
        return [fb.Averaging("train", self.train, module)]


def test_a_first_step_that_the_scaler_skips_leaves_no_momentum(sites, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, 7.0))
    tap = Wiretap()
    trainer = fb.FederatedTrainer("cpu", callbacks=tap, progress=False)
    scaler = torch.amp.GradScaler("cpu")
    trainer.fabric.strategy.precision = MixedPrecision("16-mixed", "cpu", scaler)
    trainer.fit(Overflowing(fb.Plan(1, batch_size=4)), fb.FederatedData(**sites), "MLP")
    for _, sent, reply in tap.of("train", "train"):
        torch.testing.assert_close(reply.tensors, sent.tensors, rtol=0, atol=0)


def test_an_encoder_stays_on_the_trainers_device(monkeypatch):
    data = fb.FederatedData(resnet(), clients=2, encoder="model")
    monkeypatch.setattr(
        "fedbeat.data.inputs.feature_cache.default_device", lambda: torch.device("meta")
    )
    assert fit(ONE_ROUND, data).summary["finished"]
