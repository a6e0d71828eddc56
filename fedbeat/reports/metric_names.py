"""The titles and number formats of metrics, which run folders and options call `figures`."""

from collections.abc import Iterable

from fedbeat.runs.run import Run

TITLES = {
    "median_client_accuracy": "median client, on its own rows",
    "client_accuracy": "accuracy on each client's own rows",
    "holdout_agreement": "held-out agreement",
    "pseudo_label_accuracy": "pseudo-label accuracy",
    "auroc": "AUROC",
    "macro_f1": "macro-F1",
    "transition_error": "error of T",
    "last_round_accuracy": "at the last round",
}


def join_names(*names: str, separator: str = ", ") -> str:
    """Join the names that are not empty. A comparison's only setting has an empty name."""
    return separator.join(name for name in names if name)


def metric_title(metric: str) -> str:
    """Return a metric's heading: `train/test_loss` becomes `train: test loss`."""
    stage, _, name = metric.rpartition("/")
    return join_names(stage, TITLES.get(name, name.replace("_", " ")), separator=": ")


def qualified_title(metric: str, runs: Iterable[Run]) -> str:
    """Return a metric's heading, and say which test rows it is of if clients have their own.

    A client's personal model scores far higher on that client's test rows than on all test rows.
    """
    title = metric_title(metric)
    if not metric.endswith("test_accuracy"):
        return title
    has_client_tests = any(run.data["description"]["client_tests"] for run in runs)
    return f"{title} on all test rows" if has_client_tests else title


def is_score(metric: str) -> bool:
    """Return whether the metric is a fraction for which higher is better."""
    return metric.endswith(("accuracy", "agreement", "recall", "f1"))


def is_percentage(metric: str) -> bool:
    """Return whether the metric is a fraction, and so is shown in per cent."""
    return is_score(metric) or metric.endswith(("rate", "noise", "calibration_error"))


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
    return f"{value:,.{decimals}f}"


def format_metric(metric: str, value: float | None) -> str:
    """Format a metric's value with its per cent sign, if any. None becomes an empty text."""
    if value is None:
        return ""
    unit = "%" if is_percentage(metric) else ""
    return format_number(metric, value) + unit
