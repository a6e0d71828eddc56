"""FedAvg in plain PyTorch, as tight as we can write it. It logs, checks and stores nothing."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.workloads import BATCH, SGD, Workload
from fedbeat.data.inputs.allocator import keep_freed_memory


def train(network: nn.Module, optimizer: torch.optim.SGD, images: Tensor, labels: Tensor) -> None:
    for rows in torch.randperm(len(labels), device=labels.device).split(BATCH):
        nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()


def run(workload: Workload, folder: Path, mark: Callable[[], None]) -> dict[str, Tensor]:
    keep_freed_memory()
    clients = workload.read(folder)
    network = workload.build(clients[0][0])
    optimizer = torch.optim.SGD(network.parameters(), **SGD, fused=True)
    working = [each for each in network.state_dict().values() if each.is_floating_point()]
    mean = [each.clone() for each in working]
    mark()
    for _ in range(workload.rounds):
        cohort = [clients[index] for index in torch.randperm(len(clients))[: workload.cohort]]
        total = sum(len(labels) for _, labels in cohort)
        sent, mean = mean, [torch.zeros_like(each) for each in mean]
        for images, labels in cohort:
            torch._foreach_copy_(working, sent)
            optimizer.state.clear()
            train(network, optimizer, images, labels)
            torch._foreach_add_(mean, working, alpha=len(labels) / total)
        mark()
    torch._foreach_copy_(working, mean)
    return network.state_dict()
