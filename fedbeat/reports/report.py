"""The report: one HTML page for runs and comparisons, which needs no network and no script."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import fedbeat
from fedbeat.errors import require
from fedbeat.files import write_text
from fedbeat.overwriting import Outputs
from fedbeat.reports.combine import Results, gather
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.gallery import Suspect
from fedbeat.reports.model_card import name_source
from fedbeat.reports.pages import data_url, render_template
from fedbeat.reports.plots.style import render_figure
from fedbeat.reports.revisions import describe_revisions
from fedbeat.reports.sections import plot_sections
from fedbeat.reports.single_run import single_run_sections
from fedbeat.reports.table_formats import Table
from fedbeat.runs.run import Run


def report(
    *sources: Results,
    output: str | Path,
    gallery: Sequence[Suspect] = (),
    overwrite: bool = False,
) -> Path:
    """Write the report, and return its path.

    Args:
        sources: Comparisons, runs, or the folders of either.
        output: The HTML file to write.
        gallery: Samples to show, from `audit(run).gallery()`. The page then holds private data.
        overwrite: Replace an existing file even if it is not an unchanged report.
    """
    output = Path(output)
    require_writable_page(output, overwrite)
    write_report(gather(sources), output, gallery, Evaluation(), overwrite)
    return output


def require_writable_page(output: Path, overwrite: bool) -> None:
    """Raise unless the page may be written. Requiring `.html` protects data and run files."""
    require(
        output.suffix.lower() in (".html", ".htm"),
        f"--output must end in .html, and {output} does not.",
    )
    Outputs("report", overwrite).require_replaceable(output)


def single_real_run(comparison: Comparison) -> Run | None:
    """Return the comparison's run if it has only one, finished and without simulated noise."""
    entry, *others = comparison.entries
    if others or not entry.is_finished:
        return None
    return entry.run if entry.run.summary["noise_rate"] is None else None


def write_report(
    comparison: Comparison,
    output: Path,
    gallery: Sequence[Suspect],
    evaluation: Evaluation,
    overwrite: bool,
) -> None:
    """Write the page. A single run on real data gets its own sections in place of the tables."""
    run = single_real_run(comparison)
    leading_sections = single_run_sections(run, evaluation) if run else []
    tables = [] if run else [*comparison.metric_tables(), _data_table(comparison)]
    page = render_template(
        "report.html.jinja",
        comparison=comparison,
        subtitle=_describe_runs(comparison),
        leading_sections=leading_sections,
        tables=[table for table in tables if table.rows],
        unfinished=[entry for entry in comparison.entries if not entry.is_finished],
        revisions=[
            f"{entry.path.name}: {sentence}"
            for entry in comparison.entries
            if entry.is_started
            for sentence in describe_revisions(entry.run)
        ],
        sections=plot_sections(comparison, with_shares=not evaluation.cohort),
        gallery=gallery,
        plot_url=lambda plot: data_url("svg+xml", render_figure(plot, "svg")),
        version=fedbeat.__version__,
    )
    with Outputs("report", overwrite).replacing(output):
        # Warnings about the data may quote cells.
        write_text(output, page, private=bool(gallery or evaluation.warnings))


def _describe_runs(comparison: Comparison) -> str:
    """Return the line under the page's title."""
    entry, *others = comparison.entries
    if others:
        seeds = ", ".join(map(str, comparison.seeds))
        return (
            f"{len(comparison.entries)} runs, seed{'s' * (len(comparison.seeds) > 1)} {seeds}. "
            "Metrics are those of each method's final model."
        )
    if not entry.is_started:
        return entry.method
    facts = entry.run.data
    party = f"site {facts['site']}" if "site" in facts else "the coordinator"
    whose = "" if facts["role"] == "simulation" else f" This is the report of {party}."
    return f"{entry.method}, trained on {name_source(entry.run)}.{whose}"


def _data_table(comparison: Comparison) -> Table:
    """Return each setting's data and simulated label noise. The rate is a mean over its runs."""
    rows = []
    for setting in comparison.settings:
        if not (runs := [entry.run for entry in comparison.started_entries(setting=setting)]):
            continue
        sizes, noise = runs[0].data["description"]["sizes"], runs[0].config["data"]["noise"]
        rates = [rate for run in runs if (rate := run.summary["noise_rate"]) is not None]
        kind = noise["class_path"].rpartition(".")[2] if noise else "none"
        wrong = f"{fmean(rates):.1%}" if rates else "unknown"
        counts = f"{sum(sizes.values()):,}", f"{len(sizes):,}"
        source = name_source(runs[0])
        rows.append([setting or source, source, *counts, kind, wrong])
    header = ["setting", "data", "training rows", "clients", "added noise", "wrong labels"]
    return Table("The data", header, rows)
