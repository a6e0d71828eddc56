"""The report's plots, one by one, as matplotlib figures.

Each function takes a run, a comparison or the folder of either, and returns None if there is
nothing to draw. In a comparison, `setting` defaults to the first setting, and `method` to the first
method that has such a plot.
"""

from matplotlib.figure import Figure

from fedbeat.errors import require
from fedbeat.reports.combine import Results, gather
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.plots.clients import phases_plot, shares_plot
from fedbeat.reports.plots.cost import cost_plot
from fedbeat.reports.plots.curves import curves_plot
from fedbeat.reports.plots.threshold import threshold_plot
from fedbeat.reports.plots.transition import transition_plot

__all__ = ["cost", "curves", "phases", "shares", "threshold", "transition"]


def curves(results: Results, setting: str | None = None) -> Figure | None:
    """Plot the main metric over the rounds, with the stages."""
    return curves_plot(*_open_setting(results, setting))


def threshold(results: Results, setting: str | None = None) -> Figure | None:
    """Plot the number of samples extracted against the accuracy of their pseudo-labels."""
    return threshold_plot(*_open_setting(results, setting))


def cost(results: Results, setting: str | None = None) -> Figure | None:
    """Plot each method's seconds and bytes."""
    return cost_plot(*_open_setting(results, setting))


def shares(results: Results, setting: str | None = None) -> Figure | None:
    """Plot each client's class shares and noise, for the first seed."""
    comparison, setting = _open_setting(results, setting)
    entries = comparison.started_entries(setting=setting)
    return shares_plot(entries[0].run) if entries else None


def transition(
    results: Results, setting: str | None = None, method: str | None = None
) -> Figure | None:
    """Plot the estimated T beside the true one, for the first seed."""
    comparison, setting = _open_setting(results, setting)
    plots = (transition_plot(entry.run) for entry in comparison.started_entries(method, setting))
    return next(filter(None, plots), None)


def phases(
    results: Results, setting: str | None = None, method: str | None = None
) -> Figure | None:
    """Plot the test score of each client's own model after each stage."""
    comparison, setting = _open_setting(results, setting)
    for name in comparison.methods:
        if method in (None, name) and (scores := comparison.by_client(name, setting)):
            return phases_plot(scores, comparison.test_metric(setting))
    return None


def _open_setting(results: Results, setting: str | None) -> tuple[Comparison, str]:
    """Return the results as a comparison, with the name of the setting to plot."""
    comparison = gather([results])
    settings = comparison.settings
    require(
        setting in (None, *settings), f"There is no setting {setting}. The settings are {settings}."
    )
    return comparison, settings[0] if setting is None else setting
