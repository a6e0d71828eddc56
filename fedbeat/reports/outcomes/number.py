"""How a model of a number is shown. A residual is the label minus the predicted value."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedbeat.reports.metric_names import format_metric
from fedbeat.reports.outcomes.presentation import Chart, Presentation, Series, Values

RESIDUAL = "residual: label − predicted value"
# The histogram may leave out this share of the rows at each end, so that outliers do not hide it.
TAIL_SHARE = 0.01
MIN_BARS, MAX_BARS = 8, 30


def describe(values: Values, names: Sequence[str]) -> Iterator[str]:
    """Yield the size of the errors, the variance explained, and how well the intervals hold."""
    rmse, mae = (format_metric(name, values[name]) for name in ("rmse", "mae"))
    yield f"RMSE is {rmse} and the mean absolute error (MAE) is {mae}, in the label's units."
    if (r2 := values.get("r2")) is None:
        yield "R² is undefined, since the labels do not vary."
    elif r2 > 0:
        yield f"R² is {r2:.3f}, where always guessing the mean gives 0."
    else:
        yield f"R² is {r2:.3f}, so the model does not beat always guessing the mean."
    if (coverage := values.get("coverage")) is None:
        yield "There are no intervals: too few rows were left out of training to measure errors on."
    else:
        width = format_metric("interval_width", values["interval_width"])
        yield f"The 90% intervals hold {coverage:.1%} of the labels. Their mean width is {width}."


def charts(values: Values, names: Sequence[str]) -> Iterator[Chart]:
    """Yield the histogram of the residuals, and their mean and spread by the predicted value."""
    if sum(values.get("residual_counts", ())):
        yield _histogram(np.array(values["residual_edges"]), np.array(values["residual_counts"]))
    by_bin = [values.get(f"bin_{name}", ()) for name in ("prediction", "residual", "rms_residual")]
    known = [point for point in zip(*by_bin, strict=True) if None not in point]
    if len(known) > 1:
        predicted, mean, rms = np.array(known).T
        deviation = np.sqrt((rms**2 - mean**2).clip(0))
        band = (mean - deviation).tolist(), (mean + deviation).tolist()
        series = [
            Series("", predicted.tolist(), mean.tolist(), band=band),
            Series("", [predicted.min(), predicted.max()], [0, 0], "reference"),
        ]
        caption = "Residuals by predicted value: their mean ± one deviation"
        yield Chart(caption, "predicted value", RESIDUAL, series)


def _histogram(edges: np.ndarray, counts: np.ndarray) -> Chart:
    """Share the counts of uneven bins, [K] between edges [K + 1], out among bars of one width."""
    shares_below = np.append(0, counts.cumsum()) / counts.sum()
    first = np.flatnonzero(shares_below <= TAIL_SHARE)[-1]
    last = np.flatnonzero(shares_below >= 1 - TAIL_SHARE)[0]
    # The two end bins have no true width: they hold all that lies beyond.
    low, high = edges[max(first, 1)], edges[min(last, len(edges) - 2)]
    bar_count = int(np.clip(np.sqrt(counts.sum()), MIN_BARS, MAX_BARS))
    bar_edges = np.linspace(low, high, bar_count + 1)
    shares = np.diff(np.interp(bar_edges, edges, shares_below))
    beyond = round(counts.sum() * (1 - shares.sum()))
    caption = f"Residuals, without the {beyond:,} farthest" if beyond else "Residuals"
    bars = Series("", bar_edges.tolist(), (100 * shares).tolist(), "bars")
    return Chart(caption, RESIDUAL, "share of rows (%)", [bars])


NUMBER = Presentation(
    metrics=("rmse", "mae", "r2", "coverage", "interval_width"),
    glossary="RMSE is the root of the mean squared error, which a few large errors can dominate. "
    "Coverage is the share of labels within the 90% intervals. Plots come from counts on a grid.",
    describe=describe,
    charts=charts,
)
