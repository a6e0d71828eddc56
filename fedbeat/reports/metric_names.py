"""The titles and number formats of metrics, which run folders and options call `figures`."""

import math
from collections.abc import Iterable

from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import Run

TITLES = {
    "median_client_accuracy": "median client, on its own rows",
    "pseudo_label_accuracy": "pseudo-label accuracy",
    "auroc": "AUROC",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "mean_auroc": "mean AUROC",
    "rmse": "RMSE",
    "mae": "MAE",
    "brier": "Brier score",
    "r2": "R²",
    "transition_error": "error of T",
    "last_round_accuracy": "at the last round",
}
# The heading of a metric whose name starts with the rows that it is of.
ROW_TITLES = {"holdout": "held-out {}", "client": "{} on each client's own rows"}
# The endings of the metrics that are in the outcome's own units, which may be of any size.
IN_OUTCOME_UNITS = ("rmse", "mae", "interval_width")


def join_names(*names: str, separator: str = ", ") -> str:
    """Join the names that are not empty. A comparison's only setting has an empty name."""
    return separator.join(name for name in names if name)


def metric_title(metric: str) -> str:
    """Return a metric's heading: `train/test_loss` becomes `train: test loss`."""
    stage, _, name = metric.rpartition("/")
    rows, _, bare_name = name.partition("_")
    if rows in ROW_TITLES:
        title = ROW_TITLES[rows].format(metric_title(bare_name))
    else:
        title = TITLES.get(name, name.replace("_", " "))
    return join_names(stage, title, separator=": ")


def qualified_title(metric: str, runs: Iterable[Run] = ()) -> str:
    """Return a metric's heading. That of a main metric says which test rows it is of.

    A client's personal model scores far higher on that client's test rows than on all test rows.
    """
    title = metric_title(metric)
    if metric.rpartition("/")[2] not in (on_test for on_test, _ in HEADLINES.values()):
        return title
    if any(run.data["description"]["client_tests"] for run in runs):
        return f"{title} on all test rows"
    return title if metric.endswith("test_accuracy") else f"{title} on test rows"


def direction(metric: str) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if the metric does not rank methods."""
    higher = ("accuracy", "agreement", "recall", "f1", "r2", "concordance", "average_precision")
    return 1 if metric.endswith(higher) else -1 if metric.endswith(("rmse", "mae", "brier")) else 0


def is_percentage(metric: str) -> bool:
    """Return whether the metric is a fraction, and so is shown in per cent."""
    scores = ("accuracy", "agreement", "recall", "f1", "label_precision")
    return metric.endswith((*scores, "rate", "noise", "calibration_error", "coverage"))


def axis_of(metric: str, title: str) -> tuple[int, str]:
    """Return the factor by which a plot multiplies the metric, and the label of its axis."""
    return (100, f"{title} (%)") if is_percentage(metric) else (1, title)


def format_number(metric: str, value: float, scale: float | None = None) -> str:
    """Format a metric's value without a unit. Fractions are multiplied by 100.

    Args:
        scale: The number whose size sets the decimals, so that a deviation matches its mean.
            By default the value itself.
    """
    if is_percentage(metric):
        return f"{100 * value:.1f}"
    magnitude = abs(value if scale is None else scale)
    if magnitude >= 100 or (scale is None and isinstance(value, int)):
        return f"{value:,.0f}"
    # Three decimals on a mean count of 3.5 would read as thousands.
    decimals = 1 if magnitude >= 10 else 2 if magnitude >= 1 else 3
    if metric.endswith(IN_OUTCOME_UNITS) and 0 < magnitude < 0.1:
        decimals = 2 - math.floor(math.log10(magnitude))
    return f"{value:,.{decimals}f}"


def format_metric(metric: str, value: float | None) -> str:
    """Format a metric's value with its per cent sign, if any. None becomes an empty text."""
    if value is None:
        return ""
    unit = "%" if is_percentage(metric) else ""
    return format_number(metric, value) + unit
