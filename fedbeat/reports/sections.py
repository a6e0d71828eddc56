"""A comparison's plots, grouped into the report's sections or rendered as files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from fedbeat.files import slug
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.metric_names import join_names
from fedbeat.reports.plots.clients import phases_plot, shares_plot
from fedbeat.reports.plots.cost import cost_plot
from fedbeat.reports.plots.curves import curves_plot
from fedbeat.reports.plots.style import render_figure
from fedbeat.reports.plots.sweep import find_sweeps, sweep_plot
from fedbeat.reports.plots.threshold import threshold_plot
from fedbeat.reports.plots.transition import transition_plot
from fedbeat.reports.table_formats import Table, client_table

MAX_SETTINGS_AS_FILES = 12
PLOT_FORMATS = ("pdf", "png")
# Each section's title and its note, in the report's order. The titles also name the plots' files.
SECTION_NOTES = {
    "Across the settings": "",
    "Over the rounds": (
        "The strips show the stages. A method that chooses a round on held-out labels may keep the "
        "model of an earlier round than its last."
    ),
    "The transition matrix": (
        "Each row shows how likely each label is for a sample of one class. The matrix is the mean "
        "of T(x) over the training samples."
    ),
    "The threshold": "A higher τ keeps fewer samples, and more of their pseudo-labels are correct.",
    "Each client's own model": "Points show the test score after each stage.",
    "The clients' data": "The bars show the training rows' true classes, or else their labels.",
    "Time and bytes": (
        "The bars cover each method's own stages with their scoring. A stage that several runs "
        "share counts in each run. Time depends on what else the machine was doing."
    ),
}
# What the notes add if there are several seeds.
SEED_NOTES = {
    "Across the settings": "Points are means over seeds, with bars of one standard deviation.",
    "Over the rounds": "Lines are means over seeds, with a band of one standard deviation.",
    "Each client's own model": "They are means over seeds.",
    "The clients' data": "Within a seed, every method gets the same samples and labels.",
    "Time and bytes": "The bars are means over seeds.",
}


@dataclass
class Section:
    """One titled part of the report.

    Args:
        panels: Pairs of a caption and a plot.
        panels_note: What stands between the first table and the plots.
        alerts: Sentences that a reader must not miss. They stand at the top of the page.
        topics: Further bullet points, by their heading.
        commands: Lines for a shell, which end the section.
    """

    title: str
    note: str
    panels: list[tuple[str, Figure]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    bullet_points: Sequence[str] = ()
    panels_note: str = ""
    alerts: Sequence[str] = ()
    topics: Mapping[str, Sequence[str]] = field(default_factory=dict)
    commands: Sequence[str] = ()

    def add(self, plot: Figure | None, *caption_parts: str) -> None:
        """Add a plot with its caption, unless the plot is None."""
        if plot is not None:
            self.panels.append((join_names(*caption_parts), plot))


def plot_files(comparison: Comparison) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and the content of each plot, in each format."""
    for section in plot_sections(comparison, MAX_SETTINGS_AS_FILES):
        for caption, plot in section.panels:
            stem = slug(f"{section.title} {caption}")
            for file_format in PLOT_FORMATS:
                yield f"{stem}.{file_format}", render_figure(plot, file_format)


def plot_sections(
    comparison: Comparison, max_settings: int | None = None, with_shares: bool = True
) -> list[Section]:
    """Return the sections that have a plot. Only the first `max_settings` get their own plots.

    The clients' class shares are needless beside a table of the cohort, which hides small counts.
    """
    is_single = len(comparison.entries) == 1
    seed_notes = SEED_NOTES if len(comparison.seeds) > 1 else {}
    sections = [
        Section(title, join_names(note, seed_notes.get(title, ""), separator=" "))
        for title, note in SECTION_NOTES.items()
    ]
    across_settings, curves, transitions, thresholds, phases, shares, costs = sections
    for name, settings in find_sweeps(comparison).items():
        across_settings.add(sweep_plot(comparison, name, settings), name)
    for setting in comparison.settings[:max_settings]:
        curves.add(curves_plot(comparison, setting), setting)
        thresholds.add(threshold_plot(comparison, setting), setting)
        if not is_single:  # One bar compares nothing.
            costs.add(cost_plot(comparison, setting), setting)
        for entry in comparison.started_entries(setting=setting)[:1] if with_shares else ():
            shares.add(shares_plot(entry.run), setting, "" if is_single else f"seed {entry.seed}")
        for method in comparison.methods:
            for entry in comparison.started_entries(method, setting)[:1]:
                transitions.add(transition_plot(entry.run), "" if is_single else str(entry))
            if scores := comparison.by_client(method, setting):
                metric = comparison.test_metric(setting)
                phases.add(phases_plot(scores, metric), method, setting)
                phases.tables.append(client_table(scores, join_names(method, setting), metric))
    return [section for section in sections if section.panels]
