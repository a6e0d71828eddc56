"""Accuracy over the rounds."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.figures import full_title, is_score
from fedbeat.reports.plots.style import HEIGHT, add_legend, lines, name_rows, new_figure, styled
from fedbeat.runs.run import Run

History = list[dict[str, Any]]

STRIP = 0.2


@styled
def curves_plot(comparison: Comparison, setting: str = "") -> Figure | None:
    """Each method's mean over seeds with a band of one deviation, and its stages in a strip."""
    histories = {
        method: [_own_rounds(entry.run) for entry in started]
        for method in comparison.methods
        if (started := comparison.started(method, setting))
    }
    logged = {name for own in histories.values() for rows in own for row in rows for name in row}
    tabled = [each.removeprefix("median_") for each in comparison.figures if is_score(each)]
    name = next(filter(logged.__contains__, (*tabled, "test_accuracy", "holdout_agreement")), None)
    if name is None:
        return None
    longest = {method: max(own, key=len) for method, own in histories.items()}
    staged = {m: rows for m, rows in longest.items() if len({row["stage"] for row in rows}) > 1}
    heights = [HEIGHT - 0.5, STRIP * len(staged)][: 1 + bool(staged)]
    figure = new_figure(sum(heights) + 0.5)
    figure.subplots(len(heights), sharex=True, height_ratios=heights)
    axes, *strip = figure.axes
    looks = lines(comparison)
    handles = {m: _draw_curve(axes, own, name, looks[m]) for m, own in histories.items()}
    axes.set_ylabel(f"{full_title(name, (each.run for each in comparison.started()))} (%)")
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0, max(map(len, longest.values())) + 0.5)
    if strip:
        _draw_stages(strip[0], staged, looks)
    figure.axes[-1].set_xlabel("round")
    add_legend(figure, list(handles.values()), list(handles), are_methods=True)
    return figure


def _own_rounds(run: Run) -> History:
    yardsticks = run.summary["yardsticks"]
    return [row for row in run.metrics if row["stage"] not in yardsticks]


def _draw_curve(axes: Axes, histories: Sequence[History], name: str, look: dict[str, Any]) -> Any:
    values = defaultdict(list)
    for rows in histories:
        scoring, last = {row["stage"] for row in rows if name in row}, None
        for number, row in enumerate(rows, 1):
            # A stage that never scores the classifier leaves it as it is.
            last = row.get(name, None if row["stage"] in scoring else last)
            if last is not None:
                values[number].append(100 * last)
    rounds = sorted(values)
    mean = np.array([np.mean(values[each]) for each in rounds])
    band = np.array([np.std(values[each], ddof=len(values[each]) > 1) for each in rounds])
    axes.fill_between(rounds, mean - band, mean + band, color=look["color"], alpha=0.15, lw=0)
    return axes.plot(rounds, mean, marker="o" if len(rounds) < 8 else "", markersize=3, **look)[0]


def _draw_stages(axes: Axes, staged: dict[str, History], looks: dict[str, dict[str, Any]]) -> None:
    letters_per_round = 62 / axes.get_xlim()[1]
    for position, (method, rows) in enumerate(staged.items()):
        start = 0
        for stage, own in groupby(row["stage"] for row in rows):
            length, colour = len(list(own)), looks[method]["color"]
            axes.barh(position, length, 0.85, start, color=colour, alpha=0.25, ec="white", lw=1.5)
            room = int(length * letters_per_round)
            text = stage if len(stage) <= room else f"{stage[: room - 1]}." if room > 2 else ""
            axes.text(start + length / 2, position, text, ha="center", va="center", size=7)
            start += length
    name_rows(axes, list(staged), are_methods=True)
    axes.tick_params(axis="y", labelsize=7)
    axes.spines["left"].set_visible(False)
