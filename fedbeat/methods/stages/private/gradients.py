"""The sum of rows' gradients, each clipped. Opacus gives the gradient of each row."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedbeat.privacy.accountant import opacus

# Nearly every gradient is longer, so nearly all count alike, whatever the loss's scale.
CLIP = 0.1
# Rows are taken in pieces of at most so many, whose gradients have at most so many numbers.
PIECE_ROWS, PIECE_NUMBERS = 64, 2**23

# Returns so many uniform draws for each row of a piece, [N, width].
Draw = Callable[[int], Tensor]


class Clipping:
    """A network at a `point`: all of its weights as one vector.

    Its dropout layers do not use torch's generator. That gives masks by a row's position, so one
    more row would change the gradients of all that follow.
    """

    _draw: Draw

    def __init__(self, network: nn.Module, point: Tensor) -> None:
        network.to(point.device).train()
        for layer in network.modules():
            if isinstance(layer, nn.Dropout) and layer.p:
                layer.eval().register_forward_hook(self._drop_out)
        self._network = opacus().GradSampleModule(network, loss_reduction="sum")
        self.piece_rows = max(1, min(PIECE_ROWS, PIECE_NUMBERS // len(point)))
        parameters = list(network.parameters())
        parts = point.split([each.numel() for each in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data.copy_(part.view(parameter.shape))

    def sum_gradients(
        self, losses_of: Callable[..., Tensor], draw: Draw, portions: Tensor, *batch: Tensor
    ) -> Tensor:
        """Return the rows' gradients as one vector, in which none is longer than its portion.

        `batch` is the inputs, and what `losses_of` takes after the logits.
        """
        network, (x, *targets), self._draw = self._network, batch, draw
        with warnings.catch_warnings(action="ignore"):  # Of hooks on inputs with no gradient.
            losses_of(network(x), *targets).sum().backward()
        rows = torch.cat([each.grad_sample.flatten(1) for each in network.parameters()], 1)
        network.zero_grad(set_to_none=True)
        norms = rows.norm(dim=1)
        if not (is_finite := norms.isfinite()).all():  # Even times zero, those would spoil the sum.
            rows, norms, portions = rows[is_finite], norms[is_finite], portions[is_finite]
        return (portions / norms.clamp(min=CLIP)) @ rows

    def _drop_out(self, layer: nn.Dropout, inputs: object, output: Tensor) -> Tensor:
        is_kept = self._draw(output[0].numel()).view(output.shape) >= layer.p
        return output * (is_kept / (1 - layer.p)).nan_to_num().to(output)
