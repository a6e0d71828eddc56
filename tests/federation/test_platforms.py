"""Macs, Windows, conda and SLURM, with the platform's probes patched."""

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision

import fedbeat as fb
from fedbeat.federation.transport import devices
from tests.pretend import as_apple_silicon
from tests.pretrained import resnet
from tests.runs import Wiretap, assert_same_weights, fit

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
        monkeypatch.delattr(f"os.{name}", raising=False)
    trainer = fb.FederatedTrainer(progress=False)
    assert (trainer.fabric.device.type, trainer.devices.layout(10)) == ("cpu", (1, 4))
    assert trainer.fit(ONE_ROUND, fb.FederatedData(**sites), "MLP").summary["finished"]


def test_apples_gpu_is_taken_when_asked_for_and_by_one_process(monkeypatch):
    as_apple_silicon(monkeypatch)
    monkeypatch.setattr(devices, "register_device", lambda device: None)
    assert fb.FederatedTrainer("gpu").fabric.device.type == "mps"
    with pytest.raises(fb.UserError, match="one process"):
        fb.FederatedTrainer("mps", workers_per_device=2)


def test_forks_work_in_a_python_that_was_built_without_memfd_create(sites, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # As conda-forge builds it.
    data = fb.FederatedData(**sites)
    forked, alone = (
        fit(ONE_ROUND, data, "MLP", trainer={"devices": count, "threads": 1}) for count in (2, 1)
    )
    assert_same_weights(forked, alone)


def as_slurm_job(monkeypatch, **variables):
    """Set what a batch script sees. Only `srun` adds the variables that begin with STEP."""
    job = {"JOB_NAME": "job", "NNODES": 1, "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    for name, value in (job | variables).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


BATCH_SCRIPTS = [{"NTASKS": 1}, {"NTASKS": 4}, {"NTASKS": 4, "NTASKS_PER_NODE": 4}]
SRUN = {"NTASKS": 4, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 1, "PROCID": 3, "LOCALID": 3}


@pytest.mark.parametrize("job", [*BATCH_SCRIPTS, SRUN], ids=str)
def test_a_run_of_one_process_works_in_any_slurm_job(sites, monkeypatch, job):
    as_slurm_job(monkeypatch, **job)
    run = fit(ONE_ROUND, fb.FederatedData(**sites), "MLP", trainer={"devices": 1})
    assert run.summary["finished"]


def test_the_tasks_of_srun_are_the_processes_of_a_run(monkeypatch):
    as_slurm_job(monkeypatch, **SRUN)
    trainer = fb.FederatedTrainer("cpu", devices=2, workers_per_device=2)
    cluster = trainer.fabric.strategy.cluster_environment
    assert cluster.creates_processes_externally
    assert (cluster.world_size(), cluster.global_rank(), trainer.devices.is_first) == (4, 3, False)


@pytest.mark.parametrize(("job", "nodes"), [(SRUN, 1), (SRUN, 2), ({"NTASKS": 4}, 2)])
def test_a_slurm_job_that_starts_other_processes_than_asked_is_refused(monkeypatch, job, nodes):
    as_slurm_job(monkeypatch, **job)
    with pytest.raises(fb.UserError, match=f"srun --nodes={nodes} --ntasks={2 * nodes} "):
        fb.FederatedTrainer("cpu", devices=2, num_nodes=nodes)


@pytest.mark.parametrize("job", BATCH_SCRIPTS, ids=str)
def test_a_batch_script_without_srun_starts_its_own_processes(monkeypatch, job):
    as_slurm_job(monkeypatch, **job)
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
