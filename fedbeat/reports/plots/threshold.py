"""The plot of how many samples FedBeat's threshold keeps, and how many are labelled correctly."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.plots.style import LineStyle, add_legend, line_styles, new_figure, with_style

# An accuracy over fewer samples than this says little, and would stretch the axis.
MIN_SAMPLES = 10
LABELLED_THRESHOLDS = (0.3, 0.5, 0.65, 0.8)


@with_style
def threshold_plot(comparison: Comparison, setting: str = "") -> Figure | None:
    """Plot a curve for each method, over all seeds. Without true labels, plot only the counts."""
    styles = line_styles(comparison)
    figure = new_figure(2.8)
    axes = figure.subplots()
    handles = {}
    plotted_counts: list[np.ndarray] = []
    for method in comparison.methods:
        by_seed = [entry.run.arrays for entry in comparison.started_entries(method, setting)]
        by_seed = [arrays for arrays in by_seed if "extracted_by_threshold" in arrays]
        counts = np.array([arrays["extracted_by_threshold"] for arrays in by_seed], float)
        # Methods that share their warm-up would draw the same curve.
        if not by_seed or any(np.array_equal(counts, other) for other in plotted_counts):
            continue
        plotted_counts.append(counts)
        thresholds = np.arange(counts.shape[1]) / counts.shape[1]
        if "accuracy_by_threshold" in by_seed[0]:
            accuracy = np.array([arrays["accuracy_by_threshold"] for arrays in by_seed], float)
            handles[method] = _draw_accuracy(axes, thresholds, counts, accuracy, styles[method])
        else:
            (handles[method],) = axes.plot(thresholds, counts.mean(0), **styles[method])
            axes.set(xlabel="threshold τ", ylabel="samples extracted")
    if not handles:
        return None
    axes.margins(0.08)
    axes.grid()
    add_legend(figure, list(handles.values()), list(handles), has_formulas=True)
    return figure


def _draw_accuracy(
    axes: Axes, thresholds: np.ndarray, counts: np.ndarray, accuracy: np.ndarray, style: LineStyle
) -> Line2D:
    """Draw accuracy against count. Both have the shape [seeds, thresholds]."""
    has_enough = counts.mean(0) >= MIN_SAMPLES
    counts, accuracy = counts[:, has_enough], accuracy[:, has_enough]
    mean_counts = counts.mean(0)
    percentages = 100 * np.nansum(accuracy * counts, 0) / counts.sum(0)
    (line,) = axes.plot(mean_counts, percentages, marker="o", markersize=2.5, **style)
    for threshold, x, y in zip(thresholds[has_enough], mean_counts, percentages, strict=True):
        if threshold in LABELLED_THRESHOLDS:
            axes.text(x, y, f" τ {threshold:g}", color=style["color"], size=7, va="bottom")
    axes.set(xlabel="samples extracted", ylabel="pseudo-label accuracy (%)")
    return line
