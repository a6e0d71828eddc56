"""Lightning Fabric, set up for clients that train apart from one another."""

import os
import socket
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor

from fedbeat.errors import UserError, require

PRECISIONS = {
    **dict.fromkeys(("32", "32-true"), "32-true"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bf16-mixed"),
    **dict.fromkeys(("16", "16-mixed"), "16-mixed"),
}
# A worker may wait as long as the slowest client trains. A dead peer is noticed at once anyway.
PATIENCE = timedelta(days=7)


class ClientFabric(Fabric):
    """A Fabric that keeps what modules pass to `self.log`, without waiting for the device."""

    logged: dict[str, Any]

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.logged[name] = value.detach() if isinstance(value, Tensor) else value


class Workers(DDPStrategy):
    """One process per device, joined by gloo. No module is wrapped, so no gradient is shared."""

    def __init__(self) -> None:
        super().__init__(process_group_backend="gloo", timeout=PATIENCE)

    def setup_environment(self) -> None:
        cluster = self.cluster_environment
        if isinstance(cluster, LightningEnvironment) and self.num_nodes == 1:
            self._join_on_loopback(cluster.main_port)
        super().setup_environment()

    def _join_on_loopback(self, port: int) -> None:
        """Torch would listen on every interface, which one machine has no need of."""
        if dist.is_initialized():
            return
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        rank, size = self.local_rank, self.num_processes
        listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        store = dist.TCPStore("127.0.0.1", port, size, rank == 0, master_listen_fd=listener)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)


def make_fabric(
    accelerator: str, devices: int | str | list[int], num_nodes: int, precision: str | int
) -> ClientFabric:
    require(
        str(precision) in PRECISIONS,
        f"precision must be 32-true, bf16-mixed or 16-mixed, not {precision}.",
    )
    options: dict[str, Any] = {
        "accelerator": accelerator,
        "devices": devices,
        "num_nodes": num_nodes,
        "precision": PRECISIONS[str(precision)],
    }
    try:
        alone = devices in (1, "1") and num_nodes == 1
        fabric = ClientFabric(strategy="auto" if alone else Workers(), **options)
    except Exception as error:  # Lightning refuses options with several unrelated types.
        raise UserError(f"Cannot use the devices that --trainer asks for: {error}") from error
    fabric.logged = {}
    return fabric


def default_threads(fabric: Fabric) -> int:
    """The processor's threads, shared among this machine's workers, unless the user set them."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return max(1, torch.get_num_threads() // getattr(fabric.strategy, "num_processes", 1))
