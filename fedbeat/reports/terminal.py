"""Print the results of runs and comparisons in the terminal."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedbeat.notices import Serious
from fedbeat.privacy.exposure import CHANGING_COHORT
from fedbeat.reports.coefficient_table import (
    MAX_TERMS_PRINTED,
    describe_coefficients,
    format_coefficients,
    select_clearest,
)
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.evaluation import OUT_OF_FOLD_ROWS, TEST_ROWS, Scores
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
from fedbeat.runs.coefficients import Coefficients
from fedbeat.runs.metrics import HEADLINES, Metrics
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import wilson_interval

log = logging.getLogger(__name__)

MAX_CLASSES_SHOWN = 20
NO_BETTER_THAN_GUESSING = (
    "The model does not beat always guessing the commonest class. It may still rank the rows "
    "usefully: see AUROC."
)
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
        _print_scores(run, Scores(TEST_ROWS, metrics.overall | metrics.arrays, 0))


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
    """Print a run's stages, what a user must know of it, and last its result."""
    summary = run.summary
    print(f"{summary['method']} trained for {summary['seconds']:.0f} s. The run is in {run.path}")
    _print_stages(run)
    _print_outvoted(summary["stages"].values())
    if summary["noise_rate"] is not None:
        print(f"{summary['noise_rate']:.1%} of the training labels are wrong.")
    if summary["finished"] and (summary["noise_rate"] is None or summary["noise"]["estimate"]):
        print(*describe_run(run), sep="\n")
    for sentence in describe_revisions(run):
        print(sentence)
    print_result(run)


def print_result(run: Run) -> None:
    """Print a model's coefficients, its scores on rows that it did not train on, its privacy."""
    if table := Coefficients.of(run):
        print(f"\n{table.title}")
        shown = format_coefficients(table, select_clearest(table.rows, MAX_TERMS_PRINTED))
        print_table(shown.header, shown.rows)
        print(*describe_coefficients(run, table), sep="\n")
    print("\nResult")
    if scores := Scores.read_best(run):
        _print_scores(run, scores)
    else:
        print("  There is no score, since no rows were scored. Give some with --data.test.")
    _print_privacy(run.summary.get("privacy", {}), run)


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
        print("  Sums were secure: the server saw only totals over all clients.")
    elif privacy.get("secure"):
        print(f"  Sums were secure: the server saw only totals. {CHANGING_COHORT}")
    if privacy.get("epsilon") is not None:
        print(f"  The model has ε = {privacy['epsilon']:.3f} at δ = {privacy['delta']:g}.")


def _print_stages(run: Run) -> None:
    """Print the scores by stage if several have one, and by client if each has its own model."""
    stages, headlines = run.summary["stages"], HEADLINES[run.target]
    columns = headlines if run.target in PRESENTATIONS else STAGE_METRICS
    scored_stages = {
        stage: metrics
        for stage, metrics in stages.items()
        if any(metrics.get(name) is not None for name in columns)
    }
    if len(scored_stages) > 1:
        print_metric_rows("stage", scored_stages, columns, qualified_title)
    by_client = run.by_client
    if 0 < len(by_client) <= MAX_CLIENTS_SHOWN:
        rows = (
            [client, *(format_metric(headlines[0], by_stage.get(stage)) for stage in stages)]
            for client, by_stage in by_client.items()
        )
        print_table([f"{metric_title(headlines[0])} by client", *stages], rows)


def _print_scores(run: Run, scores: Scores) -> None:
    """Print a sentence with the rows and the main metric, and then the other metrics."""
    description = run.data["description"]
    # Where clients have their own models, every model has scored the same test rows.
    num_models = (len(run.by_client) or 1) if scores.rows_name == TEST_ROWS else 1
    if run.target in PRESENTATIONS:
        heading, first, *others = describe_scores(
            run.target, scores, description["classes"], num_models
        )
    else:
        num_rows = scores.metrics["scored"] / num_models
        heading = f"On {num_rows:,.0f} {scores.rows_name}"
        heading += f", over the {num_models} clients' own models" if num_models > 1 else ""
        first, *others = _describe_classes(scores, description["classes"], num_rows)
    if scores.rows_name == OUT_OF_FOLD_ROWS:
        others.insert(0, "These are the training rows, each predicted by a fit that left it out.")
    if run.data["role"] == "site":
        others.append("These figures are of the whole run. This site's own are in its report.")
    first = first[0].lower() + first[1:] if first[1].islower() else first
    print(f"  {heading.removesuffix(':')}, {first}", *others, sep="\n  ")


def _describe_classes(scores: Scores, classes: Sequence[str], num_rows: float) -> Iterator[str]:
    """Yield a classifier's result, with 95% intervals. Warn if guessing is as accurate."""
    metrics = scores.metrics
    accuracy, guess_accuracy = metrics["test_accuracy"], metrics.get("guess_accuracy")
    low, high = wilson_interval(accuracy, num_rows)
    sentence = f"accuracy is {accuracy:.1%} ({low:.1%} to {high:.1%})"
    if guess_accuracy is not None:
        sentence += f", against {guess_accuracy:.1%} for always guessing the commonest class"
        if accuracy <= guess_accuracy:
            log.warning(Serious(NO_BETTER_THAN_GUESSING))
    yield f"{sentence}."
    if interval := scores.auroc_interval():
        low, high = interval
        positive = f"; the positive class is '{classes[scores.positive_class]}'"
        yield (
            f"AUROC {metrics['auroc']:.3f} ({low:.3f} to {high:.3f}), average precision "
            f"{metrics['average_precision']:.3f}{positive if len(classes) == 2 else ''}."
        )
    if metrics.get("brier") is not None:
        yield (
            f"Log loss {metrics['test_loss']:.3f}, Brier score {metrics['brier']:.3f}, macro-F1 "
            f"{metrics['macro_f1']:.1%}, calibration error {metrics['calibration_error']:.1%}."
        )
    if "class_recall" in metrics:
        yield _describe_recalls(classes, metrics["class_recall"])
    if scores.rows_name != TEST_ROWS:
        yield (
            "Wrong labels among these rows count against the model, and the rows may have helped "
            "to calibrate it. Rows given with --data.test are a stricter check."
        )


def _describe_recalls(classes: Sequence[str], recalls: Sequence[float | None]) -> str:
    """Return each class's recall, from the lowest up. A class without rows has None."""
    pairs = zip(classes, recalls, strict=True)
    by_class = {name: recall for name, recall in pairs if recall is not None}
    lowest = sorted(by_class, key=by_class.__getitem__)[:MAX_CLASSES_SHOWN]
    selection = f", the {len(lowest)} lowest" if len(lowest) < len(by_class) else " by class"
    listed = ", ".join(f"'{name}' {by_class[name]:.1%}" for name in lowest)
    return f"Recall{selection}: {listed}."
