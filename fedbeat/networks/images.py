"""Networks for small images, [N, C, H, W].

Their weights are channels-last, in which convolutions run about twice as fast on a CPU.
"""

from collections.abc import Sequence
from math import gcd
from typing import Literal

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

# Wider or higher feature maps are pooled down to this before the dense layers.
MAX_MAP_SIDE = 8


class SmallCNN(nn.Module):
    """Blocks of convolution, pooling and batch norm, then dense layers.

    Args:
        input_shape: Channels, height and width. It is taken from the data.
        num_classes: The number of outputs. It is taken from the data.
        channels: The width of each block.
        hidden: The width of the dense layer before the last. 0 leaves it out.
        dropout: The dropout before each dense layer.
        kernel_size: The side of every convolution's kernel.
        norm: With `group`, each image is normalised on its own, as differential privacy needs.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        channels: Sequence[int] = (16, 32),
        hidden: int = 128,
        dropout: float = 0.0,
        kernel_size: int = 3,
        norm: Literal["batch", "group"] = "batch",
    ) -> None:
        super().__init__()
        width, *size = input_shape
        layers: list[nn.Module] = []
        for block_width in channels:
            layers += [
                nn.Conv2d(width, block_width, kernel_size, padding=kernel_size // 2, bias=False),
                nn.MaxPool2d(2, ceil_mode=True),  # First, to leave a quarter of the work.
                nn.BatchNorm2d(block_width)
                if norm == "batch"
                else nn.GroupNorm(gcd(block_width, 4), block_width),
                nn.ReLU(),
            ]
            width = block_width
            size = [(side + 1) // 2 for side in size]
        if max(size) > MAX_MAP_SIDE:
            size = [min(side, MAX_MAP_SIDE) for side in size]
            layers.append(nn.AdaptiveAvgPool2d((size[0], size[1])))
        width *= size[0] * size[1]
        layers += [nn.Flatten(), nn.Dropout(dropout)]
        if hidden:
            layers += [nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout)]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(hidden or width, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class FedAvgCNN(nn.Module):
    """The CNN of McMahan et al. (2017) as PFLlib has it: 5×5 convolutions without padding or norm.

    Args:
        input_shape: Channels, height and width. It is taken from the data.
        num_classes: The number of outputs. It is taken from the data.
        input_mean: The mean that the standardised images are given, to match another scaling.
        input_deviation: Their standard deviation, likewise.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        input_mean: float = 0.0,
        input_deviation: float = 1.0,
    ) -> None:
        super().__init__()
        self.input_mean, self.input_deviation = input_mean, input_deviation
        channels, *size = input_shape
        height, width = (((side - 4) // 2 - 4) // 2 for side in size)
        # Pooling before ReLU gives the same values as after it, for a quarter of the work.
        self.features = nn.Sequential(
            *(nn.Conv2d(channels, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * height * width, 512), nn.ReLU()),
        )
        self.head = nn.Linear(512, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images * self.input_deviation + self.input_mean))


class ResNet18(ResNet):
    """ResNet-18 with a 3×3 stem and no first pooling, as is usual for 32×32 images."""

    def __init__(self, input_shape: Sequence[int], num_classes: int) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2], num_classes)
        _use_small_stem(self, input_shape[0])


class ResNet34(ResNet):
    """ResNet-34 with a 3×3 stem and no first pooling, as is usual for 32×32 images."""

    def __init__(self, input_shape: Sequence[int], num_classes: int) -> None:
        super().__init__(BasicBlock, [3, 4, 6, 3], num_classes)
        _use_small_stem(self, input_shape[0])


def _use_small_stem(network: ResNet, channels: int) -> None:
    network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    network.to(memory_format=torch.channels_last)
