"""Trying an encoder once before it is used."""

import torch
from torch import Tensor, nn


def require_repeatable(encoder: nn.Module, example: Tensor) -> None:
    """Raise unless the encoder takes the example, and gives it the same features twice."""
    modes = {part: part.training for part in encoder.modules()}
    with torch.no_grad():
        if not encoder.eval()(example).allclose(encoder(example), atol=1e-5):
            raise ValueError("it gives other features each time.")
    for part, mode in modes.items():
        part.training = mode
