"""One HTML page for runs and comparisons. It needs no network and holds no script."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

import fedbeat
from fedbeat.files import write_text
from fedbeat.results.comparison import Comparison
from fedbeat.results.exports import tables
from fedbeat.results.gallery import Suspect
from fedbeat.results.gathering import gather
from fedbeat.results.plots.style import drawn
from fedbeat.results.run import Run
from fedbeat.results.sections import sections


def report(
    *sources: Comparison | Run | str | Path, output: str | Path, gallery: Sequence[Suspect] = ()
) -> Path:
    """Write the page for some comparisons, runs, or folders of either.

    With a `gallery`, from `audit(run).gallery()`, the page holds those private samples.
    """
    comparison = gather(sources)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedbeat.results", ""), autoescape=True, trim_blocks=True
    )
    environment.filters["as_url"] = _as_url
    page = environment.get_template("report.html.jinja").render(
        comparison=comparison,
        tables=[table for table in tables(comparison, by_client=False) if table.rows],
        unfinished=[entry for entry in comparison.entries if not entry.is_finished],
        sections=sections(comparison),
        gallery=gallery,
        version=fedbeat.__version__,
    )
    write_text(Path(output), page)
    return Path(output)


def _as_url(plot: Figure) -> str:
    return f"data:image/svg+xml;base64,{b64encode(drawn(plot, 'svg')).decode()}"
