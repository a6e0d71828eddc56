"""The sum of rows' gradients, each clipped. Opacus gives the gradient of each row."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedbeat.privacy.accountant import import_opacus

# Nearly every gradient is longer, so nearly all count alike, whatever the loss's scale.
CLIP_NORM = 0.1
# Rows are taken in chunks of at most so many, whose gradients have at most so many numbers.
MAX_CHUNK_ROWS, MAX_CHUNK_NUMBERS = 64, 2**23

# Given a width, it returns uniform draws for each row of a chunk, [N, width].
Draw = Callable[[int], Tensor]


class GradientClipper:
    """Clips the per-row gradients of a network whose weights are the vector `point`, [P].

    Its dropout layers do not use torch's generator. That gives masks by a row's position, so one
    more row would change the gradients of all that follow.
    """

    _draw: Draw

    def __init__(self, network: nn.Module, point: Tensor) -> None:
        network.to(point.device).train()
        for layer in network.modules():
            if isinstance(layer, nn.Dropout) and layer.p:
                layer.eval().register_forward_hook(self._drop_out)
        self._network = import_opacus().GradSampleModule(network, loss_reduction="sum")
        self.chunk_rows = max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_NUMBERS // len(point)))
        parameters = list(network.parameters())
        parts = point.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.data.copy_(part.view(parameter.shape))

    def sum_gradients(
        self, row_losses: Callable[..., Tensor], draw: Draw, row_weights: Tensor, *batch: Tensor
    ) -> Tensor:
        """Return the sum of the rows' clipped gradients, [P], in units of the clipping norm.

        Args:
            row_losses: Maps the logits and the targets to each row's loss, [N].
            draw: The source of dropout's randomness.
            row_weights: The largest norm that each row's term may have, [N].
            batch: The inputs, and then the targets.
        """
        x, *targets = batch
        self._draw = draw
        with warnings.catch_warnings(action="ignore"):  # Torch warns of inputs with no gradient.
            row_losses(self._network(x), *targets).sum().backward()
        parameters = self._network.parameters()
        gradients = torch.cat([parameter.grad_sample.flatten(1) for parameter in parameters], 1)
        self._network.zero_grad(set_to_none=True)
        norms = gradients.norm(dim=1)
        scales = row_weights / norms.clamp(min=CLIP_NORM)
        is_finite = norms.isfinite()
        if is_finite.all():
            return scales @ gradients
        return scales[is_finite] @ gradients[is_finite]  # Even times zero, NaN would spoil the sum.

    def _drop_out(self, layer: nn.Dropout, inputs: object, output: Tensor) -> Tensor:
        is_kept = self._draw(output[0].numel()).view(output.shape) >= layer.p
        return output * (is_kept / (1 - layer.p)).nan_to_num().to(output)
