"""Check that an encoder works before it is used."""

import torch
from torch import Tensor, nn


def require_repeatable(encoder: nn.Module, example: Tensor) -> None:
    """Raise unless the encoder accepts the example, and returns the same features for it twice."""
    was_training = {module: module.training for module in encoder.modules()}
    encoder.eval()
    with torch.no_grad():
        first, second = encoder(example), encoder(example)
    if not first.allclose(second, atol=1e-5):
        raise ValueError("it returns different features for the same input.")
    for module, is_training in was_training.items():
        module.training = is_training
