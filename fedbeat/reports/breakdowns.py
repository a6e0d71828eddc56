"""The sections on subgroups, and on a client that the model never saw."""

from fedbeat.reports.evaluation import Breakdown, Evaluation
from fedbeat.reports.sections import Section
from fedbeat.reports.table_formats import Table
from fedbeat.runs.run import Run


def subgroups_section(run: Run, evaluation: Evaluation) -> Section | None:
    subgroups = evaluation.subgroups
    return _section(f"Results by {subgroups.header[0]}", subgroups) if subgroups else None


def unseen_client_section(run: Run, evaluation: Evaluation) -> Section:
    reason = "that needs the data. Run fedbeat report where it is."
    if run.data["role"] != "simulation":
        reason = (
            "every model of this run has seen every site, and nobody holds the rows to fit one "
            "without a site. Secure sums never leave a site out, since the difference of two "
            "totals would be that site's data. A site that took no part can score the model on its "
            "rows with fedbeat test RUN --data.test FILE."
        )
    breakdown = evaluation.unseen_clients or Breakdown(f"The report cannot tell: {reason}")
    return _section("At a client that the model never saw", breakdown)


def _section(title: str, breakdown: Breakdown) -> Section:
    table = Table("", breakdown.header, breakdown.rows, has_formulas=False)
    return Section(title, breakdown.note, tables=[table] if table.rows else [])
