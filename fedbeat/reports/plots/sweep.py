"""A metric against a number that the settings range over."""

import re
from collections import defaultdict
from collections.abc import Mapping

from matplotlib.figure import Figure

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.figures import is_share, title
from fedbeat.reports.plots.style import add_legend, lines, new_figure, short, styled

_LAST_NUMBER = re.compile(r"(.*?)(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(\D*)")
# Numbers that span more than this factor get a logarithmic axis.
WIDE = 30


def sweeps(comparison: Comparison) -> dict[str, dict[float, str]]:
    """Settings whose names differ in their last number alone, by the rest and by that number."""
    found: dict[str, dict[float, str]] = defaultdict(dict)
    for setting in comparison.settings:
        if match := _LAST_NUMBER.fullmatch(setting):
            before, number, after = match.groups()
            found[f"{before.strip(' =')} {after}".strip()][float(number)] = setting
    return {name: dict(sorted(own.items())) for name, own in found.items() if len(own) > 1}


@styled
def sweep_plot(comparison: Comparison, name: str, settings: Mapping[float, str]) -> Figure | None:
    """A curve for each method: the mean of the first metric, with bars of one deviation."""
    metric, figure, looks, handles = comparison.figures[0], new_figure(), lines(comparison), {}
    axes, scale = figure.subplots(), 100 if is_share(metric) else 1
    columns = {number: comparison.scores(setting) for number, setting in settings.items()}
    for method in comparison.methods:
        if own := {x: scores[method].value for x, scores in columns.items() if method in scores}:
            means = [scale * each.mean for each in own.values()]
            bars = [scale * (each.deviation or 0) for each in own.values()]
            style = {"marker": "o", "markersize": 3, "capsize": 2, **looks[method]}
            handles[method] = axes.errorbar(list(own), means, bars, **style).lines[0]
    if not handles:
        return None
    if 0 < WIDE * min(settings) < max(settings):
        axes.set_xscale("log")
    if len(settings) <= 8:
        axes.set_xticks(list(settings), [f"{each:g}" for each in settings])
    axes.set(xlabel=short(name, 60), ylabel=title(metric) + " (%)" * is_share(metric))
    axes.grid()
    add_legend(figure, list(handles.values()), list(handles), are_methods=True)
    return figure
