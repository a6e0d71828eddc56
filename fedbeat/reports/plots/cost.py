"""The plot of each method's time and traffic."""

from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.metric_names import format_number
from fedbeat.reports.plots.style import label_rows, line_styles, new_figure, with_style

# For each metric, the label of its axis and the size of that axis's unit.
PANELS = {"seconds": ("seconds", 1), "bytes": ("megabytes, both ways", 1e6)}


@with_style
def cost_plot(comparison: Comparison, setting: str = "") -> Figure | None:
    """Plot each method's seconds and megabytes as bars, from the means over seeds."""
    scores = {metric: comparison.scores(setting, metric) for metric in PANELS}
    methods = list(scores["seconds"])
    if not methods:
        return None
    styles = line_styles(comparison)
    colours = [styles[method]["color"] for method in methods]
    figure = new_figure(0.7 + 0.22 * len(methods))
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (metric, (label, unit)) in zip(panels, PANELS.items(), strict=True):
        values = [scores[metric][method].value.mean / unit for method in methods]
        bars = axes.barh(range(len(methods)), values, color=colours)
        axes.bar_label(bars, [format_number(metric, value) for value in values], padding=3, size=7)
        axes.set_xlabel(label)
        axes.margins(x=0.25)
        label_rows(axes, methods, has_formulas=True)
    return figure
