"""Plots of ROC, precision and recall, calibration and confusion. They need counts, and no rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbeat.reports.evaluation import Histogram, Scores
from fedbeat.reports.plots.style import COLOURS, add_legend, new_figure, shorten, with_style

# The x and the y of a curve's points.
Curve = tuple[np.ndarray, np.ndarray]

MAX_CALIBRATION_POINTS = 10
MIN_ROWS_PER_POINT = 30
REFERENCE_LINE: dict[str, Any] = {"color": "#888888", "linestyle": "--", "linewidth": 1}
RECALL_LABEL = "recall: rows of the class found"


@with_style
def roc_plot(scores: Scores, classes: Sequence[str]) -> Figure:
    """Plot the true positive rate against the false positive rate."""
    figure, axes = _plot_class_curves(scores, classes, _roc_curve)
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    axes.set(xlabel="false alarms among the other rows", ylabel=RECALL_LABEL)
    return figure


@with_style
def precision_plot(scores: Scores, classes: Sequence[str]) -> Figure:
    """Plot precision against recall. With one curve, a line marks the precision of guessing."""
    figure, axes = _plot_class_curves(scores, classes, _precision_recall_curve)
    if len(scores.curve_classes) == 1:
        histogram = scores.histogram(scores.curve_classes[0])
        axes.axhline(histogram.positives.sum() / histogram.num_rows, **REFERENCE_LINE)
    axes.set(xlabel=RECALL_LABEL, ylabel="precision: flagged rows that are right")
    return figure


@with_style
def calibration_plot(scores: Scores) -> Figure:
    """Plot a reliability diagram.

    For a single class, each point stands for about equally many rows. For several, the predictions
    of all classes are pooled, and each point stands for an equal range of probabilities.
    """
    histograms = [scores.histogram(label) for label in scores.curve_classes]
    positives = np.sum([histogram.positives for histogram in histograms], 0)
    totals = positives + np.sum([histogram.negatives for histogram in histograms], 0)
    thresholds = histograms[0].thresholds
    bin_centres = (thresholds + np.append(thresholds[1:], 1)) / 2
    if len(histograms) == 1:
        num_points = int(np.clip(totals.sum() // MIN_ROWS_PER_POINT, 2, MAX_CALIBRATION_POINTS))
        quantiles = (totals.cumsum() - totals / 2) / totals.sum()
        point_of_bin = (quantiles * num_points).astype(int)
    else:
        point_of_bin = (bin_centres * MAX_CALIBRATION_POINTS).astype(int)
    sizes = np.bincount(point_of_bin, totals)
    has_rows = sizes > 0
    predicted = np.bincount(point_of_bin, totals * bin_centres)[has_rows] / sizes[has_rows]
    observed = np.bincount(point_of_bin, positives)[has_rows] / sizes[has_rows]

    figure = new_figure()
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    axes.plot(predicted, observed, "o-", color=COLOURS[0])
    axes.set(xlabel="predicted probability", ylabel="share that has the label")
    axes.grid()
    return figure


@with_style
def confusion_plot(scores: Scores, classes: Sequence[str]) -> Figure:
    """Plot the confusion matrix, with each cell shaded by its share of its label's rows."""
    counts = np.array(scores.metrics["confusion"])
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    names = [shorten(name, 12) for name in classes]
    font_size = min(10, 80 / len(names))
    figure = new_figure()
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, size=font_size)
    axes.set_xticks(range(len(names)), names, rotation=90 if len(names) > 4 else 0)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted", ylabel="label")
    axes.spines[:].set_visible(False)
    return figure


def _roc_curve(histogram: Histogram) -> Curve:
    false_positive_rate = histogram.false_positives / histogram.negatives.sum()
    true_positive_rate = histogram.true_positives / histogram.positives.sum()
    return np.append(false_positive_rate, 0), np.append(true_positive_rate, 0)


def _precision_recall_curve(histogram: Histogram) -> Curve:
    changes_recall = histogram.positives > 0
    true_positives = histogram.true_positives[changes_recall]
    flagged = true_positives + histogram.false_positives[changes_recall]
    return true_positives / histogram.positives.sum(), true_positives / flagged


def _plot_class_curves(
    scores: Scores, classes: Sequence[str], compute_curve: Callable[[Histogram], Curve]
) -> tuple[Figure, Axes]:
    labels = scores.curve_classes
    figure = new_figure()
    axes = figure.subplots()
    handles = []
    for index, label in enumerate(labels):
        colour = COLOURS[index] if len(labels) <= len(COLOURS) else colormaps["tab20"](index)
        x, y = compute_curve(scores.histogram(label))
        handles += axes.plot(x, y, color=colour)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid()
    add_legend(figure, handles, [classes[label] for label in labels])
    return figure, axes
