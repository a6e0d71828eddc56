"""The report's sections on how good one run's model is, and on its thresholds."""

from collections.abc import Sequence

from fedbeat.reports.cells import metric_cells, metric_table, truncated_table
from fedbeat.reports.evaluation import TEST_ROWS, Evaluation, Scores, score_sets
from fedbeat.reports.outcomes.kinds import PRESENTATIONS, describe_scores
from fedbeat.reports.plots import quality
from fedbeat.reports.plots.charts import draw_chart
from fedbeat.reports.sections import Section
from fedbeat.reports.table_formats import format_cell
from fedbeat.reports.thresholds import threshold_table
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import wilson_interval

TITLE = "How good the model is"
ROW_NOTES = {
    "out-of-fold": "Out-of-fold rows are training rows, each predicted by models that did not "
    "train on it. Any weights that blend or calibrate those models were fitted on them.",
    "held-out": "Held-out rows were set aside from the clients' data before training.",
    "under ε": "The model has seen the rows that it trained on under differential privacy, which "
    "may flatter it a little.",
}


def quality_section(run: Run, evaluation: Evaluation) -> Section | None:
    """Return the metrics on each set of rows, with sentences and plots on the first set."""
    if not (sets := score_sets(run, evaluation)):
        return None
    target, names = run.target, run.data["description"]["classes"]
    if target in PRESENTATIONS:
        section = _outcome_section(target, sets[0], names)
    else:
        section = _classes_section(sets[0], names)
    cells = {scores.rows_name: metric_cells(target, scores) for scores in sets}
    section.tables.insert(0, metric_table("", "scored on", cells))
    notes = [note for name, note in ROW_NOTES.items() if any(name in rows for rows in cells)]
    if section.panels:
        notes.append(f"The plots are of the {sets[0].describe_rows()}.")
    section.panels_note = " ".join(notes)
    return section


def thresholds_section(run: Run, evaluation: Evaluation) -> Section | None:
    """Return the thresholds of a model of two classes, on the rows of the leading metrics."""
    sets = score_sets(run, evaluation)
    if not sets or len(sets[0].curve_classes) != 1:
        return None
    classes = run.data["description"]["classes"]
    note = (
        "Recall is the share of the class that is flagged, and precision the share of flagged rows "
        "that are of the class. Each threshold reaches its goal on the rows that it was chosen on, "
        "and new rows may fall short. Give it to predict, which applies it to the probability of "
        f"'{classes[1]}'. For another goal, give report --recall or --precision."
    )
    table = threshold_table(sets[0], classes, evaluation.goals)
    return Section("Choosing a threshold", note, tables=[table])


def _outcome_section(target: str, scores: Scores, names: Sequence[str]) -> Section:
    presentation = PRESENTATIONS[target]
    heading, *sentences = describe_scores(target, scores, names)
    section = Section(TITLE, heading, bullet_points=[*sentences, presentation.glossary])
    for chart in presentation.charts(scores.metrics, names):
        section.add(draw_chart(chart), chart.caption)
    for table in presentation.tables(scores.metrics, names):
        caption = f"{table.caption}, on {scores.describe_rows()}"
        section.tables.append(truncated_table(caption, table.header, table.rows))
    return section


def _classes_section(scores: Scores, classes: Sequence[str]) -> Section:
    section = Section(TITLE, _describe_accuracy(scores, classes))
    if scores.curve_classes:
        section.add(quality.roc_plot(scores, classes), "ROC: recall against false alarms")
        average = format_cell("average_precision", scores.metrics.get("average_precision"))
        section.add(quality.precision_plot(scores, classes), f"Average precision: {average}")
        error = format_cell("calibration_error", scores.metrics.get("calibration_error"))
        section.add(quality.calibration_plot(scores), f"Calibration error: {error}")
    if scores.metrics.get("confusion"):
        section.add(quality.confusion_plot(scores, classes), "The confusion matrix")
    return section


def _describe_accuracy(scores: Scores, classes: Sequence[str]) -> str:
    accuracy = scores.metrics["test_accuracy"]
    guess_accuracy = scores.metrics["guess_accuracy"]
    lower_bound, _ = wilson_interval(accuracy, scores.metrics["scored"])
    verdict = "beats" if lower_bound > guess_accuracy else "does not clearly beat"
    sentences = [
        f"Accuracy is {accuracy:.1%} on {scores.describe_rows()}.",
        f"That {verdict} always guessing the commonest class, whose accuracy is "
        f"{guess_accuracy:.1%}.",
        "Ranges in brackets are 95% confidence intervals.",
    ]
    if scores.rows_name != TEST_ROWS:
        sentences.append("Wrong labels among these rows count against the model.")
    if len(classes) == 2:
        sentences.append(f"The positive class is '{classes[scores.positive_class]}'.")
    return " ".join(sentences)
