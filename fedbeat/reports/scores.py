"""The parts of a comparison: its runs, and a metric over seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Protocol

from fedbeat.reports.figures import shown, title
from fedbeat.runs.run import Run


@dataclass
class Entry:
    """One run of a comparison. `error` says why it failed, if it did."""

    method: str
    setting: str
    seed: int
    path: Path
    is_bound: bool = False
    error: str | None = None

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.method, self.setting, f"seed {self.seed}")))

    @property
    def run(self) -> Run:
        return Run(self.path)

    @property
    def is_started(self) -> bool:
        return (self.path / "summary.json").exists()

    @property
    def is_finished(self) -> bool:
        return self.is_started and self.run.summary["finished"]

    def figure(self, name: str) -> float | None:
        """None unless the run is finished and has that figure."""
        return self.run.figure(name) if self.is_finished else None

    def result(self, figures: Sequence[str] = ()) -> str:
        if self.error:
            return f"failed. {self.error.strip().splitlines()[-1]}"
        name = figures[0] if figures else main_figure([self])
        value = shown(name, self.figure(name))
        return f"{title(name)} {value}" if value else "done" if self.is_finished else "not finished"


@dataclass(frozen=True)
class Spread:
    """The mean of some seeds' values, and their sample deviation, which one value does not have."""

    mean: float
    deviation: float | None
    seeds: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))


@dataclass(frozen=True)
class Score:
    """One figure of one method in one setting.

    Args:
        value: Over the seeds that finished.
        rival: The best other method by its mean. A bound is never one.
        lead: The difference to the rival, seed by seed.
    """

    value: Spread
    rival: str | None = None
    lead: Spread | None = None


class Scored(Protocol):
    """What its tables need of a `Comparison`."""

    entries: Sequence[Entry]
    methods: list[str]
    settings: list[str]
    seeds: list[int]
    bounds: set[str]

    @property
    def figures(self) -> list[str]: ...

    def started(self, method: str | None = None, setting: str | None = None) -> list[Entry]: ...

    def scores(self, setting: str = "", figure: str | None = None) -> dict[str, Score]: ...

    def by_client(self, method: str, setting: str = "") -> dict[str, dict[str, Spread]]: ...

    def rows(self) -> list[dict[str, Any]]: ...


def main_figure(entries: Iterable[Entry]) -> str:
    values = (entry.figure("test_accuracy") for entry in entries)
    return "test_accuracy" if any(each is not None for each in values) else "holdout_agreement"
