"""ROC, precision and recall, calibration and confusion, from counts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbeat.reports.plots.style import COLOURS, add_legend, new_figure, short, styled
from fedbeat.reports.standing import Scores

Curve = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

CALIBRATION_POINTS, LEAST_ROWS_A_POINT = 10, 30
GUIDE: dict[str, Any] = {"color": "#888888", "linestyle": "--", "linewidth": 1}


@styled
def roc_plot(scores: Scores, classes: Sequence[str]) -> Figure:
    def curve(_: np.ndarray, others: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.append(above(others), 0) / others.sum(), np.append(above(own), 0) / own.sum()

    figure, axes = _curves(scores, classes, curve)
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlabel="false alarms among the other rows", ylabel="recall: rows of the class found")
    return figure


@styled
def precision_plot(scores: Scores, classes: Sequence[str]) -> Figure:
    def curve(_: np.ndarray, others: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found, flagged = (above(each)[own > 0] for each in (own, own + others))
        return found / own.sum(), found / flagged

    figure, axes = _curves(scores, classes, curve)
    if len(scores.positive) == 1:
        _, others, own = scores.counts(scores.positive[0])
        axes.axhline(own.sum() / (own + others).sum(), **GUIDE)
    axes.set(
        xlabel="recall: rows of the class found", ylabel="precision: flagged rows that are right"
    )
    return figure


@styled
def calibration_plot(scores: Scores) -> Figure:
    """Each point stands for about as many predictions. With several classes, for those of all."""
    parts = [scores.counts(label) for label in scores.positive]
    starts, own = parts[0][0], sum(each[2] for each in parts)
    rows = np.sum([each[1] + each[2] for each in parts], 0)
    middles = (starts + np.append(starts[1:], 1)) / 2
    points = int(np.clip(rows.sum() // LEAST_ROWS_A_POINT, 2, CALIBRATION_POINTS))
    by_rows = ((rows.cumsum() - rows / 2) / rows.sum() * points).astype(int)
    groups = by_rows if len(parts) == 1 else (middles * CALIBRATION_POINTS).astype(int)
    sizes, predicted, observed = (np.bincount(groups, each) for each in (rows, rows * middles, own))
    figure = new_figure()
    axes, used = figure.subplots(), sizes > 0
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.plot(predicted[used] / sizes[used], observed[used] / sizes[used], "o-", color=COLOURS[0])
    axes.set(xlabel="predicted probability", ylabel="share that has the label")
    axes.grid()
    return figure


@styled
def confusion_plot(scores: Scores, classes: Sequence[str]) -> Figure:
    counts, names = np.array(scores.metrics["confusion"]), [short(name, 12) for name in classes]
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    figure = new_figure()
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for (row, column), count in np.ndenumerate(counts):
        colour, size = "white" if shares[row, column] > 0.6 else "black", min(10, 80 / len(names))
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, size=size)
    axes.set_xticks(range(len(names)), names, rotation=90 * (len(names) > 4))
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="label")
    axes.spines[:].set_visible(False)
    return figure


def above(counts: np.ndarray) -> np.ndarray:
    """For each bin, the count in it and in all higher ones."""
    return counts[::-1].cumsum()[::-1]


def _curves(scores: Scores, classes: Sequence[str], curve: Curve) -> tuple[Figure, Axes]:
    figure, handles = new_figure(), []
    axes = figure.subplots()
    for at, label in enumerate(scores.positive):
        colour = COLOURS[at] if len(scores.positive) <= len(COLOURS) else colormaps["tab20"](at)
        handles += axes.plot(*curve(*scores.counts(label)), color=colour)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid()
    add_legend(figure, handles, [classes[label] for label in scores.positive])
    return figure, axes
