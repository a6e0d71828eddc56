"""Print the results of runs and comparisons in the terminal."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedbeat.privacy.exposure import CHANGING_COHORT
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.evaluation import TEST_ROWS, Scores
from fedbeat.reports.metric_names import (
    direction,
    format_metric,
    is_percentage,
    metric_title,
    qualified_title,
)
from fedbeat.reports.outcomes.kinds import PRESENTATIONS, describe_scores
from fedbeat.reports.revisions import describe_revisions
from fedbeat.reports.table_formats import MAX_CLIENTS_SHOWN, format_lead, format_score
from fedbeat.reports.wrong_labels import describe_run
from fedbeat.runs.metrics import HEADLINES, Metrics
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import wilson_interval

log = logging.getLogger(__name__)

MAX_CLASSES_SHOWN = 20
STAGE_METRICS = (
    "test_accuracy",
    "median_client_accuracy",
    "holdout_agreement",
    "extracted",
    "pseudo_label_accuracy",
    "transition_error",
)
QUALITY_METRICS = ("auroc", "macro_f1", "calibration_error", "test_loss")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], is_prose: bool = False
) -> None:
    """Print a table. Cells are never read as rich's markup, since they may hold the user's names.

    All columns but the first are aligned to the right, unless `is_prose` is set.
    """
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(header):
        is_numeric = position > 0 and not is_prose
        table.add_column(Text(heading), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_metric_rows(
    heading: str,
    rows: Mapping[str, Mapping[str, Any]],
    metrics: Sequence[str],
    title: Callable[[str], str] = metric_title,
) -> None:
    """Print named rows of metrics, with a column for each of `metrics` that any row has."""
    columns = [name for name in metrics if any(row.get(name) is not None for row in rows.values())]
    cells = (
        [row_name, *(format_metric(metric, row.get(metric)) for metric in columns)]
        for row_name, row in rows.items()
    )
    print_table([heading, *map(title, columns)], cells)


def print_test(run: Run, metrics: Metrics, row_heading: str = "client") -> None:
    """Print the result of `fedbeat test`.

    Args:
        row_heading: What `metrics.clients` are by. Clients are shown if few, above their total.
    """
    rows = dict(metrics.clients) if len(metrics.clients) <= MAX_CLIENTS_SHOWN else {}
    if row_heading == "client":
        rows["(all)"] = metrics.overall
    presentation = PRESENTATIONS.get(run.target)
    columns = (*STAGE_METRICS, "client_accuracy", *QUALITY_METRICS)
    print_metric_rows(row_heading, rows, presentation.metrics if presentation else columns)
    if presentation and row_heading == "client":
        _print_sentences(run, Scores(TEST_ROWS, metrics.overall | metrics.arrays, 0))


def print_comparison(comparison: Comparison) -> None:
    """Print a table for each setting, since a terminal has no room for settings side by side."""
    num_seeds = len(comparison.seeds)
    for setting in comparison.settings:
        metrics = comparison.figures_of(setting)
        titles = [comparison.title_of(metric) for metric in metrics]
        scores = {metric: comparison.scores(setting, metric) for metric in metrics}
        rows = []
        for method in comparison.methods:
            cells = [format_score(name, scores[name].get(method), num_seeds) for name in metrics]
            lead = format_lead(metrics[0], scores[metrics[0]].get(method))
            rows.append([method, *cells, lead])
        print_table([setting or "method", *titles, "paired difference"], rows)
    seeds_note = f"Mean ± deviation over {num_seeds} seeds." if num_seeds > 1 else "One seed."
    notes = [seeds_note]
    if any(map(is_percentage, comparison.figures)):
        has_classes = any(entry.run.target == "classes" for entry in comparison.started_entries())
        notes.append(f"{'Accuracies' if has_classes else 'Shares'} and rates are in %.")
    errors = (metric for metric in comparison.figures if direction(metric) < 0)
    print(*notes, *(f"A lower {metric_title(metric)} is better." for metric in errors))


def print_run(run: Run) -> None:
    """Print a run's stages, the quality of its model, and what else a user must know of it."""
    summary = run.summary
    stages = summary["stages"]
    presentation, headlines = PRESENTATIONS.get(run.target), HEADLINES[run.target]
    columns = headlines if presentation else STAGE_METRICS
    stages_with_metrics = {
        stage: metrics
        for stage, metrics in stages.items()
        if any(metrics.get(name) is not None for name in columns)
    }
    print_metric_rows("stage", stages_with_metrics or stages, columns, qualified_title)
    by_client = run.by_client
    if 0 < len(by_client) <= MAX_CLIENTS_SHOWN:
        rows = (
            [client, *(format_metric(headlines[0], by_stage.get(stage)) for stage in stages)]
            for client, by_stage in by_client.items()
        )
        heading = f"{metric_title(headlines[0])} by client" if presentation else "client"
        print_table([heading, *stages], rows)
    if not presentation:
        _print_quality(run)
    elif scores := Scores.read(run, is_test=True) or Scores.read(run, is_test=False):
        _print_sentences(run, scores)
    _print_outvoted(stages.values())
    if summary["noise_rate"] is not None:
        print(f"{summary['noise_rate']:.1%} of the training labels are wrong.")
    if summary["finished"] and (summary["noise_rate"] is None or summary["noise"]["estimate"]):
        print(*describe_run(run, str(run.path)), sep="\n")
    for sentence in describe_revisions(run):
        print(sentence)
    _print_privacy(summary.get("privacy", {}), run)
    print(f"{summary['method']} trained for {summary['seconds']:.0f} s. The run is in {run.path}")


