"""Many tiny clients at once through `torch.func`, against one after another: gradients alone."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state, vmap

from fedbeat import MLP, SmallCNN
from fedbeat.data.inputs.allocator import keep_freed_memory


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def ratio(network: nn.Module, clients: int) -> float:
    images, labels = torch.randn(clients, 20, 1, 28, 28), torch.randint(10, (clients, 20))
    stacked = stack_module_state([network] * clients)

    def loss(
        weights: dict[str, Tensor], buffers: dict[str, Tensor], x: Tensor, y: Tensor
    ) -> Tensor:
        return nn.functional.cross_entropy(functional_call(network, (weights, buffers), x), y)

    def in_turn() -> None:
        for x, y in zip(images, labels, strict=True):
            nn.functional.cross_entropy(network(x), y).backward()
            network.zero_grad()

    @torch.no_grad()
    def at_once() -> None:
        vmap(grad(loss))(*stacked, images, labels)

    return median(seconds(at_once) / seconds(in_turn) for _ in range(7))


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    for kind in (SmallCNN, MLP):
        for clients in (10, 50):
            own = ratio(kind([1, 28, 28], 10), clients)
            print(f"{kind.__name__}, {clients} at once: {own:.2f} times the time")
