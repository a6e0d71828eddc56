"""The evaluation of one run's model: metrics on a set of rows, and findings about the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedbeat.runs.run import Run
from fedbeat.targets.ranking import SCORE_RANGE, Z_95, positive_class

TEST_ROWS, HOLDOUT_ROWS = "test rows", "held-out rows"
OUT_OF_FOLD_ROWS = "training rows, each predicted by models that did not train on it"
# By the name of the rows: the prefix of their stored metrics, and the names of accuracy and loss.
STORED_NAMES = {
    TEST_ROWS: ("", "test_accuracy", "test_loss"),
    OUT_OF_FOLD_ROWS: ("out_of_fold_", "agreement", "model_loss"),
    HOLDOUT_ROWS: ("holdout_", "agreement", "loss"),
}


def without_prefix(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the metrics whose names start with the prefix, under the rest of their names."""
    return {name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)}


@dataclass(frozen=True)
class Histogram:
    """The predicted probability of one class, counted in bins. All shapes are [bins].

    Args:
        thresholds: The probability at which each bin begins, in ascending order.
        negatives: The number of rows in each bin that have another label.
        positives: The number of rows in each bin that have this class as their label.
    """

    thresholds: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray

    @property
    def true_positives(self) -> np.ndarray:
        """The number of positive rows at or above each threshold."""
        return self.positives[::-1].cumsum()[::-1]

    @property
    def false_positives(self) -> np.ndarray:
        """The number of negative rows at or above each threshold."""
        return self.negatives[::-1].cumsum()[::-1]

    @property
    def num_rows(self) -> float:
        return self.positives.sum() + self.negatives.sum()


@dataclass(frozen=True)
class Scores:
    """The metrics of one model on one set of rows.

    Args:
        rows_name: What the report calls the rows, such as "test rows".
        metrics: Numbers and arrays. Whatever the rows are, the keys are those used for test data.
        positive_class: With two classes, the one that the whole run takes as positive.
    """

    rows_name: str
    metrics: Mapping[str, Any]
    positive_class: int

    @classmethod
    def read(cls, run: Run, is_test: bool) -> "Scores | None":
        """Read a run's metrics on its test rows or its held-out rows. Return None without any."""
        return cls._read(run, TEST_ROWS if is_test else HOLDOUT_ROWS)

    @classmethod
    def read_out_of_fold(cls, run: Run) -> "Scores | None":
        """Read the metrics of Auto's out-of-fold predictions, to which its stack was fitted."""
        return cls._read(run, OUT_OF_FOLD_ROWS)

    @classmethod
    def read_best(cls, run: Run) -> "Scores | None":
        """Read the metrics on test rows, or else out of fold, or else on held-out rows."""
        return next(filter(None, (cls._read(run, rows_name) for rows_name in STORED_NAMES)), None)

    @classmethod
    def _read(cls, run: Run, rows_name: str) -> "Scores | None":
        prefix, accuracy, loss = STORED_NAMES[rows_name]
        if not run.figure(f"{prefix}scored"):
            return None
        arrays, metrics = run.arrays, dict[str, Any]()
        for stage in run.finished:
            if stage not in run.summary["yardsticks"]:
                details = run.details(stage)
                metrics |= without_prefix(details["overall"] | details["arrays"], prefix)
        metrics |= {
            "test_accuracy": run.figure(prefix + accuracy),
            "test_loss": run.figure(prefix + loss),
        }
        return cls(rows_name, metrics, positive_class(arrays))

    @property
    def curve_classes(self) -> list[int]:
        """The classes to draw curves for: the positive one of two, or else all that occur."""
        if not self.metrics.get("score_counts"):
            return []
        totals = np.array(self.metrics["score_counts"]).sum(2)  # [negatives or positives, C]
        classes = np.flatnonzero(totals.all(0)).tolist()
        return [self.positive_class] if totals.shape[1] == 2 and classes else classes

    def histogram(self, label: int) -> Histogram:
        """Return the histogram of the predicted probability of one class."""
        negatives, positives = np.array(self.metrics["score_counts"], float)[:, label]
        num_bins = len(positives)
        log_odds = (np.arange(num_bins) / num_bins - 0.5) * SCORE_RANGE
        return Histogram(1 / (1 + np.exp(-log_odds)), negatives, positives)

    def auroc_interval(self) -> tuple[float, float] | None:
        """Return the 95% interval of the AUROC, or None if the AUROC is not defined."""
        auroc, standard_error = self.metrics.get("auroc"), self.metrics.get("auroc_error")
        if auroc is None or standard_error is None:
            return None
        return max(auroc - Z_95 * standard_error, 0), min(auroc + Z_95 * standard_error, 1)


@dataclass(frozen=True)
class Evaluation:
    """The part of a report that needs the data itself, and not only the run folder.

    Args:
        overall: The metrics on all rows of the data that the model was not trained on.
        clients: The same metrics for each client.
        notes: For each client, the range of its share of wrong labels, and the model it has kept.
        warnings: Sentences on what is odd about the data.
        columns: For a table, each column's name, type, gaps and use.
        wrong_by_class: After checks, each label's name, rows, checks and share of wrong ones.
    """

    overall: Scores | None = None
    clients: Mapping[str, Scores] = field(default_factory=dict)
    notes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    columns: Sequence[Sequence[str]] = ()
    wrong_by_class: Sequence[Sequence[str]] = ()
