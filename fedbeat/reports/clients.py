"""The report's section on each client's own result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedbeat.data.description.small_counts import is_small
from fedbeat.reports.cells import metric_cells, metric_table
from fedbeat.reports.evaluation import Evaluation, score_sets, stored_client_scores
from fedbeat.reports.metric_names import format_metric, metric_title
from fedbeat.reports.sections import Section
from fedbeat.reports.table_formats import MISSING
from fedbeat.runs.run import Run

TITLE = "Each client's own result"
# What a guess that ignores the input scores. Its accuracy depends on the rows.
GUESSING = {"auroc": 0.5, "mean_auroc": 0.5, "concordance": 0.5, "r2": 0.0}
MAX_CLIENTS_NAMED = 10


def clients_section(run: Run, evaluation: Evaluation) -> Section | None:
    """Return each client's metrics, from the data or else from the folder, or say why not."""
    clients = evaluation.clients or stored_client_scores(run)
    if not clients:
        return _explain_totals(run)
    first = next(iter(clients.values()))
    note = f"The model is scored on each client's {first.rows_name}."
    sets = score_sets(run, evaluation)
    if sets and sets[0].rows_name.removesuffix(" at this site") != first.rows_name:
        note += f" The figures at the top are of other rows: the {sets[0].rows_name}."
    note += " The command adapt tells whether another model would suit a client better."
    minorities = [
        round(scores.metrics["scored"] * (1 - scores.metrics["guess_accuracy"]))
        for scores in clients.values()
        if "guess_accuracy" in scores.metrics
    ]
    if minorities:
        note += " Guessing means always naming that client's commonest class."
    # One client's share would follow from the others' and the total, so all are left out.
    if hides_guessing := run.data["role"] != "site" and any(map(is_small, minorities)):
        note += " Its accuracy is not shown, since a count under ten would follow from it."

    cells, failures = {}, []
    for client, scores in clients.items():
        name, metrics = client, scores.metrics
        if metric := _metric_below_guessing(metrics):
            name += " (below guessing)"
            failures.append(
                f"At client {client}, the model does worse than guessing: its "
                f"{metric_title(metric.removeprefix('test_'))} is "
                f"{format_metric(metric, metrics[metric])} on {scores.describe_rows()}."
            )
        if hides_guessing:
            scores = replace(scores, metrics={**metrics, "guess_accuracy": None})
        wrong_share, kept = evaluation.notes.get(client, (MISSING, "joint"))
        cells[name] = metric_cells(run.target, scores) | {
            "wrong labels": wrong_share,
            "adapt kept": MISSING if kept == "joint" else kept,
        }
    alerts = failures[:MAX_CLIENTS_NAMED]
    if len(failures) > len(alerts):
        alerts.append(f"The model does worse than guessing at {len(failures):,} clients in all.")
    return Section(TITLE, note, tables=[metric_table("", "client", cells)], alerts=alerts)


def _metric_below_guessing(metrics: Mapping[str, Any]) -> str | None:
    """Return the name of a metric on which the model does worse than guessing, if there is one."""
    for name, guess in {"test_accuracy": metrics.get("guess_accuracy"), **GUESSING}.items():
        # Equal shares may differ in their last bits.
        if guess is not None and metrics.get(name) is not None and metrics[name] < guess - 1e-6:
            return name
    return None


def _explain_totals(run: Run) -> Section | None:
    """Say why a coordinator has no site's figures, if its privacy is the reason."""
    if run.data["role"] != "coordinator":
        return None
    if run.has_epsilon:
        reason = "Under differential privacy, no site sends any metric of its rows"
    elif run.summary["privacy"]["secure"]:
        reason = "This page has totals alone: sums were secure, so no site's part was seen here"
    else:
        return None
    return Section(TITLE, f"{reason}. Each site finds its own figures by fedbeat report FOLDER.")
