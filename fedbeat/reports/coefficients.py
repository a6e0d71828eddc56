"""A regression's coefficients, as a forest plot and a table in the report."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from fedbeat.reports.coefficient_table import format_coefficients, select_clearest
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.plots.style import COLOURS, GREYS, label_rows, new_figure, with_style
from fedbeat.reports.sections import Section
from fedbeat.runs.coefficients import FILE, Coefficient, Coefficients
from fedbeat.runs.run import Run

MAX_TERMS_DRAWN = 40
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
    figure = new_figure(0.8 + 0.2 * len(rows))
    axes = figure.subplots()
    values = np.array([[row.estimate, row.low, row.high] for row in rows], float).T
    estimates, lows, highs = np.exp(values.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)) if ratio else values
    axes.axvline(1 if ratio else 0, color=GREYS[2], linewidth=0.8)
    axes.hlines(range(len(rows)), lows, highs, color=COLOURS[0])
    axes.plot(estimates, range(len(rows)), "s", color=COLOURS[0], markersize=4)
    if ratio:
        axes.set_xscale("log")
        is_narrow = max(*highs, 1) / min(*lows, 1) < 200
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=6))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(ratio or "coefficient")
    label_rows(axes, [row.term for row in rows])
    return figure
