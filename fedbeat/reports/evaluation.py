"""The evaluation of one run's model: metrics on a set of rows, and findings about the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fedbeat.data.description.cohort import Variable
from fedbeat.reports.explanation import Explanation
from fedbeat.runs.metrics import without_prefix
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import SCORE_RANGE, Z_95, positive_class

TEST_ROWS, OUT_OF_FOLD_ROWS, HOLDOUT_ROWS = "test rows", "out-of-fold rows", "held-out rows"
# By each set of rows, from the best evidence down: what its metrics' names start with in a run's
# folder, and the names of its accuracy and its log loss.
STORED_NAMES = {
    TEST_ROWS: ("", "test_accuracy", "test_loss"),
    OUT_OF_FOLD_ROWS: ("out_of_fold_", "out_of_fold_agreement", "out_of_fold_model_loss"),
    HOLDOUT_ROWS: ("holdout_", "holdout_agreement", "holdout_loss"),
}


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
    def read_best(cls, run: Run) -> "Scores | None":
        """Read the metrics on test rows, or else out of fold, or else on held-out rows."""
        return next(iter(stored_scores(run)), None)

    def describe_rows(self) -> str:
        """Return the number of rows with their name, such as `276 test rows`."""
        return f"{self.metrics['scored']:,.0f} {self.rows_name}"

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
class Goal:
    """A recall or a precision of the positive class that a threshold is to reach."""

    metric: Literal["recall", "precision"]
    share: float

    def __str__(self) -> str:
        return f"{self.metric} {100 * self.share:.10g}%"


@dataclass(frozen=True)
class ClientCohort:
    """The outcome and the columns of one or more clients' rows, which are `units` groups."""

    name: str
    rows: int
    units: int
    variables: Sequence[Variable]


@dataclass(frozen=True)
class Breakdown:
    """A table of metrics by sets of rows. Its note says what they are of, or why there are none."""

    note: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Evaluation:
    """The part of a report that needs the data or the user's flags, and not only the run folder.

    Args:
        overall: The metrics on all rows of the data that the model was not trained on.
        clients: The same metrics for each client.
        notes: For each client, the range of its share of wrong labels, and the model it has kept.
        warnings: Sentences on what is odd about the data, the `Serious` ones first.
        columns: For a table, each column's name, type and use.
        wrong_by_class: After checks, each label's name, rows, checks and share of wrong ones.
        cohort: In a simulation, all rows and then each client's. At a site, its training rows.
        subgroups: The metrics by the column that the user chose.
        unseen_clients: The metrics at each client of a model that never saw that client.
        goals: What the user wants thresholds for.
        explanation: The importance of the columns, and the effects of the leading ones.
    """

    overall: Scores | None = None
    clients: Mapping[str, Scores] = field(default_factory=dict)
    notes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    columns: Sequence[Sequence[str]] = ()
    wrong_by_class: Sequence[Sequence[str]] = ()
    cohort: Sequence[ClientCohort] = ()
    subgroups: Breakdown | None = None
    unseen_clients: Breakdown | None = None
    goals: Sequence[Goal] = ()
    explanation: Explanation | None = None


def stored_scores(run: Run) -> list[Scores]:
    """Read a run's totals on those that it has of test, out-of-fold and held-out rows, in order."""
    stored: dict[str, Any] = {}
    for stage in _stages_without_yardsticks(run):
        details = run.details(stage)
        stored |= details["overall"] | details["arrays"]
    return _split_by_rows(stored, positive_class(run.arrays))


def stored_client_scores(run: Run) -> dict[str, Scores]:
    """Read each client's numbers on its out-of-fold rows, or else on its held-out rows."""
    stored: dict[str, dict[str, Any]] = {}
    for stage in _stages_without_yardsticks(run):
        for client, metrics in run.details(stage)["clients"].items():
            stored.setdefault(client, {}).update(metrics)
    positive = positive_class(run.arrays)
    return {
        client: scores
        for client, metrics in sorted(stored.items())
        for scores in reversed(_split_by_rows(metrics, positive))
        if scores.rows_name != TEST_ROWS
    }


def score_sets(run: Run, evaluation: Evaluation) -> list[Scores]:
    """Return the metrics on each set of rows that a report shows. The first set leads.

    That is the test rows, if there are any. At a site it is the site's own, before the totals.
    """
    from_data = [evaluation.overall] if evaluation.overall else []
    if run.by_client:  # The stored metrics then pool the models of all clients.
        return from_data
    stored = stored_scores(run)
    tests = [scores for scores in stored if scores.rows_name == TEST_ROWS]
    others = stored[len(tests) :]
    if run.data["role"] != "site":
        return tests + (from_data or others)
    at_site = [
        replace(scores, rows_name=f"{scores.rows_name} at this site") for scores in from_data
    ]
    totals = [replace(scores, rows_name=f"{scores.rows_name} of all sites") for scores in others]
    return at_site + tests + totals


def _stages_without_yardsticks(run: Run) -> list[str]:
    yardsticks = run.summary["yardsticks"]
    return [stage for stage in run.finished if stage not in yardsticks]


def _split_by_rows(stored: Mapping[str, Any], positive: int) -> list[Scores]:
    return [
        Scores(
            rows_name,
            without_prefix(stored, prefix)
            | {"test_accuracy": stored.get(accuracy), "test_loss": stored.get(loss)},
            positive,
        )
        for rows_name, (prefix, accuracy, loss) in STORED_NAMES.items()
        if stored.get(f"{prefix}scored")
    ]
