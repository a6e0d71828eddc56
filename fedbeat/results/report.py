"""One HTML page for runs and comparisons. It needs no network and holds no script."""

import warnings
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

import fedbeat
from fedbeat.files import write_text
from fedbeat.results.comparison import Comparison
from fedbeat.results.exports import Table, client_table, tables
from fedbeat.results.gallery import Suspect
from fedbeat.results.gathering import gather
from fedbeat.results.plots.clients import phases_plot, shares_plot
from fedbeat.results.plots.cost import cost_plot
from fedbeat.results.plots.curves import curves_plot
from fedbeat.results.plots.style import as_svg
from fedbeat.results.plots.threshold import threshold_plot
from fedbeat.results.plots.transition import transition_plot
from fedbeat.results.run import Run


@dataclass
class Section:
    """`panels` holds a caption and a plot as a data URL."""

    title: str
    note: str
    panels: list[tuple[str, str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    def add(self, plot: Figure | None, *names: str) -> None:
        if plot is not None:
            url = f"data:image/svg+xml;base64,{b64encode(as_svg(plot)).decode()}"
            self.panels.append((", ".join(filter(None, names)), url))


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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        sections = [each for each in _sections(comparison) if each.panels]
    page = environment.get_template("report.html.jinja").render(
        comparison=comparison,
        tables=[table for table in tables(comparison, by_client=False) if table.rows],
        unfinished=[entry for entry in comparison.entries if not entry.is_finished],
        sections=sections,
        gallery=gallery,
        version=fedbeat.__version__,
    )
    write_text(Path(output), page)
    return Path(output)


def _sections(comparison: Comparison) -> Iterator[Section]:
    curves = Section(
        "Over the rounds",
        "The mean over seeds, with a band of one deviation. The strips show each method's stages. "
        "A method that chooses a round on held-out labels may hand over another than its last.",
    )
    transitions = Section(
        "The transition matrix",
        "How likely each label is for a sample of each class: the mean of T(x) over the training "
        "samples, for one seed.",
    )
    thresholds = Section(
        "The threshold", "A higher τ keeps fewer samples, of which more are labelled right."
    )
    phases = Section(
        "Each client's own model", "Test accuracy after each stage, as the mean over seeds."
    )
    shares = Section(
        "The clients' data",
        "For one seed. The classes are the true ones where those are known. Within a seed, every "
        "method gets the same samples and labels.",
    )
    costs = Section(
        "Time and bytes",
        "Of the method's own stages, scoring included, as the mean over seeds. A stage that "
        "several runs share counts in each. Time depends on what else the machine was doing.",
    )
    for setting in comparison.settings:
        curves.add(curves_plot(comparison, setting), setting)
        thresholds.add(threshold_plot(comparison, setting), setting)
        costs.add(cost_plot(comparison, setting), setting)
        for entry in comparison.started(setting=setting)[:1]:
            shares.add(shares_plot(entry.run), setting, f"seed {entry.seed}")
        for method in comparison.methods:
            for entry in comparison.started(method, setting)[:1]:
                transitions.add(transition_plot(entry.run), method, setting, f"seed {entry.seed}")
            if accuracy := comparison.by_client(method, setting):
                phases.add(phases_plot(accuracy), method, setting)
                phases.tables.append(
                    client_table(accuracy, ", ".join(filter(None, (method, setting))))
                )
    yield from (curves, transitions, thresholds, phases, shares, costs)
