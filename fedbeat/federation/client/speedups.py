"""Options that change how fast clients train, and not what they compute."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.inputs.transfer import to_device
from fedbeat.data.samples import Samples


@dataclass(frozen=True)
class Speedups:
    """Applies those options in one worker.

    Args:
        compile: The arguments of `torch.compile`, or None not to compile.
        data_on_device: Whether images and vectors stay on the device for the whole run.
    """

    device: torch.device
    compile: Mapping[str, Any] | None = None
    data_on_device: bool = False
    _on_device: dict[int, Arrays] = field(default_factory=dict)

    def prepare_module(self, module: nn.Module) -> None:
        """Move a module to the device, and compile its network in place.

        Compiled code is cached by the network's class, so it serves every client and round.
        """
        if self.device.type != "cpu":
            module.to(self.device)
        network = getattr(module, "network", module)
        if self.compile is not None and network._compiled_call_impl is None:
            start_autograd()
            network.compile(**self.compile)

    def keep_on_device(self, inputs: object) -> None:
        """Copy a source's images or vectors to the device, once for the whole run."""
        if self.data_on_device and isinstance(inputs, Arrays) and id(inputs) not in self._on_device:
            self._on_device[id(inputs)] = Arrays(inputs.values.to(self.device))

    def prepare_samples(self, samples: Samples) -> Samples:
        """Return the same samples, batched on the device if their source is kept there."""
        if (inputs := self._on_device.get(id(samples.inputs))) is None:
            return samples
        return Samples(inputs, self.move(samples.rows), tuple(map(self.move, samples.targets)))

    def move(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)


@torch.enable_grad()
def start_autograd() -> None:
    """Run one backward pass, at which autograd counts its devices once and for all.

    After a compilation it would count a GPU that the compiler has only simulated.
    """
    torch.ones(1, requires_grad=True).sum().backward()
