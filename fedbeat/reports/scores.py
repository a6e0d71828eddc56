"""The parts of a comparison: its runs, and a metric's mean and deviation over seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from fedbeat.reports.metric_names import format_metric, join_names, metric_title
from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import Run


@dataclass
class Entry:
    """One run of a comparison.

    Args:
        is_bound: Whether the method is an upper or lower bound, such as training on true labels.
        error: The message or traceback of a run that failed.
    """

    method: str
    setting: str
    seed: int
    path: Path
    is_bound: bool = False
    error: str | None = None

    def __str__(self) -> str:
        return join_names(self.method, self.setting, f"seed {self.seed}")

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
        """Return a metric of the run, or None if the run is unfinished or lacks that metric."""
        return self.run.figure(name) if self.is_finished else None

    def describe_result(self, metrics: Sequence[str] = ()) -> str:
        """Return a few words on how the run ended: its error, or the first metric's value."""
        if self.error:
            return f"failed. {self.error.strip().splitlines()[-1]}"
        if not self.is_finished:
            return "not finished"
        metric = metrics[0] if metrics else self.run.headline.name
        value = format_metric(metric, self.figure(metric))
        return f"{metric_title(metric)} {value}" if value else "done"


@dataclass(frozen=True)
class Spread:
    """A metric's mean and sample standard deviation over seeds. One seed has no deviation."""

    mean: float
    deviation: float | None
    seeds: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """Summarise one value per seed."""
        deviation = stdev(values) if len(values) > 1 else None
        return cls(fmean(values), deviation, len(values))


@dataclass(frozen=True)
class Score:
    """One metric of one method in one setting.

    Args:
        value: The metric over the seeds that finished.
        rival: The other method with the best mean. A bound is never a rival.
        lead: This method's metric minus the rival's, paired by seed.
    """

    value: Spread
    rival: str | None = None
    lead: Spread | None = None


def default_metrics(entries: Iterable[Entry]) -> list[str]:
    """Return the main metric of each kind of target: on test rows if any run has those."""
    runs = [entry.run for entry in entries if entry.is_started]
    measured = {run.headline.name for run in runs if run.summary["finished"]}
    targets = dict.fromkeys(run.target for run in runs) or ["classes"]
    return [
        on_test if on_test in measured else on_holdout
        for on_test, on_holdout in map(HEADLINES.__getitem__, targets)
    ]
