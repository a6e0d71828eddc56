"""One run of a comparison."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedbeat.blueprint import Buildable
from fedbeat.data.options import FederatedData
from fedbeat.federation.stage import Method
from fedbeat.federation.trainer import FederatedTrainer
from fedbeat.runs.run import Run


@dataclass(frozen=True)
class Cell:
    """One method in one setting. `trainer` is called in the process that trains."""

    method: Method
    data: FederatedData
    network: Buildable | None
    trainer: Callable[[], FederatedTrainer]


@dataclass(frozen=True, eq=False)
class Trial:
    """A cell with a seed. `labels` holds the names of its `group`, `method` and `setting`."""

    cell: Cell
    seed: int
    path: Path
    labels: Mapping[str, str]

    def __str__(self) -> str:
        names = (self.labels["method"], self.labels["setting"], f"seed {self.seed}")
        return ", ".join(filter(None, names))

    def run(self, donor: Path | None) -> Run:
        trainer = self.cell.trainer()
        trainer.progress = False
        parts = self.cell.method, self.cell.data, self.cell.network
        return trainer.fit(
            *parts, seed=self.seed, run_dir=self.path, from_run=donor, labels=self.labels
        )
