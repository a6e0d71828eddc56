"""A regression's table of coefficients, as a run stores it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedbeat.files import write_csv
from fedbeat.runs.run import Run

FILE = "coefficients.csv"
# The entry of a stage's checkpoint that goes into its `figures.json`, and so to every site.
KEY = "coefficients"


class Coefficient(NamedTuple):
    """A term's estimate, standard error and 95% interval. All are None if it has no sound one."""

    term: str
    estimate: float | None = None
    error: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Coefficients:
    """The result of a regression.

    Args:
        title: A sentence on the model and its rows.
        ratio: What the exponential of an estimate is called, if it has a meaning.
        intercepts: The terms that are no effect of a column.
        notes: Sentences on how to read the table, and `warnings` on the terms without an estimate.
    """

    title: str
    ratio: str | None
    rows: list[Coefficient]
    intercepts: list[str]
    notes: list[str]
    warnings: list[str]

    @classmethod
    def of(cls, run: Run) -> "Coefficients | None":
        """Return the run's table, or None if its method makes none."""
        for stage in run.finished:
            if stored := run.details(stage).get(KEY):
                parts = {name: _printable(part) for name, part in stored.items()}
                return cls(**{**parts, "rows": [Coefficient(*row) for row in parts["rows"]]})
        return None


def _printable(part: Any) -> Any:
    """Blank out control characters in nested texts: a site prints what the coordinator has sent."""
    if isinstance(part, str):
        return "".join(char if char.isprintable() else " " for char in part)
    return list(map(_printable, part)) if isinstance(part, list) else part


def write_coefficients(run_dir: Path, details: Mapping[str, Any]) -> None:
    """Write the run's `coefficients.csv`, if these details of a stage hold a table."""
    if KEY in details:
        write_csv(run_dir / FILE, [Coefficient(*row)._asdict() for row in details[KEY]["rows"]])
