"""How good one run's model is, in the form that a team's report needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedbeat.runs.run import Run
from fedbeat.targets.ranking import positive_class

# Each class's log-odds are counted from −10 to 10.
SCORE_RANGE = 20
TESTED = ("test_accuracy", "test_loss")


@dataclass(frozen=True)
class Scores:
    """One model on some rows.

    Args:
        rows: What to call them.
        metrics: Numbers and arrays, under the names of those of the test data.
        positive_class: With two classes, the one that the whole run takes as positive.
    """

    rows: str
    metrics: Mapping[str, Any]
    positive_class: int

    @classmethod
    def of(cls, run: Run) -> "Scores | None":
        """On the test data, else on the held-out rows. Runs of format 1 lack the counts."""
        arrays = run.arrays
        for prefix, rows in (("", "test rows"), ("holdout_", "held-out rows")):
            if run.figure(f"{prefix}scored") and not run.by_client:
                names = ("scored", "guess_accuracy", "auroc", "auroc_error", "average_precision")
                metrics: dict[str, Any] = {
                    n: run.figure(prefix + n) for n in (*names, "brier", "calibration_error")
                }
                metrics |= {n: arrays.get(prefix + n) for n in ("confusion", "score_counts")}
                own = ("holdout_agreement", "holdout_loss") if prefix else ()
                for name, stored in zip(TESTED, own or TESTED, strict=True):
                    metrics[name] = run.figure(stored)
                return cls(rows, metrics, positive_class(arrays))
        return None

    @property
    def positive(self) -> list[int]:
        """The classes to draw curves for: one of two, or else all that occur."""
        totals = np.array(self.metrics.get("score_counts") or np.zeros((2, 0, 0))).sum(2)
        occurring = np.flatnonzero(totals.all(0)).tolist()
        return [self.positive_class] if totals.shape[1] == 2 and occurring else occurring

    def counts(self, label: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probability at which each bin begins, its other rows, and its rows of this class."""
        others, own = np.array(self.metrics["score_counts"], float)[:, label]
        log_odds = (np.arange(len(own)) / len(own) - 0.5) * SCORE_RANGE
        return 1 / (1 + np.exp(-log_odds)), others, own


@dataclass(frozen=True)
class Standing:
    """What only the side that holds the data can tell.

    Args:
        overall: On all rows there that the model did not train on.
        clients: The same for each client.
        notes: For each client, its range of wrong labels and the model that it has kept.
        warnings: What is odd about the data.
        columns: For a table, each column's name, type and gaps, or why it is not used.
    """

    overall: Scores | None = None
    clients: Mapping[str, Scores] = field(default_factory=dict)
    notes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    columns: Sequence[Sequence[str]] = ()
