"""Augmentation of a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedbeat.errors import require_at_least
from fedbeat.moving import moved


@dataclass(frozen=True)
class Augment:
    """Random changes to training images.

    Args:
        shift: Move each image by up to this many pixels each way, filling with black.
        flip: Mirror half of the images from left to right.
    """

    shift: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        require_at_least("shift", self.shift, 0)

    def __bool__(self) -> bool:
        return bool(self.shift or self.flip)

    def __call__(self, images: Tensor, random: torch.Generator) -> Tensor:
        """Augment unscaled images, [N, H, W, C]."""
        count, height, width, _ = images.shape
        top, left = torch.randint(2 * self.shift + 1, (2, count, 1), generator=random)
        ys, xs = top + torch.arange(height), left + torch.arange(width)
        if self.flip:
            xs = torch.where(torch.rand(count, 1, generator=random) < 0.5, xs.flip(1), xs)
        padded = pad(images, (0, 0, *[self.shift] * 4))
        index = torch.arange(count)[:, None, None], ys[:, :, None], xs[:, None, :]
        return padded[tuple(moved(each, images.device) for each in index)]
