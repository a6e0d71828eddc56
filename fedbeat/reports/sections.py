"""A comparison's plots, by topic, and as files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from fedbeat.files import slug
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.exports import Table, client_table
from fedbeat.reports.plots.clients import phases_plot, shares_plot
from fedbeat.reports.plots.cost import cost_plot
from fedbeat.reports.plots.curves import curves_plot
from fedbeat.reports.plots.style import drawn
from fedbeat.reports.plots.sweep import sweep_plot, sweeps
from fedbeat.reports.plots.threshold import threshold_plot
from fedbeat.reports.plots.transition import transition_plot

MOST_SETTINGS_AS_FILES = 12
PLOT_FORMATS = ("pdf", "png")


@dataclass
class Section:
    """`panels` holds each plot with its caption, and `points` are listed."""

    title: str
    note: str
    panels: list[tuple[str, Figure]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    points: Sequence[str] = ()

    def add(self, plot: Figure | None, *names: str) -> None:
        if plot is not None:
            self.panels.append((", ".join(filter(None, names)), plot))


def plot_files(comparison: Comparison) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and the content of each plot, in each format."""
    for section in sections(comparison, MOST_SETTINGS_AS_FILES):
        for caption, plot in section.panels:
            for kind in PLOT_FORMATS:
                yield f"{slug(f'{section.title} {caption}')}.{kind}", drawn(plot, kind)


def empty_sections() -> list[Section]:
    """Return a section for each topic, in the report's order."""
    swept = Section("Across the settings", "The mean over seeds, with bars of one deviation.")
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
    return [swept, curves, transitions, thresholds, phases, shares, costs]


def sections(comparison: Comparison, most_settings: int | None = None) -> list[Section]:
    """Those with anything to show. Plots of single settings are drawn for the first so many."""
    everything = empty_sections()
    swept, curves, transitions, thresholds, phases, shares, costs = everything
    for name, settings in sweeps(comparison).items():
        swept.add(sweep_plot(comparison, name, settings), name)
    for setting in comparison.settings[:most_settings]:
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
    return [each for each in everything if each.panels]
