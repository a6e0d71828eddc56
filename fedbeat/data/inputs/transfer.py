"""Copying a tensor to a device."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without blocking on CUDA. On Apple's GPU, such a copy would race with its source."""
    return tensor.to(device, non_blocking=device.type == "cuda")
