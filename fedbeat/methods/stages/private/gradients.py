"""The sum of rows' gradients, each clipped. Opacus finds their norms without storing them."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Nearly every gradient is longer, so nearly all count alike, whatever the loss's scale.
CLIP = 0.1


class Clipping:
    def __init__(self, network: nn.Module) -> None:
        from opacus import GradSampleModuleFastGradientClipping

        self._network = GradSampleModuleFastGradientClipping(network, loss_reduction="sum").train()
        self._parameters = list(network.parameters())

    @torch.no_grad()
    def load(self, point: Tensor) -> None:
        self._network.to(point.device)
        parts = point.split([each.numel() for each in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view(parameter.shape))

    def summed(self, losses_of: Callable[..., Tensor], portions: Tensor, *batch: Tensor) -> Tensor:
        """As one vector, in which no row's part is longer than its portion.

        `batch` is the inputs, and what `losses_of` takes after the logits.
        """
        network, (x, *targets) = self._network, batch
        network.enable_hooks()
        with warnings.catch_warnings(action="ignore"):  # Of hooks on inputs with no gradient.
            losses = losses_of(network(x), *targets)
            losses.sum().backward(retain_graph=True)
        norms = network.get_norm_sample()
        network.disable_hooks()
        network.zero_grad(set_to_none=True)
        if (kept := norms.isfinite()).all():
            weighed = (losses * portions / norms.clamp(min=CLIP)).sum()
            return torch.cat(
                [each.flatten() for each in torch.autograd.grad(weighed, self._parameters)]
            )
        if kept.any():  # Even times zero, the others would spoil the sum.
            return self.summed(losses_of, portions[kept], *(each[kept] for each in batch))
        return x.new_zeros(sum(each.numel() for each in self._parameters))
