"""The sections that lead the report of one run on real data, in their order."""

from collections.abc import Callable

from fedbeat.notices import Serious
from fedbeat.reports.breakdowns import subgroups_section, unseen_client_section
from fedbeat.reports.cells import truncated_table
from fedbeat.reports.clients import clients_section
from fedbeat.reports.coefficients import coefficients_section
from fedbeat.reports.cohort import cohort_section
from fedbeat.reports.effects import effects_section
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.model_card import model_card_section
from fedbeat.reports.quality import quality_section, thresholds_section
from fedbeat.reports.sections import Section
from fedbeat.reports.wrong_labels import describe_run
from fedbeat.runs.run import Run


def single_run_sections(run: Run, evaluation: Evaluation) -> list[Section]:
    """Return the sections for which the run folder or the data has anything to show."""
    makers: list[Callable[[Run, Evaluation], Section | None]] = [
        quality_section,
        thresholds_section,
        coefficients_section,
        effects_section,
        clients_section,
        subgroups_section,
        unseen_client_section,
        cohort_section,
        wrong_labels_section,
        findings_section,
        model_card_section,
    ]
    return [section for make in makers if (section := make(run, evaluation))]


def wrong_labels_section(run: Run, evaluation: Evaluation) -> Section:
    # A report is passed on, so it names the run's folder without the path to it.
    note = " ".join(describe_run(run, folder=run.path.absolute().name))
    section = Section("Wrong labels", note)
    if evaluation.wrong_by_class:
        header = ["label as first given", "rows", "checked", "wrong"]
        section.tables.append(truncated_table("", header, evaluation.wrong_by_class))
    return section


def findings_section(run: Run, evaluation: Evaluation) -> Section | None:
    if not (evaluation.warnings or evaluation.columns):
        return None
    note = "These findings may quote single cells of the data."
    if not evaluation.warnings:
        note = "The checks found nothing odd in the data."
    section = Section("Findings about the data", note, bullet_points=evaluation.warnings)
    section.alerts = [text for text in evaluation.warnings if isinstance(text, Serious)]
    if evaluation.columns:
        header = ["column", "type", "use"]
        section.tables.append(truncated_table("Columns", header, evaluation.columns))
    return section
