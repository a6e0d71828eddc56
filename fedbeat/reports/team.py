"""What a team decides by: how good the model is, for whom, and on what data."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from fedbeat.reports.exports import MISSING, Table
from fedbeat.reports.plots import quality
from fedbeat.reports.sections import Section
from fedbeat.reports.standing import Scores, Standing
from fedbeat.runs.run import Run
from fedbeat.targets.ranking import Z, wilson_interval

THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
MOST_ROWS = 200
METRICS = ("rows", "accuracy", "guessing", "AUROC", "log loss")


def team_sections(run: Run, standing: Standing) -> Iterator[Section]:
    """A site's are of its own rows. Elsewhere, test data comes first."""
    stored = Scores.of(run)
    is_tested = stored and stored.rows == "test rows" and run.data["role"] != "site"
    if scores := stored if is_tested else standing.overall or stored:
        yield _quality(scores, run.data["description"]["classes"])
    if clients := _clients(run, standing):
        yield clients
    if standing.warnings or standing.columns:
        note = "These may quote single cells." if standing.warnings else "Nothing is odd about it."
        header = ["column", "type", "gaps", "use"]
        tables = [_table("Columns", header, standing.columns)] if standing.columns else []
        yield Section("Findings about the data", note, tables=tables, points=standing.warnings)


def _quality(scores: Scores, classes: Sequence[str]) -> Section:
    metrics = scores.metrics
    accuracy, guess, count = (metrics[n] for n in ("test_accuracy", "guess_accuracy", "scored"))
    is_clear = wilson_interval(accuracy, count)[0] > guess
    verdict = "beats" if is_clear else "does not clearly beat"
    section = Section(
        "How good the model is",
        f"On {count:,} {scores.rows}, it gives the label of {accuracy:.1%}. That {verdict} always "
        f"guessing the commonest class, which gives {guess:.1%}. Intervals are of 95%."
        + " Wrong labels among these rows count against the model." * (scores.rows != "test rows")
        + (
            f" The positive class is '{classes[scores.positive_class]}'."
            if len(classes) == 2
            else ""
        ),
    )
    more = {"average precision": "average_precision", "calibration error": "calibration_error"}
    cells = [*_cells(scores), *(_number(metrics.get(name)) for name in more.values())]
    section.tables.append(Table("", [*METRICS, *more], [cells]))
    if scores.positive:
        section.add(
            quality.roc_plot(scores, classes), "ROC: what a lower threshold finds and costs"
        )
        section.add(quality.precision_plot(scores, classes), "Precision and recall")
        section.add(quality.calibration_plot(scores), "Calibration: on the dashes, 30% means 30%")
    if metrics.get("confusion"):
        section.add(quality.confusion_plot(scores, classes), "The confusion matrix")
    if len(scores.positive) == 1:
        section.tables.append(_thresholds(scores, classes))
    return section


def _thresholds(scores: Scores, classes: Sequence[str]) -> Table:
    """At the edges of the bins that lie nearest to round numbers, where the counts are exact."""
    label = scores.positive[0]
    starts, others, own = scores.counts(label)
    found, alarms, rows = quality.above(own), quality.above(others), []
    for at in dict.fromkeys(np.abs(starts - each).argmin() for each in THRESHOLDS):
        flagged = found[at] + alarms[at]
        rows.append(
            [
                f"{starts[at]:.3f}",
                f"{flagged / (own + others).sum():.0%}",
                f"{found[at] / own.sum():.0%}",
                f"{found[at] / flagged:.0%}" if flagged else MISSING,
                f"{alarms[at] / others.sum():.0%}",
                f"--threshold {starts[at] if label else 1 - starts[at]:.3f}",
            ]
        )
    header = ["from a probability of", "flagged", "recall", "precision", "false alarms", "predict"]
    return Table(f"Thresholds for '{classes[label]}'", header, rows)


def _clients(run: Run, standing: Standing) -> Section | None:
    title = "Each client's own result"
    if standing.clients:
        rows = [[c, *_cells(own), *standing.notes[c]] for c, own in standing.clients.items()]
        scored = next(iter(standing.clients.values())).rows
        note = (
            f"The joint model, on each client's {scored}. The command "
            "adapt tells whether another would do better, and audit which labels to check."
        )
        header = ["client", *METRICS, "wrong labels", "model kept"]
        return Section(title, note, tables=[_table("", header, rows)])
    stages = run.summary["stages"].values()
    known = {c: own for s in stages for c, own in s["clients"].items() if "holdout_scored" in own}
    rows = [
        [
            client,
            f"{own['holdout_scored']:,}",
            _share(own["holdout_agreement"], own["holdout_scored"]),
        ]
        for client, own in known.items()
        if "holdout_agreement" in own
    ]
    table = _table("", ["client", *METRICS[:2]], rows)
    return Section(title, "On each client's held-out rows.", tables=[table]) if rows else None


def _cells(scores: Scores) -> list[str]:
    """Under `METRICS`."""
    metrics = scores.metrics
    auroc = _number(value := metrics.get("auroc"))
    if value is not None:
        low, high = (value + sign * Z * metrics["auroc_error"] for sign in (-1, 1))
        auroc += f" ({max(low, 0):.2f} to {min(high, 1):.2f})"
    accuracy = _share(metrics["test_accuracy"], metrics["scored"])
    guess, loss = f"{metrics['guess_accuracy']:.1%}", _number(metrics["test_loss"])
    return [f"{metrics['scored']:,}", accuracy, guess, auroc, loss]


def _share(share: float, count: int) -> str:
    return "{:.1%} ({:.0%} to {:.0%})".format(share, *map(abs, wilson_interval(share, count)))


def _number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def _table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    cut = f" (the first {MOST_ROWS} of {len(rows):,})" * (len(rows) > MOST_ROWS)
    return Table(caption + cut, header, list(islice(rows, MOST_ROWS)))
