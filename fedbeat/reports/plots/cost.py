"""What each method costs in time and traffic."""

from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.figures import number
from fedbeat.reports.plots.style import lines, name_rows, new_figure, styled

PANELS = {"seconds": ("seconds", 1), "bytes": ("megabytes, both ways", 1e6)}


@styled
def cost_plot(comparison: Comparison, setting: str = "") -> Figure | None:
    scores = {name: comparison.scores(setting, name) for name in PANELS}
    methods, looks = list(scores["seconds"]), lines(comparison)
    if not methods:
        return None
    figure = new_figure(0.7 + 0.22 * len(methods))
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (name, (label, unit)) in zip(panels, PANELS.items(), strict=True):
        values = [scores[name][method].value.mean / unit for method in methods]
        bars = axes.barh(range(len(methods)), values, color=[looks[m]["color"] for m in methods])
        axes.bar_label(bars, [number(name, value) for value in values], padding=3, size=7)
        axes.set_xlabel(label)
        axes.margins(x=0.25)
        name_rows(axes, methods, are_methods=True)
    return figure
