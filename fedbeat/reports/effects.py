"""The report's section on the columns that matter, and on the effect of each leading one."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.explanation import Effect, Importance
from fedbeat.reports.plots.style import (
    COLOURS,
    GREYS,
    MAX_NAME_LENGTH,
    add_legend,
    label_rows,
    new_figure,
    shorten,
    with_style,
)
from fedbeat.reports.sections import Section
from fedbeat.runs.run import Run

MAX_BARS, MAX_TICKS = 12, 5
EFFECTS_NOTE = (
    "An effect is the mean prediction when up to about 500 of those rows get the same value in "
    "one column. It shows what the model has learnt, and not a cause. Rare values are left "
    "out."
)


def effects_section(run: Run, evaluation: Evaluation) -> Section | None:
    if not (explanation := evaluation.explanation):
        return None
    notes = [EFFECTS_NOTE] if explanation.effects else []
    section = Section("What the model relies on", explanation.describe(), bullet_points=notes)
    section.add(_importance_plot(explanation.importances[:MAX_BARS]), "The leading columns")
    means = [mean for effect in explanation.effects for c in effect.curves.values() for mean in c]
    names = list(dict.fromkeys(name for effect in explanation.effects for name in effect.curves))
    for effect in explanation.effects:
        plot = _effect_plot(effect, names, (min(means), max(means)))
        section.add(plot, f"The effect of {effect.column}")
    return section


def _without_middle(name: str) -> str:
    """Shorten a long name in its middle, since related columns often differ only at the end."""
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"


@with_style
def _importance_plot(importances: Sequence[Importance]) -> Figure:
    figure = new_figure(0.8 + 0.19 * len(importances))
    axes = figure.subplots()
    axes.barh(
        range(len(importances)),
        [found.importance for found in importances],
        xerr=[found.high - found.importance for found in importances],
        color=[COLOURS[5] if found.low > 0 else GREYS[3] for found in importances],
    )
    label_rows(axes, [_without_middle(found.column) for found in importances])
    axes.axvline(0, color=GREYS[1], linewidth=0.8)
    axes.set_xlabel("rise of the loss, with 95% interval")
    return figure


@with_style
def _effect_plot(effect: Effect, all_curves: Sequence[str], span: tuple[float, float]) -> Figure:
    """Plot one effect. All plots share the `span` of the predictions and the curves' colours."""
    figure = new_figure(2.4 if effect.points else 0.8 + 0.19 * max(4, len(effect.names)))
    axes = figure.subplots()
    for name, means in effect.curves.items():
        colour = COLOURS[all_curves.index(name) % len(COLOURS)]
        if effect.points:
            axes.plot(effect.points, means, ".-", color=colour)
        else:
            axes.plot(means, range(len(means)), "o", color=colour)
    margin = (span[1] - span[0]) / 20 or 1
    limits = span[0] - margin, span[1] + margin
    label = "mean " + (shorten(all_curves[0]) if len(all_curves) == 1 else "probability")
    if effect.points:
        stride = -(-len(effect.names) // MAX_TICKS)
        axes.set_xticks(effect.points[::stride], [shorten(n, 12) for n in effect.names[::stride]])
        axes.set(xlabel=shorten(effect.column, 50), ylabel=label)
        axes.set_ylim(limits)
    else:
        label_rows(axes, effect.names)
        axes.set_xlabel(label)
        axes.set_xlim(limits)
    axes.grid()
    if len(all_curves) > 1:
        add_legend(figure, axes.lines, list(effect.curves))
    return figure
