"""The work that every loop is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fedbeat as fb
from fedbeat.data.inputs.images import ImageFiles, Resampling

BATCH = 32
SGD: dict[str, Any] = {"lr": 0.02, "momentum": 0.9}


@dataclass(frozen=True)
class Workload:
    """FedAvg with one local epoch. A client has `samples` images, give or take `spread`."""

    network: str
    clients: int
    samples: int
    cohort: int
    rounds: int
    spread: int = 0
    test_samples: int = 2000
    source: str = "fashion_mnist"
    device: str = "cpu"
    hidden: Sequence[int] | None = field(default=None, hash=False)

    @property
    def blueprint(self) -> fb.Blueprint:
        return fb.Blueprint(
            self.network, **({} if self.hidden is None else {"hidden": self.hidden})
        )

    def write(self, folder: Path) -> None:
        """Put the clients' data and the test data where the loops will look for them."""
        from fedbeat.data.readers.dispatch import read

        train, test = read(self.source), read(self.source, part="test")
        offsets = np.resize(np.arange(-self.spread, self.spread + 1), self.clients)
        client = np.repeat(np.arange(self.clients), self.samples + offsets)
        rows, first = np.arange(len(client)) % len(train), slice(self.test_samples)
        np.savez(folder / "train.npz", x=_pixels(train.x)[rows], y=train.y[rows], client=client)
        np.savez(folder / "test.npz", x=_pixels(test.x)[first], y=test.y[first])

    def build(self, images: Tensor) -> nn.Module:
        torch.manual_seed(0)
        return self.blueprint(images.shape[1:], 10).to(self.device)

    def read(self, folder: Path, part: str = "train") -> list[tuple[Tensor, Tensor]]:
        """Each client's images and labels, scaled once and for all, on the device."""
        pixels, own = np.load(folder / "train.npz")["x"], np.load(folder / f"{part}.npz")
        x = (own["x"] - pixels.mean((0, 1, 2))) / pixels.std((0, 1, 2))
        images = torch.from_numpy(x).permute(0, 3, 1, 2)
        images = images.to(self.device, torch.float32, memory_format=torch.contiguous_format)
        labels = torch.from_numpy(own["y"]).to(self.device)
        sizes = np.bincount(own["client"]).tolist() if "client" in own else [len(labels)]
        return list(zip(images.split(sizes), labels.split(sizes), strict=True))

    @torch.no_grad()
    def accuracy(self, folder: Path, weights: dict[str, Tensor]) -> float:
        ((images, labels),) = self.read(folder, "test")
        network = self.build(images).eval()
        network.load_state_dict(weights)
        predicted = torch.cat([network(batch).argmax(1) for batch in images.split(128)])
        return float((predicted == labels).float().mean())


def _pixels(images: Any) -> np.ndarray:
    if isinstance(images, ImageFiles):
        images, _ = images.decode(max(images.shapes()), Resampling())
    return np.asarray(images)


DEVICE = Workload("SmallCNN", clients=1000, samples=20, spread=8, cohort=100, rounds=20)
WORKLOADS = {
    "silo": Workload("SmallCNN", clients=10, samples=1000, cohort=10, rounds=5),
    "device": DEVICE,
    "mlp": replace(DEVICE, network="MLP", rounds=40),
    "linear": replace(DEVICE, network="MLP", rounds=40, hidden=()),
    "paper": Workload("ResNet18", clients=4, samples=64, cohort=4, rounds=3, test_samples=100),
    # A round of the FedBeat paper's last two stages, for a GPU.
    "gpu": Workload("ResNet34", 10, 5000, cohort=10, rounds=6, source="cifar10", device="cuda"),
}
