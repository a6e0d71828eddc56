"""The plot of a metric against a number that the settings range over."""

import re
from collections import defaultdict
from collections.abc import Mapping

from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.metric_names import axis_of, metric_title
from fedbeat.reports.plots.style import add_legend, line_styles, new_figure, shorten, with_style

_LAST_NUMBER = re.compile(r"(.*?)(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(\D*)")
# Numbers that span more than this factor get a logarithmic axis.
LOG_AXIS_RATIO = 30
MAX_TICKS = 8


def find_sweeps(comparison: Comparison) -> dict[str, dict[float, str]]:
    """Group the settings whose names differ only in their last number.

    The settings `rate 0.2` and `rate 0.4` give `{"rate": {0.2: "rate 0.2", 0.4: "rate 0.4"}}`.
    """
    groups: dict[str, dict[float, str]] = defaultdict(dict)
    for setting in comparison.settings:
        if match := _LAST_NUMBER.fullmatch(setting):
            prefix, number, suffix = match.groups()
            name = f"{prefix.strip(' =')} {suffix}".strip()
            groups[name][float(number)] = setting
    return {name: dict(sorted(group.items())) for name, group in groups.items() if len(group) > 1}


@with_style
def sweep_plot(comparison: Comparison, name: str, settings: Mapping[float, str]) -> Figure | None:
    """Plot each method's mean of the first metric over one sweep, with bars of one deviation."""
    metric = comparison.figures_of(next(iter(settings.values())))[0]
    scale, label = axis_of(metric, metric_title(metric))
    scores_at = {x: comparison.scores(setting, metric) for x, setting in settings.items()}
    styles = line_styles(comparison)
    figure = new_figure()
    axes = figure.subplots()
    handles = {}
    for method in comparison.methods:
        points = {x: scores[method].value for x, scores in scores_at.items() if method in scores}
        if points:
            means = [scale * spread.mean for spread in points.values()]
            deviations = [scale * (spread.deviation or 0) for spread in points.values()]
            style = {"marker": "o", "markersize": 3, "capsize": 2, **styles[method]}
            handles[method] = axes.errorbar(list(points), means, deviations, **style).lines[0]
    if not handles:
        return None
    if 0 < LOG_AXIS_RATIO * min(settings) < max(settings):
        axes.set_xscale("log")
    if len(settings) <= MAX_TICKS:
        axes.set_xticks(list(settings), [f"{x:g}" for x in settings])
    axes.set(xlabel=shorten(name, 60), ylabel=label)
    axes.grid()
    add_legend(figure, list(handles.values()), list(handles), has_formulas=True)
    return figure
