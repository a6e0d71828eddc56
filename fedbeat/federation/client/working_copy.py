"""The one module that serves all of a worker's clients."""

from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors

M = TypeVar("M", bound=nn.Module)


class WorkingCopy(Generic[M]):
    """A module that loads weights quickly: `load_state_dict` costs a tenth of a tiny visit.

    A module whose state is more than its parameters and buffers still takes `load_state_dict`.
    """

    def __init__(self, module: M) -> None:
        self.module = module.train()
        # Remember the dict that holds each tensor, since a module may replace a buffer.
        slots = {
            f"{path}.{name}".lstrip("."): (store, name)
            for path, submodule in module.named_modules(remove_duplicate=False)
            for store in (submodule._parameters, submodule._buffers)
            for name in store
        }
        state = module.state_dict(keep_vars=True)
        self._slots = {key: slots[key] for key in state if key in slots}
        current = self._current_tensors()
        if any(current.get(key) is not tensor for key, tensor in state.items()):
            self._slots = {}

    @torch.no_grad()
    def load(self, weights: Tensors) -> M:
        """Copy the weights into the module, and return the module."""
        current = self._current_tensors()
        if current and _shapes(current) == _shapes(weights):
            torch._foreach_copy_(list(current.values()), [weights[key] for key in current])
        else:
            self.module.load_state_dict(weights)
        return self.module

    def _current_tensors(self) -> dict[str, Tensor]:
        return {key: store[name] for key, (store, name) in self._slots.items()}


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
