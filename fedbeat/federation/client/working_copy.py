"""The one module that serves all of a worker's clients."""

from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors

M = TypeVar("M", bound=nn.Module)


class WorkingCopy(Generic[M]):
    """Loads weights without `load_state_dict`, whose walk costs a tenth of a tiny client's visit.

    A module whose state is more than its parameters and buffers takes the usual way.
    """

    def __init__(self, module: M) -> None:
        self.module = module.train()
        # Where each tensor is kept, and not the tensor, since a module may replace a buffer.
        places = {
            f"{path}.{name}".lstrip("."): (store, name)
            for path, part in module.named_modules(remove_duplicate=False)
            for store in (part._parameters, part._buffers)
            for name in store
        }
        state = module.state_dict(keep_vars=True)
        self._places = {key: places[key] for key in state if key in places}
        current = self._tensors()
        if any(current.get(key) is not each for key, each in state.items()):
            self._places = {}

    @torch.no_grad()
    def load(self, weights: Tensors) -> M:
        own = self._tensors()
        if own and _shapes(own) == _shapes(weights):
            torch._foreach_copy_(list(own.values()), [weights[key] for key in own])
        else:
            self.module.load_state_dict(weights)
        return self.module

    def _tensors(self) -> dict[str, Tensor]:
        return {key: store[name] for key, (store, name) in self._places.items()}


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in tensors.items()}
