"""The plot of the main metric over the rounds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedbeat.reports.comparison import Comparison
from fedbeat.reports.metric_names import axis_of, direction
from fedbeat.reports.plots.style import (
    HEIGHT,
    LETTERS_PER_LINE,
    LineStyle,
    add_legend,
    label_rows,
    line_styles,
    new_figure,
    with_style,
)
from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import Run

# The rows of one run's metrics.csv, one for each round.
History = list[dict[str, Any]]

STRIP_INCHES = 0.2


@with_style
def curves_plot(comparison: Comparison, setting: str = "") -> Figure | None:
    """Plot each method's mean over seeds with a band of one deviation, and its stages below."""
    histories = {
        method: [_read_history(entry.run) for entry in entries]
        for method in comparison.methods
        if (entries := comparison.started_entries(method, setting))
    }
    metric = _choose_metric(comparison, histories)
    if metric is None:
        return None
    longest = {method: max(by_seed, key=len) for method, by_seed in histories.items()}
    multi_stage = {
        method: history
        for method, history in longest.items()
        if len({row["stage"] for row in history}) > 1
    }
    heights = [HEIGHT - 0.5]
    if multi_stage:
        heights.append(STRIP_INCHES * len(multi_stage))
    figure = new_figure(sum(heights) + 0.5)
    figure.subplots(len(heights), sharex=True, height_ratios=heights)
    axes = figure.axes[0]
    styles = line_styles(comparison)
    factor, label = axis_of(metric, comparison.title_of(metric))
    handles = [
        _draw_curve(axes, by_seed, metric, factor, styles[method])
        for method, by_seed in histories.items()
    ]
    axes.set_ylabel(label)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0, max(map(len, longest.values())) + 0.5)
    if multi_stage:
        _draw_stages(figure.axes[1], multi_stage, styles)
    figure.axes[-1].set_xlabel("round")
    add_legend(figure, handles, list(histories), has_formulas=True)
    return figure


def _read_history(run: Run) -> History:
    """Return the rounds of the method itself, without the stages that it is measured against."""
    yardsticks = run.summary["yardsticks"]
    return [row for row in run.metrics if row["stage"] not in yardsticks]


def _choose_metric(comparison: Comparison, histories: Mapping[str, list[History]]) -> str | None:
    """Return the first score that the rounds have logged, preferring those of the tables."""
    # Other targets are often scored only at the end and once calibrated, which makes no curve.
    has_classes = any(entry.run.target == "classes" for entry in comparison.started_entries())
    min_rounds, losses = (1, []) if has_classes else (3, ["holdout_loss"])
    logged = {
        metric
        for history in chain(*histories.values())
        for metric, rounds in Counter(chain(*history)).items()
        if rounds >= min_rounds
    }
    tabulated = [name.removeprefix("median_") for name in comparison.figures if direction(name)]
    candidates = (*tabulated, *chain(*HEADLINES.values()), *losses)
    return next((metric for metric in candidates if metric in logged), None)


def _draw_curve(
    axes: Axes, histories: Sequence[History], metric: str, factor: int, style: LineStyle
) -> Line2D:
    """Draw one method's mean and band, from a history for each seed."""
    by_round = defaultdict(list)
    for history in histories:
        scoring_stages = {row["stage"] for row in history if metric in row}
        value = None
        for round_number, row in enumerate(history, 1):
            # A stage that never scores the classifier does not change it, so the value carries on.
            if row["stage"] in scoring_stages:
                value = row.get(metric)
            if value is not None:
                by_round[round_number].append(factor * value)
    rounds = sorted(by_round)
    samples = [by_round[round_number] for round_number in rounds]
    mean = np.array([np.mean(values) for values in samples])
    deviation = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in samples])
    low, high = mean - deviation, mean + deviation
    axes.fill_between(rounds, low, high, color=style["color"], alpha=0.15, lw=0)
    marker = "o" if len(rounds) < 8 else ""
    return axes.plot(rounds, mean, marker=marker, markersize=3, **style)[0]


def _draw_stages(
    axes: Axes, histories: Mapping[str, History], styles: Mapping[str, LineStyle]
) -> None:
    """Draw a strip for each method, with a labelled bar over the rounds of each stage."""
    letters_per_round = LETTERS_PER_LINE / axes.get_xlim()[1]
    for position, (method, history) in enumerate(histories.items()):
        colour = styles[method]["color"]
        start = 0
        for stage, rounds in groupby(row["stage"] for row in history):
            length = len(list(rounds))
            axes.barh(position, length, 0.85, start, color=colour, alpha=0.25, ec="white", lw=1.5)
            text = _abbreviate(stage, int(length * letters_per_round))
            axes.text(start + length / 2, position, text, ha="center", va="center", size=7)
            start += length
    label_rows(axes, list(histories), has_formulas=True)
    axes.tick_params(axis="y", labelsize=7)
    axes.spines["left"].set_visible(False)


def _abbreviate(name: str, max_letters: int) -> str:
    if len(name) <= max_letters:
        return name
    return f"{name[: max_letters - 1]}." if max_letters > 2 else ""
