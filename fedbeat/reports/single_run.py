"""The sections that lead the report of one run on real data: quality, clients and findings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedbeat.privacy.exposure import describe_study, who_learns_what
from fedbeat.privacy.options import Privacy
from fedbeat.reports.evaluation import TEST_ROWS, Evaluation, Scores, without_prefix
from fedbeat.reports.metric_names import metric_title
from fedbeat.reports.outcomes.kinds import PRESENTATIONS, describe_scores
from fedbeat.reports.plots import quality
from fedbeat.reports.plots.charts import draw_chart
from fedbeat.reports.sections import Section
from fedbeat.reports.table_formats import MISSING, Table, format_cell
from fedbeat.reports.wrong_labels import describe_run
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import wilson_interval

THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
MAX_TABLE_ROWS = 200
QUALITY_TITLE = "How good the model is"
CLIENTS_TITLE = "Each client's own result"


def single_run_sections(run: Run, evaluation: Evaluation) -> list[Section]:
    """Return the sections for which the run folder or the data has anything to show."""
    makers: list[Callable[[Run, Evaluation], Section | None]] = [
        quality_section,
        clients_section,
        wrong_labels_section,
        findings_section,
        privacy_section,
    ]
    return [section for make in makers if (section := make(run, evaluation))]


def quality_section(run: Run, evaluation: Evaluation) -> Section | None:
    if scores := _choose_scores(run, evaluation):
        make_section = _outcome_section if run.target in PRESENTATIONS else _quality_section
        return make_section(run, scores)
    return None


def clients_section(run: Run, evaluation: Evaluation) -> Section | None:
    if evaluation.clients:
        return _clients_section(run.target, evaluation)
    return _stored_clients_section(run)


def findings_section(run: Run, evaluation: Evaluation) -> Section | None:
    return _findings_section(evaluation) if evaluation.warnings or evaluation.columns else None


def privacy_section(run: Run, evaluation: Evaluation) -> Section | None:
    if run.data["role"] != "simulation":
        return _privacy_section(run)
    if run.has_epsilon and (study := run.config["data"].get("schema")):
        return Section("What ε does not cover", describe_study(study, has_epsilon=True))
    return None


def _privacy_section(run: Run) -> Section:
    privacy = Privacy.of(run.config["trainer"]["privacy"])
    description = run.data["description"]
    statements = who_learns_what(privacy, len(description["sizes"]), description)
    note = "Each site's privacy/record.txt lists the messages that left that site."
    return Section("Who can learn what", note, bullet_points=statements)


def _choose_scores(run: Run, evaluation: Evaluation) -> Scores | None:
    """Prefer test rows to the data's other unseen rows. A site's report prefers its own rows."""
    if run.by_client:  # The stored metrics then pool the models of all clients.
        return evaluation.overall
    on_test_rows = Scores.read(run, is_test=True)
    if on_test_rows and run.data["role"] != "site":
        return on_test_rows
    return evaluation.overall or on_test_rows or Scores.read(run, is_test=False)


def _outcome_section(run: Run, scores: Scores) -> Section:
    """Return the quality of a model of any target but classes."""
    presentation, names = PRESENTATIONS[run.target], run.data["description"]["classes"]
    heading, *sentences = describe_scores(run.target, scores, names)
    section = Section(QUALITY_TITLE, heading, bullet_points=[*sentences, presentation.glossary])
    cells = _outcome_cells(run.target, scores.metrics)
    section.tables.append(Table("", list(cells), [list(cells.values())]))
    for chart in presentation.charts(scores.metrics, names):
        section.add(draw_chart(chart), chart.caption)
    for table in presentation.tables(scores.metrics, names):
        section.tables.append(_truncated_table(table.caption, table.header, table.rows))
    return section


def _outcome_cells(target: str, metrics: Mapping[str, Any]) -> dict[str, str]:
    """Return the cells of a table's row by their headings, for any target but classes."""
    names = PRESENTATIONS[target].metrics
    cells = {metric_title(name): format_cell(name, metrics.get(name)) for name in names}
    return {"rows": f"{metrics['scored']:,.0f}", **cells}


def _quality_section(run: Run, scores: Scores) -> Section:
    classes = run.data["description"]["classes"]
    section = Section(QUALITY_TITLE, _describe_quality(scores, classes))
    cells = _metric_cells(run.target, scores)
    for name in ("average_precision", "calibration_error"):
        cells[metric_title(name)] = _format_decimal(scores.metrics.get(name))
    section.tables.append(Table("", list(cells), [list(cells.values())]))
    if scores.curve_classes:
        section.add(quality.roc_plot(scores, classes), "ROC: recall against false alarms")
        section.add(quality.precision_plot(scores, classes), "Precision and recall")
        section.add(
            quality.calibration_plot(scores), "Calibration: exact probabilities lie on the dashes"
        )
    if scores.metrics.get("confusion"):
        section.add(quality.confusion_plot(scores, classes), "The confusion matrix")
    if len(scores.curve_classes) == 1:
        section.tables.append(_threshold_table(scores, classes))
    return section


def _describe_quality(scores: Scores, classes: Sequence[str]) -> str:
    accuracy = scores.metrics["test_accuracy"]
    guess_accuracy = scores.metrics["guess_accuracy"]
    num_rows = scores.metrics["scored"]
    lower_bound, _ = wilson_interval(accuracy, num_rows)
    verdict = "beats" if lower_bound > guess_accuracy else "does not clearly beat"
    sentences = [
        f"Accuracy is {accuracy:.1%} on {num_rows:,} {scores.rows_name}.",
        f"That {verdict} always guessing the commonest class, whose accuracy is "
        f"{guess_accuracy:.1%}.",
        "Ranges in brackets are 95% confidence intervals.",
    ]
    if scores.rows_name != TEST_ROWS:
        sentences.append("Wrong labels among these rows count against the model.")
    if len(classes) == 2:
        sentences.append(f"The positive class is '{classes[scores.positive_class]}'.")
    return " ".join(sentences)


