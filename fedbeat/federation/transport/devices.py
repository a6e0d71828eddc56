"""Lightning Fabric, set up for clients that train apart from one another."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, Literal

import loky
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.accelerators import CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from threadpoolctl import ThreadpoolController

from fedbeat.errors import UserError, require, require_at_least
from fedbeat.federation.client.speedups import start_autograd
from fedbeat.seeding import register_device

log = logging.getLogger(__name__)

Launch = Literal["auto", "fork", "ddp"]

ACCELERATORS: dict[str, Any] = {
    "cpu": CPUAccelerator,
    "cuda": CUDAAccelerator,
    "mps": MPSAccelerator,
}
PRECISIONS = {
    **dict.fromkeys(("32", "32-true"), "32-true"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bf16-mixed"),
    **dict.fromkeys(("16", "16-mixed"), "16-mixed"),
}
UNUSABLE_DEVICES = "Cannot use the devices that --trainer asks for"
# A worker may wait as long as the slowest client trains. A dead peer is noticed at once anyway.
PEER_TIMEOUT = timedelta(days=7)


class SrunTasks(SLURMEnvironment):
    """The processes that `srun` has started, whether by `--ntasks` or by `--ntasks-per-node`."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """Accept `--ntasks` alone, which Lightning refuses."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept all, since `_require_one_task_per_process` has checked the counts."""


class IndependentWorkers(DDPStrategy):
    """Starts processes as DDP does, several to a device, but never synchronises gradients."""

    def __init__(self, per_device: int) -> None:
        self._per_device = per_device
        super().__init__(
            cluster_environment=_slurm_cluster(), process_group_backend="gloo", timeout=PEER_TIMEOUT
        )

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        self._parallel_devices = devices and list(devices) * self._per_device

    def setup_environment(self) -> None:
        cluster = self.cluster_environment
        if isinstance(cluster, LightningEnvironment) and self.num_nodes == 1:
            self._join_on_loopback(cluster.main_port)
        super().setup_environment()

    def _join_on_loopback(self, port: int) -> None:
        """Form the process group on the loopback. Torch would listen on every interface."""
        if dist.is_initialized():
            return
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        rank, size = self.local_rank, self.num_processes
        listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=listener)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=PEER_TIMEOUT
        )


