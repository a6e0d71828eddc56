"""Drawing a `Chart`."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedbeat.reports.outcomes.presentation import Chart, Series
from fedbeat.reports.plots.clients import ROW_INCHES
from fedbeat.reports.plots.quality import REFERENCE_LINE
from fedbeat.reports.plots.style import (
    COLOURS,
    HEIGHT,
    add_legend,
    label_rows,
    new_figure,
    with_style,
)

STYLES: dict[str, dict[str, Any]] = {
    "line": {"marker": "o", "markersize": 3},
    "steps": {"drawstyle": "steps-post"},
    "points": {"markersize": 4.5, "linestyle": ""},
    "reference": REFERENCE_LINE,
}


@with_style
def draw_chart(chart: Chart) -> Figure:
    """Draw each series in a colour of its own, with a legend of those that have a name."""
    figure = new_figure(0.8 + ROW_INCHES * len(chart.row_names) if chart.row_names else HEIGHT)
    axes = figure.subplots()
    handles = {
        series.name: _draw_series(axes, series, colour, marker)
        for series, colour, marker in zip(chart.series, cycle(COLOURS), cycle("os^D"))
    }
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))  # Numbers may be long.
    axes.grid()
    if chart.row_names:
        label_rows(axes, chart.row_names)
    handles.pop("", None)
    if handles:
        add_legend(figure, list(handles.values()), list(handles))
    return figure


def _draw_series(axes: Axes, series: Series, colour: str, marker: str) -> Any:
    """Draw one series, with gaps where it has None, and return its handle for the legend."""
    x, y = np.array(series.x, float), np.array(series.y, float)
    if series.style == "bars":
        return axes.stairs(y, x, fill=True, color=colour, alpha=0.8)
    if series.band:
        low, high = np.array(series.band, float)
        shape: dict[str, Any] = {"step": "post"} if series.style == "steps" else {}
        axes.fill_between(x, low, high, color=colour, alpha=0.15, lw=0, **shape)
    style: dict[str, Any] = {"color": colour, "marker": marker if series.style == "points" else ""}
    return axes.plot(x, y, **style | STYLES[series.style])[0]