def _threshold_table(scores: Scores, classes: Sequence[str]) -> Table:
    """Tabulate the bins' edges that lie nearest to `THRESHOLDS`, since counts are exact there."""
    label = scores.curve_classes[0]
    histogram = scores.histogram(label)
    nearest_bins = (np.abs(histogram.thresholds - wanted).argmin() for wanted in THRESHOLDS)
    rows = []
    for index in dict.fromkeys(nearest_bins):
        threshold = histogram.thresholds[index]
        true_positives = histogram.true_positives[index]
        false_positives = histogram.false_positives[index]
        flagged = true_positives + false_positives
        # `predict --threshold` applies to the probability of the second class.
        option = threshold if label else 1 - threshold
        rows.append(
            [
                f"{threshold:.3f}",
                f"{flagged / histogram.num_rows:.0%}",
                f"{true_positives / histogram.positives.sum():.0%}",
                f"{true_positives / flagged:.0%}" if flagged else MISSING,
                f"{false_positives / histogram.negatives.sum():.0%}",
                f"--threshold {option:.3f}",
            ]
        )
    header = ["from a probability of", "flagged", "recall", "precision", "false alarms", "predict"]
    return Table(f"Thresholds for '{classes[label]}'", header, rows)


def wrong_labels_section(run: Run, evaluation: Evaluation) -> Section:
    # A report is passed on, so it names the run's folder without the path to it.
    note = " ".join(describe_run(run, folder=run.path.name))
    section = Section("Wrong labels", note)
    if evaluation.wrong_by_class:
        header = ["label as first given", "rows", "checked", "wrong"]
        section.tables.append(_truncated_table("", header, evaluation.wrong_by_class))
    return section


def _clients_section(target: str, evaluation: Evaluation) -> Section:
    """Return each client's metrics as they were computed from the data."""
    cells = {name: _metric_cells(target, scores) for name, scores in evaluation.clients.items()}
    rows = [[client, *cells[client].values(), *evaluation.notes[client]] for client in cells]
    rows_name = next(iter(evaluation.clients.values())).rows_name
    note = (
        f"The joint model is scored on each client's {rows_name}. The command adapt tells whether "
        "another model would suit a client better, and audit tells which labels to check."
    )
    header = ["client", *next(iter(cells.values())), "wrong labels", "model kept"]
    return Section(CLIENTS_TITLE, note, tables=[_truncated_table("", header, rows)])


def _stored_clients_section(run: Run) -> Section | None:
    """Return each client's held-out metrics from the last stage that stored them, if any did."""
    latest = {
        client: metrics
        for stage in run.summary["stages"].values()
        for client, metrics in stage["clients"].items()
        if "holdout_scored" in metrics
    }
    target, cells = run.target, {}
    for client, metrics in latest.items():
        if target in PRESENTATIONS:
            cells[client] = _outcome_cells(target, without_prefix(metrics, "holdout_"))
        elif "holdout_agreement" in metrics:
            num_rows = metrics["holdout_scored"]
            accuracy = _format_accuracy(metrics["holdout_agreement"], num_rows)
            cells[client] = {"rows": f"{num_rows:,}", "accuracy": accuracy}
    if not cells:
        return None
    rows = [[client, *cells[client].values()] for client in cells]
    table = _truncated_table("", ["client", *next(iter(cells.values()))], rows)
    note = "The model is scored on each client's held-out rows."
    return Section(CLIENTS_TITLE, note, tables=[table])


def _findings_section(evaluation: Evaluation) -> Section:
    note = "These findings may quote single cells of the data."
    if not evaluation.warnings:
        note = "The checks found nothing odd in the data."
    section = Section("Findings about the data", note, bullet_points=evaluation.warnings)
    if evaluation.columns:
        header = ["column", "type", "gaps", "use"]
        section.tables.append(_truncated_table("Columns", header, evaluation.columns))
    return section


def _metric_cells(target: str, scores: Scores) -> dict[str, str]:
    """Return the cells of a table's row by their headings."""
    metrics = scores.metrics
    if target in PRESENTATIONS:
        return _outcome_cells(target, metrics)
    auroc = _format_decimal(metrics.get("auroc"))
    if interval := scores.auroc_interval():
        low, high = interval
        auroc += f" ({low:.2f} to {high:.2f})"
    return {
        "rows": f"{metrics['scored']:,}",
        "accuracy": _format_accuracy(metrics["test_accuracy"], metrics["scored"]),
        "guessing": f"{metrics['guess_accuracy']:.1%}",
        "AUROC": auroc,
        "log loss": _format_decimal(metrics["test_loss"]),
    }


def _format_accuracy(accuracy: float, num_rows: int) -> str:
    low, high = wilson_interval(accuracy, num_rows)
    return f"{accuracy:.1%} ({low:z.0%} to {high:.0%})"


def _format_decimal(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def _truncated_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    if len(rows) > MAX_TABLE_ROWS:
        caption += f" (the first {MAX_TABLE_ROWS} of {len(rows):,})"
    return Table(caption, header, rows[:MAX_TABLE_ROWS])
