"""One run of a comparison, before it is trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedbeat.blueprint import Buildable
from fedbeat.data.options import FederatedData
from fedbeat.federation.stage import Method
from fedbeat.federation.trainer import StageTrainer
from fedbeat.reports.scores import Entry
from fedbeat.runs.run import Run


@dataclass(frozen=True)
class Cell:
    """One method in one setting: a cell of the results table.

    `trainer` makes a trainer. It is called in the process that trains.
    """

    method: Method
    data: FederatedData
    network: Buildable | None
    trainer: Callable[[], StageTrainer]


@dataclass(frozen=True, eq=False)
class Trial:
    """A cell with one seed. `labels` holds the names of its `group`, `method` and `setting`."""

    cell: Cell
    seed: int
    path: Path
    labels: Mapping[str, str]

    def __str__(self) -> str:
        return str(self.to_entry())

    def to_entry(self) -> Entry:
        """Return the record by which a `Comparison` lists this run."""
        method, setting = self.labels["method"], self.labels["setting"]
        return Entry(method, setting, self.seed, self.path, self.cell.method.is_bound)

    def run(self, from_run: Path | None) -> Run:
        """Train or resume the run, and copy the finished stages that it shares with `from_run`."""
        trainer = self.cell.trainer()
        trainer.progress = False
        return trainer.fit(
            self.cell.method,
            self.cell.data,
            self.cell.network,
            seed=self.seed,
            run_dir=self.path,
            from_run=from_run,
            labels=self.labels,
        )