class Devices:
    """Where a run's work goes. The arguments are those of `FederatedTrainer`.

    Attributes:
        fabric: With forked workers, it is that of one device, and each fork has a copy.
        forks: Whether further processes are forks of this one, and not started by Fabric.
        asked: How many processes the options ask for, on all machines. None leaves it open.
    """

    def __init__(
        self,
        accelerator: str,
        devices: int | str | list[int],
        num_nodes: int,
        precision: str | int,
        strategy: Launch,
        workers_per_device: int,
        threads: int | None,
    ) -> None:
        require(
            str(precision) in PRECISIONS,
            f"precision must be 32-true, bf16-mixed or 16-mixed, not {precision}.",
        )
        require(strategy in ("auto", "fork", "ddp"), "trainer.strategy is auto, fork or ddp.")
        require_at_least("trainer.workers_per_device", workers_per_device, 1)
        require_at_least("trainer.threads", threads, 1)
        self.precision, self._threads = PRECISIONS[str(precision)], threads
        accelerator = _resolve_accelerator(accelerator)
        count = 1 if devices == "auto" else devices
        self._processes_per_node = _device_count(accelerator, count) * workers_per_device
        processes = self._processes_per_node * num_nodes
        self.asked = None if devices == "auto" and processes == 1 else processes
        can_fork = accelerator == "cpu" and num_nodes == 1 and _can_fork()
        require(
            can_fork or strategy != "fork",
            "trainer.strategy fork needs Linux, one machine with no GPU, and no torchrun or srun.",
        )
        require(accelerator != "mps" or processes == 1, "Apple's GPU takes one process only.")
        self.forks = can_fork and strategy != "ddp"
        options = {"accelerator": accelerator, "precision": self.precision}
        if self.forks or processes == 1:
            # Without the plugin, Lightning would hold this one process to a scheduler's settings.
            alone = LightningEnvironment()
            self.fabric = _create_fabric(
                devices=1 if self.forks else count, plugins=alone, **options
            )
        else:
            _require_one_task_per_process(self._processes_per_node, num_nodes)
            workers = IndependentWorkers(workers_per_device)
            self.fabric = _create_fabric(
                devices=count, num_nodes=num_nodes, strategy=workers, **options
            )
        register_device(self.fabric.device)

    def layout(self, clients: int) -> tuple[int, int]:
        """Return the number of processes on this machine, and of threads in each."""
        processes = self._processes_per_node
        if self.forks and self.asked is None:
            processes = max(1, min(cores() // (self._threads or 1), clients))
        if self.forks and processes > 1 and not _forks_can_train():
            log.warning("Torch can no longer train in a fork of this process, so it works alone.")
            processes = 1
        # Under torchrun, OMP_NUM_THREADS is one process's share already.
        is_per_process = "OMP_NUM_THREADS" in os.environ and not self.forks
        cores_per_process = cores() if is_per_process else cores() // processes
        return processes, self._threads or max(1, cores_per_process)

    @property
    def is_first(self) -> bool:
        """Whether this process is the first of the run, which is the server."""
        cluster = getattr(self.fabric.strategy, "cluster_environment", None)
        return cluster is None or cluster.node_rank() == cluster.local_rank() == 0


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let torch use this many threads within the context, and NumPy's BLAS at most as many."""
    previous, blas = torch.get_num_threads(), _blas_libraries()
    limit = min([count, *(library["num_threads"] for library in blas.info())])
    torch.set_num_threads(count)
    try:
        with blas.limit(limits=limit):
            yield
    finally:
        torch.set_num_threads(previous)


@cache
def _blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def cores() -> int:
    """Return the number of cores that torch would use, within any limit that a container sets."""
    return min(torch.get_num_threads(), loky.cpu_count())


def _resolve_accelerator(accelerator: str) -> str:
    """Return `cpu`, `cuda` or `mps`. On a Mac, `auto` takes the CPU, since its GPU is untried."""
    if accelerator == "auto":
        return "cuda" if CUDAAccelerator.is_available() else "cpu"
    if accelerator == "gpu":
        return "mps" if MPSAccelerator.is_available() else "cuda"
    return accelerator


def _device_count(accelerator: str, devices: int | str | list[int]) -> int:
    kind = ACCELERATORS.get(accelerator)
    if kind is None or not kind.is_available():
        usable = ", ".join(name for name, other in ACCELERATORS.items() if other.is_available())
        raise UserError(f"{UNUSABLE_DEVICES}: this machine has {usable}, and no {accelerator}.")
    try:
        return len(kind.get_parallel_devices(kind.parse_devices(devices)))
    except Exception as error:  # Lightning refuses options with several unrelated types.
        raise UserError(f"{UNUSABLE_DEVICES}: {error}") from error


def _srun_tasks() -> int:
    """Return how many copies of this program `srun` has started, or 1 without `srun`.

    SLURM_NTASKS does not tell: a batch script has that too, and runs only once.
    """
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 and SLURMEnvironment.detect() else 1


def _slurm_cluster() -> ClusterEnvironment | None:
    """Return what starts a run's processes under SLURM. Elsewhere Lightning finds that out."""
    if TorchElasticEnvironment.detect() or "SLURM_NTASKS" not in os.environ:
        return None
    return SrunTasks() if _srun_tasks() > 1 else LightningEnvironment()


def _require_one_task_per_process(per_node: int, nodes: int) -> None:
    """Refuse a SLURM job in which the run would wait for processes that never start."""
    cluster = _slurm_cluster()
    if isinstance(cluster, SrunTasks) or (cluster and nodes > 1):
        started = _srun_tasks(), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        require(
            started == (per_node * nodes, nodes),
            f"--trainer asks for {per_node * nodes} processes on {nodes} node(s), but SLURM has "
            f"started {started[0]} on {started[1]}. Put `srun --nodes={nodes} "
            f"--ntasks={per_node * nodes} --ntasks-per-node={per_node}` before the command.",
        )


def _is_job_step() -> bool:
    """Return whether torchrun or SLURM has started this process as one of several."""
    return TorchElasticEnvironment.detect() or _srun_tasks() > 1


def _can_fork() -> bool:
    """Return whether workers may be forks. With a GPU, autograd keeps threads that forks lack."""
    return sys.platform == "linux" and not torch.cuda.device_count() and not _is_job_step()


def _forks_can_train() -> bool:
    """Try a backward pass in a fork. It fails once autograd has threads for other devices."""
    child = os.fork()
    if child == 0:
        try:
            start_autograd()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _create_fabric(**options: Any) -> Fabric:
    try:
        return Fabric(**options)
    except Exception as error:  # Lightning refuses options with several unrelated types.
        raise UserError(f"{UNUSABLE_DEVICES}: {error}") from error
