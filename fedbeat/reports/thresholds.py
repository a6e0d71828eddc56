"""Thresholds for `predict` that reach a recall or a precision. They need counts, and no rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbeat.reports.cells import TO, format_rate
from fedbeat.reports.evaluation import Goal, Scores
from fedbeat.reports.table_formats import MISSING, Table

DECIMALS = 7  # So many that rounding moves no row across a threshold.
ROUND_GOALS = [
    Goal(metric, share) for metric in ("recall", "precision") for share in (0.8, 0.9, 0.95, 0.99)
]


@dataclass(frozen=True)
class OperatingPoint:
    """What one threshold does on a set of rows.

    Args:
        threshold: For `predict --threshold`, which applies it to the second class.
        positives: The number of rows of the positive class, of which `true_positives` are flagged.
        negatives: The number of other rows, of which `false_positives` are flagged.
    """

    threshold: float
    true_positives: float
    false_positives: float
    positives: float
    negatives: float

    def cells(self) -> dict[str, str]:
        """Return the cells of a table's row by their headings."""
        flagged = self.true_positives + self.false_positives
        return {
            "--threshold": f"{self.threshold:.{DECIMALS}f}".rstrip("0"),
            "recall": format_rate(self.true_positives / self.positives, self.positives),
            "precision": format_rate(self.true_positives / flagged, flagged),
            "false alarms": f"{self.false_positives / self.negatives:.1%}",
            "rows flagged": f"{flagged:,.0f}",
        }


def find_operating_point(scores: Scores, goal: Goal) -> OperatingPoint | None:
    """Return the highest threshold for a recall, or that with the most recall for a precision.

    Only the edges of the bins are tried, since counts are exact there. The lowest bin has no edge.
    Return None if no edge reaches the goal.
    """
    histogram = scores.histogram(scores.positive_class)
    hits, false_alarms = histogram.true_positives, histogram.false_positives
    totals = hits[0] if goal.metric == "recall" else np.maximum(hits + false_alarms, 1)
    edges = 1 + np.flatnonzero((hits / totals)[1:] >= goal.share)
    if not len(edges):
        return None
    if goal.metric == "precision":
        edges = edges[hits[edges] == hits[edges[0]]]
    edge, scale = edges[-1], 10**DECIMALS
    # Either way it is rounded so that a row exactly on the edge is flagged, as it was counted.
    threshold = math.floor(histogram.thresholds[edge] * scale)
    if scores.positive_class == 0:
        threshold = scale - threshold + 1
    return OperatingPoint(
        threshold / scale, hits[edge], false_alarms[edge], hits[0], false_alarms[0]
    )


def describe_goal(scores: Scores, classes: Sequence[str], goal: Goal) -> str:
    """Say which threshold reaches a goal, on which rows, and at what price."""
    subject = f"{goal} of '{classes[scores.positive_class]}' on {scores.describe_rows()}"
    if (point := find_operating_point(scores, goal)) is None:
        return f"No threshold reaches {subject}."
    cells = {name: cell.replace(TO, " to ") for name, cell in point.cells().items()}
    return (
        f"For {subject}, use predict --threshold {cells['--threshold']}\n"
        f"  There it gives recall {cells['recall']} and precision {cells['precision']}, and flags "
        f"{cells['false alarms']} of the other rows. New rows may fall short."
    )


def threshold_table(scores: Scores, classes: Sequence[str], goals: Sequence[Goal]) -> Table:
    """Tabulate the round goals and the user's `goals`, which are set in bold."""
    header = ["to reach", "--threshold", "recall", "precision", "false alarms", "rows flagged"]
    all_goals = sorted(
        {*ROUND_GOALS, *goals}, key=lambda goal: (goal.metric != "recall", goal.share)
    )
    rows = []
    for goal in all_goals:
        point = find_operating_point(scores, goal)
        cells = point.cells() if point else {"--threshold": "none does"}
        rows.append([str(goal), *(cells.get(column, MISSING) for column in header[1:])])
    caption = f"Thresholds for '{classes[scores.positive_class]}', on {scores.describe_rows()}"
    return Table(caption, header, rows, {(all_goals.index(goal), 1) for goal in goals})
