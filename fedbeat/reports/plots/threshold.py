"""What FedBeat's threshold trades: how many samples are kept, and how many of them are right."""

import numpy as np
from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.plots.style import add_legend, lines, new_figure, styled

# An accuracy over fewer samples than this says little, and would take over the axis.
FEWEST_SAMPLES = 10
LABELLED = (0.3, 0.5, 0.65, 0.8)


@styled
def threshold_plot(comparison: Comparison, setting: str = "") -> Figure | None:
    """A curve per method, over all seeds. Without true labels, the count alone."""
    figure, looks, handles = new_figure(2.8), lines(comparison), {}
    drawn: list[np.ndarray] = []
    axes = figure.subplots()
    for method in comparison.methods:
        seeds = [entry.run.arrays for entry in comparison.started(method, setting)]
        seeds = [arrays for arrays in seeds if "extracted_by_threshold" in arrays]
        counts = np.array([arrays["extracted_by_threshold"] for arrays in seeds], dtype=float)
        if not seeds or any(np.array_equal(counts, other) for other in drawn):
            continue
        drawn.append(counts)
        thresholds = np.arange(counts.shape[1]) / counts.shape[1]
        if "accuracy_by_threshold" not in seeds[0]:
            (handles[method],) = axes.plot(thresholds, counts.mean(0), **looks[method])
            axes.set(xlabel="threshold τ", ylabel="samples extracted")
            continue
        accuracy = np.array([arrays["accuracy_by_threshold"] for arrays in seeds], dtype=float)
        enough = counts.mean(0) >= FEWEST_SAMPLES
        right = 100 * np.nansum(accuracy * counts, 0)[enough] / counts.sum(0)[enough]
        points = counts.mean(0)[enough], right
        (handles[method],) = axes.plot(*points, marker="o", markersize=2.5, **looks[method])
        for threshold, x, y in zip(thresholds[enough], *points, strict=True):
            if threshold in LABELLED:
                axes.text(
                    x, y, f" τ {threshold:g}", color=looks[method]["color"], size=7, va="bottom"
                )
        axes.set(xlabel="samples extracted", ylabel="pseudo-labels right (%)")
    if not handles:
        return None
    axes.margins(0.08)
    axes.grid()
    add_legend(figure, list(handles.values()), list(handles), are_methods=True)
    return figure
