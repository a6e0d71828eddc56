"""One HTML page for runs and comparisons. It needs no network and holds no script."""

from collections.abc import Sequence
from pathlib import Path

import fedbeat
from fedbeat.errors import require
from fedbeat.files import write_text
from fedbeat.overwriting import Outputs
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.exports import tables
from fedbeat.reports.gallery import Suspect
from fedbeat.reports.gathering import gather
from fedbeat.reports.pages import data_url, rendered
from fedbeat.reports.plots.style import drawn
from fedbeat.reports.sections import sections
from fedbeat.reports.standing import Standing
from fedbeat.reports.team import team_sections
from fedbeat.runs.run import Run


def report(
    *sources: Comparison | Run | str | Path,
    output: str | Path,
    gallery: Sequence[Suspect] = (),
    overwrite: bool = False,
) -> Path:
    """Write the page for some comparisons, runs, or folders of either.

    With a `gallery`, from `audit(run).gallery()`, the page holds those private samples.
    Any file but an unchanged report is replaced only with `overwrite`.
    """
    output = Path(output)
    require_free_page(output, overwrite)
    write_report(gather(sources), output, gallery, Standing(), overwrite)
    return output


def require_free_page(output: Path, overwrite: bool) -> None:
    """Refuse a file that must be kept. Its suffix keeps the page off any data or run's file."""
    require(
        output.suffix.lower() in (".html", ".htm"),
        f"--output must end in .html, and {output} does not.",
    )
    Outputs("report", overwrite).require_replaceable(output)


def own_run(comparison: Comparison) -> Run | None:
    """The one finished run, if that is all, and no noise was simulated in it."""
    first, *others = comparison.entries
    is_own = not others and first.is_finished and first.run.summary["noise_rate"] is None
    return first.run if is_own else None


def write_report(
    comparison: Comparison,
    output: Path,
    gallery: Sequence[Suspect],
    standing: Standing,
    overwrite: bool,
) -> None:
    run = own_run(comparison)
    leading = list(team_sections(run, standing)) if run else []
    page = rendered(
        "report.html.jinja",
        comparison=comparison,
        leading=leading,
        tables=[] if leading else [t for t in tables(comparison, by_client=False) if t.rows],
        unfinished=[entry for entry in comparison.entries if not entry.is_finished],
        sections=sections(comparison),
        gallery=gallery,
        as_url=lambda plot: data_url("svg+xml", drawn(plot, "svg")),
        version=fedbeat.__version__,
    )
    with Outputs("report", overwrite).replacing(output):
        # Warnings about the data may quote cells.
        write_text(output, page, private=bool(gallery or standing.warnings))
