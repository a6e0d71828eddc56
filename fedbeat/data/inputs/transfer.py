"""Copying a tensor to a device."""

import torch
from torch import Tensor


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting where that is safe. On Apple's GPU such a copy races with its source."""
    return tensor.to(device, non_blocking=device.type == "cuda")
