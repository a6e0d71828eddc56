"""Augmentation of a whole batch at once.

A user's `transform` runs with the global generators of torch, NumPy and Python seeded from the
run's seed. The config holds only its `repr`, so such a run resumes from Python alone, and a change
inside the function goes unnoticed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedbeat.data.inputs.transfer import to_device
from fedbeat.errors import UserError, require, require_at_least
from fedbeat.seeding import seeded_everywhere
from fedbeat.settings import PythonObject


@dataclass(frozen=True)
class Augment:
    """Random changes to training images.

    Args:
        shift: Move each image by up to this many pixels each way, filling with black.
        flip: Mirror half of the images from left to right.
        transform: In Python, a callable such as `v2.RandAugment()`, which is applied last.
            It gets one unscaled image as a tensor, [C, H, W], and must keep its shape and dtype.
    """

    shift: int = 0
    flip: bool = False
    transform: Any = None

    def __post_init__(self) -> None:
        require_at_least("shift", self.shift, 0)
        if callable(self.transform):
            object.__setattr__(self, "transform", PythonObject(self.transform))
        is_stored = isinstance(self.transform, str) and self.transform.startswith("<")
        require(
            is_stored or isinstance(self.transform, PythonObject | None),
            "augment takes an Augment or, in Python, a callable such as v2.RandAugment(). A list "
            "of transforms needs v2.Compose.",
        )

    @classmethod
    def of(cls, value: Any) -> "Augment":
        """Convert a callable or None."""
        return value if isinstance(value, cls) else cls(transform=value)

    def __bool__(self) -> bool:
        return bool(self.shift or self.flip or self.transform)

    def require_usable(self) -> None:
        """Refuse the description that a stored config has in place of a transform."""
        require(
            not isinstance(self.transform, str),
            f"This run's augmentation, {self.transform}, was a Python object. To train, pass it "
            "again in Python.",
        )

    def __call__(self, images: Tensor, random: torch.Generator) -> Tensor:
        """Augment unscaled images, [N, H, W, C]."""
        if self.shift or self.flip:
            count = len(images)
            corners = torch.randint(2 * self.shift + 1, (2, count), generator=random).T
            coins = torch.rand(count, generator=random) if self.flip else torch.ones(count)
            images = self._shift_and_flip(images, corners, coins)
        if not self.transform:
            return images
        self.require_usable()
        with seeded_everywhere("transform", int(torch.randint(2**62, (), generator=random))):
            # Each image is a call of its own: torchvision draws once for a whole batch.
            channels_first = images.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
            return torch.stack(list(map(self._transform_image, channels_first))).permute(0, 2, 3, 1)

    def _transform_image(self, image: Tensor) -> Tensor:
        given = f"a {image.dtype} tensor of shape {list(image.shape)}"
        try:
            result = self.transform.value(image)
        except Exception as error:
            raise UserError(f"augment {self.transform} failed on {given}: {error!r}") from error
        require(
            isinstance(result, Tensor)
            and (result.shape, result.dtype) == (image.shape, image.dtype),
            f"augment must return what it gets, {given}. Leave out ToTensor, ToDtype and "
            "Normalize, since fedbeat scales images itself, and resize them with data.image_size.",
        )
        return result.as_subclass(Tensor)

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
