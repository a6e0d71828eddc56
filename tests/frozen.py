"""Networks that have frozen parts."""

import math

import torch
from torch import nn

WIDTH = 512
# The head's weights and biases for the digits, in float32.
TRAINED_BYTES = 4 * (WIDTH * 10 + 10)


class Probe(nn.Module):
    """A head on a frozen backbone, whose batch norm stays in evaluation mode."""

    def __init__(self, input_shape=(64,), num_classes=10):
        super().__init__()
        layers = (
            nn.Flatten(),
            nn.Linear(math.prod(input_shape), WIDTH),
            nn.BatchNorm1d(WIDTH),
            nn.ReLU(),
        )
        self.backbone = nn.Sequential(*layers).requires_grad_(False)
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)
        self.head = nn.Linear(WIDTH, num_classes)

    def train(self, mode=True):
        super().train(mode).backbone.eval()
        return self

    def forward(self, x):
        return self.head(self.scale * self.backbone(x))


class MovingStatistics(Probe):
    """The frozen backbone's batch norm goes on measuring."""

    train = nn.Module.train


class Thawing(Probe):
    """Training changes a frozen bias and a buffer, once the head has moved for a while."""

    def __init__(self):
        super().__init__()
        self.steps = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.steps.data += 1
            if self.steps > 2:
                self.backbone[1].bias.data += 0.01 * x.mean()
                self.scale = self.scale * 0.99
        return super().forward(x)


class Unseeded(Probe):
    """Its frozen weights differ each time that it is built, as files at two sites may."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator()
        generator.seed()
        self.backbone[1].weight.uniform_(-0.1, 0.1, generator=generator)
