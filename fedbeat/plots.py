"""The report's plots, one by one, as matplotlib figures.

Each takes a run, a comparison or the folder of either, and gives None if there is nothing to draw.
`setting` and `method` choose within a comparison, and default to the first that fits.
"""

from pathlib import Path

from matplotlib.figure import Figure

from fedbeat.errors import require
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.gathering import gather
from fedbeat.reports.plots.clients import phases_plot, shares_plot
from fedbeat.reports.plots.cost import cost_plot
from fedbeat.reports.plots.curves import curves_plot
from fedbeat.reports.plots.threshold import threshold_plot
from fedbeat.reports.plots.transition import transition_plot
from fedbeat.runs.run import Run

__all__ = ["cost", "curves", "phases", "shares", "threshold", "transition"]

Results = Comparison | Run | str | Path


def curves(results: Results, setting: str | None = None) -> Figure | None:
    """Accuracy over the rounds, with the stages."""
    return curves_plot(*_chosen(results, setting))


def threshold(results: Results, setting: str | None = None) -> Figure | None:
    """The samples extracted against the accuracy of their pseudo-labels."""
    return threshold_plot(*_chosen(results, setting))


def cost(results: Results, setting: str | None = None) -> Figure | None:
    """Seconds and bytes by method."""
    return cost_plot(*_chosen(results, setting))


def shares(results: Results, setting: str | None = None) -> Figure | None:
    """Each client's class shares and noise, for the first seed."""
    comparison, setting = _chosen(results, setting)
    return next((shares_plot(entry.run) for entry in comparison.started(None, setting)), None)


def transition(
    results: Results, setting: str | None = None, method: str | None = None
) -> Figure | None:
    """The estimated T beside the true one, for the first seed."""
    comparison, setting = _chosen(results, setting)
    plots = (transition_plot(entry.run) for entry in comparison.started(method, setting))
    return next(filter(None, plots), None)


def phases(
    results: Results, setting: str | None = None, method: str | None = None
) -> Figure | None:
    """The test accuracy of each client's own model after each stage."""
    comparison, setting = _chosen(results, setting)
    found = (comparison.by_client(m, setting) for m in comparison.methods if method in (None, m))
    return next(map(phases_plot, filter(None, found)), None)


def _chosen(results: Results, setting: str | None) -> tuple[Comparison, str]:
    comparison = gather([results])
    known = comparison.settings
    require(setting in (None, *known), f"There is no setting {setting}. There are: {known}.")
    return comparison, known[0] if setting is None else setting
