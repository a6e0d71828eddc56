"""A regression's coefficients, as a forest plot and a table in the report."""

import textwrap

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from fedbeat.reports.coefficient_table import format_coefficients, select_clearest
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.plots.style import COLOURS, GREYS, label_rows, new_figure, shorten, with_style
from fedbeat.reports.sections import Section
from fedbeat.runs.coefficients import FILE, Coefficient, Coefficients
from fedbeat.runs.run import Run

MAX_TERMS_DRAWN, LINE_LENGTH = 30, 26
# A ratio beyond the exponential of this is drawn at that limit, so that the axis stays finite.
MAX_LOG_RATIO = 30


def coefficients_section(run: Run, evaluation: Evaluation) -> Section | None:
    if (table := Coefficients.of(run)) is None:
        return None
    note = (
        f"{table.title} Each effect is for one unit of a number, or against a category's "
        f"reference, with the other terms held fixed. {FILE} has all digits."
    )
    section = Section("Coefficients", note, bullet_points=table.notes, alerts=table.warnings)
    effects = [row for row in table.rows if row.error and row.term not in table.intercepts]
    if drawn := select_clearest(effects, MAX_TERMS_DRAWN):
        caption = f"{(table.ratio or 'coefficient').capitalize()}s with 95% intervals"
        selection = f", for the {len(drawn)} clearest terms" * (len(drawn) < len(effects))
        section.add(forest_plot(drawn, table.ratio), caption + selection)
    section.tables.append(format_coefficients(table, table.rows))
    return section


@with_style
def forest_plot(rows: list[Coefficient], ratio: str | None) -> Figure:
    """Draw each estimate with its interval. Ratios are on a logarithmic axis."""
    # Terms often differ only at their ends, so long ones are wrapped.
    names = [textwrap.fill(shorten(row.term, 3 * LINE_LENGTH), LINE_LENGTH) for row in rows]
    figure = new_figure(0.8 + len(rows) * (0.2 + 0.13 * max(name.count("\n") for name in names)))
    axes = figure.subplots()
    values = np.array([[row.estimate, row.low, row.high] for row in rows], float).T
    estimates, lows, highs = np.exp(values.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)) if ratio else values
    axes.axvline(1 if ratio else 0, color=GREYS[2], linewidth=0.8)
    axes.hlines(range(len(rows)), lows, highs, color=COLOURS[0])
    axes.plot(estimates, range(len(rows)), "s", color=COLOURS[0], markersize=4)
    if ratio:
        axes.set_xscale("log")
        span = max(*highs, 1) / min(*lows, 1)
        by_powers = LogLocator(subs=(1, 2, 5) if span < 200 else (1,), numticks=6)
        axes.xaxis.set_major_locator(MaxNLocator(4) if span < 6 else by_powers)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.set_xlabel(ratio or "coefficient")
    label_rows(axes, names)
    axes.set_yticklabels(names)
    return figure
