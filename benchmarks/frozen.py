"""The bytes that a client exchanges in a round, when only the head of a ResNet-18 is trained.

python -m benchmarks.frozen
"""

import tempfile
from pathlib import Path
from typing import Any, Self

from torch import nn

import fedbeat as fb
from benchmarks.joint import write_random
from benchmarks.tables import print_table

PLAN = fb.Plan(rounds=3, max_steps=1)


class MovingStatistics(fb.ResNet18):
    """Only the last layer is trained, but batch norm goes on measuring."""

    def __init__(self) -> None:
        super().__init__([3, 8, 8], 10)
        self.requires_grad_(False)
        self.fc.requires_grad_(True)


class HeadOnly(MovingStatistics):
    def train(self, mode: bool = True) -> Self:
        return super().train(False)


CASES: dict[str, tuple[fb.Method, type[nn.Module], dict[str, Any]]] = {
    "FedAvg": (fb.FedAvg(PLAN), HeadOnly, {}),
    "JointTransition": (fb.JointTransition(fb.Plan(rounds=1, max_steps=1), PLAN), HeadOnly, {}),
    "FedAvg, `int8`": (fb.FedAvg(PLAN), HeadOnly, {"compress": "int8"}),
    "FedAvg, secure sums": (fb.FedAvg(PLAN), HeadOnly, {"privacy": fb.Privacy(secure=True)}),
    "FedAvg, batch norm in training mode": (fb.FedAvg(PLAN), MovingStatistics, {}),
}


def main() -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        data = write_random(Path(folder, "images.npz"), (60, 8, 8, 3), 10)
        for index, (name, (method, network, options)) in enumerate(CASES.items()):
            trainer = fb.FederatedTrainer(devices=1, threads=1, progress=False, **options)
            run = trainer.fit(method, data, network, run_dir=Path(folder, str(index)))
            clients = len(run.data["description"]["sizes"])
            first, middle = run.metrics[0], run.metrics[-2]  # The last round has the final scores.
            sizes = first["bytes_down"], middle["bytes_down"], middle["bytes_up"]
            rows[name] = [f"{size / clients / 1e3:,.1f}" for size in sizes]
    print_table(["First round, kB down", "Later, kB down", "kB up"], rows)


if __name__ == "__main__":
    main()
