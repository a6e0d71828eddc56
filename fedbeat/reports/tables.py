"""Short tables for the terminal."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.exports import MOST_CLIENTS_SHOWN, lead, spread
from fedbeat.reports.figures import full_title, shown, title
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import Z, positive_class, wilson_interval

log = logging.getLogger(__name__)

MOST_CLASSES_SHOWN = 20
SHOWN = (
    "test_accuracy",
    "median_client_accuracy",
    "holdout_agreement",
    "extracted",
    "pseudo_label_accuracy",
    "transition_error",
)
SCORED = ("test_accuracy", "auroc", "macro_f1", "calibration_error", "test_loss")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], is_prose: bool = False
) -> None:
    """Print cells as they are: a name from the user's data is never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(header):
        is_figure = position and not is_prose
        table.add_column(Text(heading), justify="right" if is_figure else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_comparison(comparison: Comparison) -> None:
    """A table per setting, since a terminal has no room for them side by side."""
    figures, seeds = comparison.figures, len(comparison.seeds)
    for setting in comparison.settings:
        columns = {figure: comparison.scores(setting, figure) for figure in figures}
        rows = []
        for method in comparison.methods:
            own = {figure: scores.get(method) for figure, scores in columns.items()}
            values = [spread(name, s.value if s else None, seeds) for name, s in own.items()]
            rows.append([method, *values, lead(figures[0], own[figures[0]])])
        titles = [full_title(each, (e.run for e in comparison.started())) for each in figures]
        print_table([setting or "method", *titles, "paired difference"], rows)
    print(f"Mean ± deviation over {seeds} seeds." if seeds > 1 else "One seed.", "Shares are in %.")


def print_run(run: Run) -> None:
    """A row per stage and, where clients have models of their own, a row per client."""
    summary = run.summary
    stages = summary["stages"]
    scored = {n: own for n, own in stages.items() if any(own.get(k) is not None for k in SHOWN)}
    print_rows("stage", scored or stages, SHOWN)
    if 0 < len(by_client := run.by_client) <= MOST_CLIENTS_SHOWN:
        rows = (
            [c, *(shown("accuracy", own.get(s)) for s in stages)] for c, own in by_client.items()
        )
        print_table(["client", *stages], rows)
    _print_classes(run)
    outvoted = {c for s in stages.values() for c, own in s["clients"].items() if "outvoted" in own}
    if outvoted:
        print(f"Outvoted, and left out of training and scoring: {', '.join(sorted(outvoted))}.")
    if summary["noise_rate"] is not None:
        print(f"{summary['noise_rate']:.1%} of the training labels are wrong.")
    _print_privacy(summary.get("privacy", {}))
    print(f"{summary['method']} trained for {summary['seconds']:.0f} s. The run is in {run.path}")


def warn_outside_guarantee(run: Run, what: str) -> None:
    if run.data["description"].get("releases"):
        log.warning("%s is outside the run's privacy guarantee. Keep it where the data is.", what)


def _print_privacy(privacy: Mapping[str, Any]) -> None:
    if privacy.get("secure"):
        print("Sums were secure: the server saw totals over three clients or more.")
    if privacy.get("epsilon") is not None:
        print(f"The model has ε = {privacy['epsilon']:.3f} at δ = {privacy['delta']:g}.")


def _print_classes(run: Run) -> None:
    """On the test data or, without any, against the held-out labels."""
    arrays = run.arrays
    prefix = "" if "class_recall" in arrays else "holdout_"
    if f"{prefix}class_recall" not in arrays:
        return
    recalls = zip(run.data["description"]["classes"], arrays[f"{prefix}class_recall"], strict=True)
    lowest = sorted((each for each in recalls if each[1] is not None), key=lambda each: each[1])
    some = f"the {MOST_CLASSES_SHOWN} lowest" if len(lowest) > MOST_CLASSES_SHOWN else "by class"
    f1, error = (run.figure(prefix + name) for name in ("macro_f1", "calibration_error"))
    print("Against held-out labels, which may be wrong:" if prefix else "On the test data:")
    _print_against_guessing(run, prefix)
    print(f"  macro-F1 {f1:.1%}, calibration error {error:.1%}")
    print(f"  recall, {some}:", ", ".join(f"{n} {r:.1%}" for n, r in lowest[:MOST_CLASSES_SHOWN]))


def _print_against_guessing(run: Run, prefix: str) -> None:
    """With 95% intervals. Runs of format 1 lack these metrics."""
    names = ("scored", "guess_accuracy", "brier", "auroc", "auroc_error", "average_precision")
    count, guess, brier, auroc, error, precision = (run.figure(prefix + name) for name in names)
    accuracy = run.figure("holdout_agreement" if prefix else "test_accuracy")
    if not count or accuracy is None or guess is None:
        return
    # Where clients have their own models, each has scored the same test samples.
    low, high = wilson_interval(accuracy, count / (1 if prefix else len(run.by_client) or 1))
    print(
        f"  accuracy {accuracy:.1%} ({low:.1%} to {high:.1%}), against {guess:.1%} for always "
        "guessing the commonest class"
    )
    if auroc is not None and error is not None:
        span = f"{max(auroc - Z * error, 0):.3f} to {min(auroc + Z * error, 1):.3f}"
        print(f"  AUROC {auroc:.3f} ({span}), average precision {precision:.3f}")
        if len(classes := run.data["description"]["classes"]) == 2:
            print(f"  the positive class is '{classes[positive_class(run.arrays)]}'")
    loss = run.figure("holdout_loss" if prefix else "test_loss")
    print(f"  log loss {loss:.3f}, Brier score {brier:.3f}")
    if accuracy <= guess:
        log.warning(
            "The model does not beat that guess. Its ranking may still be of use: see AUROC."
        )


def print_figures(overall: Mapping[str, float], clients: Mapping[str, Mapping[str, float]]) -> None:
    rows = {**(clients if len(clients) <= MOST_CLIENTS_SHOWN else {}), "(all)": overall}
    print_rows("client", rows, (*SHOWN, "client_accuracy", *SCORED[1:]))


def print_rows(first: str, rows: Mapping[str, Mapping[str, Any]], wanted: Sequence[str]) -> None:
    names = [name for name in wanted if any(row.get(name) is not None for row in rows.values())]
    cells = (
        [label, *(shown(name, row.get(name)) for name in names)] for label, row in rows.items()
    )
    print_table([first, *map(title, names)], cells)