def warn_outside_guarantee(run: Run, output: str) -> None:
    """Warn that an output, such as an audit, is not covered by the run's differential privacy."""
    if run.data["description"].get("releases"):
        log.warning("%s is outside the run's privacy guarantee. Keep it where the data is.", output)


def _print_outvoted(stages: Iterable[Mapping[str, Any]]) -> None:
    """Name the clients whose labels any stage has left out."""
    clients = {
        client
        for stage in stages
        for client, metrics in stage["clients"].items()
        if "outvoted" in metrics
    }
    if clients:
        print(f"Outvoted, and left out of training and scoring: {', '.join(sorted(clients))}.")


def _print_privacy(privacy: Mapping[str, Any], run: Run) -> None:
    if privacy.get("secure") and run.data["description"]["has_fixed_cohort"]:
        print("Sums were secure: the server saw only totals over all clients.")
    elif privacy.get("secure"):
        print(f"Sums were secure: the server saw only totals. {CHANGING_COHORT}")
    if privacy.get("epsilon") is not None:
        print(f"The model has ε = {privacy['epsilon']:.3f} at δ = {privacy['delta']:g}.")


def _print_sentences(run: Run, scores: Scores) -> None:
    """Print the result for any target but classes."""
    names = run.data["description"]["classes"]
    print(*describe_scores(run.target, scores, names, len(run.by_client) or 1), sep="\n  ")


def _print_quality(run: Run) -> None:
    """Print the metrics on the test data or, if there is none, on the held-out rows."""
    arrays = run.arrays
    is_test = "class_recall" in arrays
    prefix = "" if is_test else "holdout_"
    if f"{prefix}class_recall" not in arrays:
        return
    print("On the test data:" if is_test else "Against held-out labels, which may be wrong:")
    if scores := Scores.read(run, is_test):
        # Where clients have their own models, every model has scored the same test rows.
        num_models = (len(run.by_client) or 1) if is_test else 1
        _print_against_guessing(scores, run.data["description"]["classes"], num_models)
    macro_f1 = run.figure(f"{prefix}macro_f1")
    calibration_error = run.figure(f"{prefix}calibration_error")
    print(f"  macro-F1 {macro_f1:.1%}, calibration error {calibration_error:.1%}")
    _print_recalls(run.data["description"]["classes"], arrays[f"{prefix}class_recall"])


def _print_recalls(classes: Sequence[str], recalls: Sequence[float | None]) -> None:
    """Print each class's recall, from the lowest up. A class without rows has None."""
    pairs = zip(classes, recalls, strict=True)
    by_class = {name: recall for name, recall in pairs if recall is not None}
    lowest = sorted(by_class, key=by_class.__getitem__)[:MAX_CLASSES_SHOWN]
    selection = f"the {len(lowest)} lowest" if len(lowest) < len(by_class) else "by class"
    print(f"  recall, {selection}:", ", ".join(f"{name} {by_class[name]:.1%}" for name in lowest))


def _print_against_guessing(scores: Scores, classes: Sequence[str], num_models: int) -> None:
    """Print accuracy and AUROC with 95% intervals, and warn if guessing is as accurate."""
    metrics = scores.metrics
    accuracy, guess_accuracy = metrics["test_accuracy"], metrics.get("guess_accuracy")
    if accuracy is None or guess_accuracy is None:
        return
    low, high = wilson_interval(accuracy, metrics["scored"] / num_models)
    print(
        f"  accuracy {accuracy:.1%} ({low:.1%} to {high:.1%}), against {guess_accuracy:.1%} for "
        "always guessing the commonest class"
    )
    if interval := scores.auroc_interval():
        low, high = interval
        print(
            f"  AUROC {metrics['auroc']:.3f} ({low:.3f} to {high:.3f}), "
            f"average precision {metrics['average_precision']:.3f}"
        )
        if len(classes) == 2:
            print(f"  the positive class is '{classes[scores.positive_class]}'")
    print(f"  log loss {metrics['test_loss']:.3f}, Brier score {metrics['brier']:.3f}")
    if accuracy <= guess_accuracy:
        log.warning(
            "The model does not beat that guess. It may still rank the rows usefully: see AUROC."
        )
