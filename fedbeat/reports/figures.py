"""What figures are called, and how they are written."""

from collections.abc import Iterable

from fedbeat.runs.run import Run

TITLES = {
    "median_client_accuracy": "median client, on its own rows",
    "client_accuracy": "accuracy on each client's own rows",
    "holdout_agreement": "held-out agreement",
    "pseudo_label_accuracy": "pseudo-labels right",
    "auroc": "AUROC",
    "macro_f1": "macro-F1",
    "transition_error": "error of T",
    "last_round_accuracy": "at the last round",
}


def title(name: str) -> str:
    """`extract/extracted` becomes `extract: extracted`."""
    stage, _, figure = name.rpartition("/")
    return ": ".join(filter(None, (stage, TITLES.get(figure, figure.replace("_", " ")))))


def full_title(name: str, runs: Iterable[Run]) -> str:
    """Where clients have test rows, a model of their own scores far higher on those than on all."""
    if name.endswith("test_accuracy") and any(r.data["description"]["client_tests"] for r in runs):
        return f"{title(name)} on all test rows"
    return title(name)


def is_score(name: str) -> bool:
    """Whether it is a share of which more is better."""
    return name.endswith(("accuracy", "agreement", "recall", "f1"))


def is_share(name: str) -> bool:
    return is_score(name) or name.endswith(("rate", "noise", "calibration_error"))


def number(name: str, value: float, like: float | None = None) -> str:
    """Shares in per cent, without the sign. Others get the decimals that suit `like`."""
    if is_share(name):
        return f"{100 * value:.1f}"
    size = abs(value if like is None else like)
    whole = size >= 100 or (like is None and isinstance(value, int))
    # Three decimals on a mean count of 3.5 would read as thousands.
    decimals = 0 if whole else 1 if size >= 10 else 2 if size >= 1 else 3
    return f"{value:,.{decimals}f}"


def shown(name: str, value: float | None) -> str:
    return "" if value is None else number(name, value) + "%" * is_share(name)
