"""Augmentation of a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedbeat.data.inputs.transfer import to_device
from fedbeat.errors import require_at_least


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
        corners = torch.randint(2 * self.shift + 1, (2, len(images)), generator=random).T
        coins = torch.rand(len(images), generator=random) if self.flip else torch.ones(len(images))
        return self._shift_and_flip(images, corners, coins)

    def apply_draws(self, images: Tensor, draws: Tensor) -> Tensor:
        """Augment each image by its own three uniform draws from [0, 1), [N, 3]."""
        corners = (draws[:, :2] * (2 * self.shift + 1)).long()
        return self._shift_and_flip(images, corners, draws[:, 2])

    def _shift_and_flip(self, images: Tensor, corners: Tensor, coins: Tensor) -> Tensor:
        """Crop the padded images at `corners`, [N, 2], and mirror those with a coin below 1/2."""
        count, height, width, _ = images.shape
        ys, xs = corners[:, :1] + torch.arange(height), corners[:, 1:] + torch.arange(width)
        if self.flip:
            xs = torch.where(coins[:, None] < 0.5, xs.flip(1), xs)
        padded = pad(images, (0, 0, *[self.shift] * 4))
        index = torch.arange(count)[:, None, None], ys[:, :, None], xs[:, None, :]
        return padded[tuple(to_device(axis, images.device) for axis in index)]
