"""Flower's `FedAvg` in its simulation on Ray. Each actor keeps the data and one network."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor, nn

from benchmarks.loops.bare import train
from benchmarks.workloads import SGD, Workload


@cache
def held(workload: Workload, folder: Path) -> tuple[list[tuple[Tensor, Tensor]], nn.Module]:
    clients = workload.read(folder)
    return clients, workload.build(clients[0][0])


def visit(workload: Workload, folder: Path, message: Message, context: Context) -> Message:
    clients, network = held(workload, folder)
    images, labels = clients[int(context.node_config["partition-id"])]
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    train(network, torch.optim.SGD(network.parameters(), **SGD, fused=True), images, labels)
    count = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": count})
    return Message(content, reply_to=message)


def run(workload: Workload, folder: Path, mark: Callable[[], None]) -> dict[str, Tensor]:
    client, server, weights = ClientApp(), ServerApp(), dict[str, Tensor]()
    client.train()(lambda message, context: visit(workload, folder, message, context))

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        first = ArrayRecord(held(workload, folder)[1].state_dict())
        strategy = FedAvg(
            fraction_train=workload.cohort / workload.clients,
            fraction_evaluate=0,
            min_train_nodes=workload.cohort,
            min_available_nodes=workload.clients,
        )
        result = strategy.start(grid, first, workload.rounds, evaluate_fn=lambda *_: mark())
        weights.update(result.arrays.to_torch_state_dict())

    backend: dict[str, Any] = {
        "client_resources": {"num_cpus": int(os.environ["OMP_NUM_THREADS"]), "num_gpus": 0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
    }
    run_simulation(server, client, workload.clients, backend_config=backend)
    return weights
