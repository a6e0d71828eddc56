"""Plots with a row per client."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fedbeat.reports.plots.style import COLOURS, add_legend, name_rows, new_figure, styled
from fedbeat.reports.scores import Spread
from fedbeat.runs.run import Run

MOST_CLIENTS, MOST_CLASSES = 30, 20
ROW = 0.18


@styled
def shares_plot(run: Run) -> Figure | None:
    """The class shares and the noise of the largest clients."""
    data = run.data
    if data["role"] == "coordinator":  # It is never told them.
        return None
    everyone = data["clients"]
    largest = set(sorted(everyone, key=lambda c: -sum(everyone[c]["class_counts"]))[:MOST_CLIENTS])
    clients = {name: own for name, own in everyone.items() if name in largest}
    classes = data["description"]["classes"]
    counts = np.array([own["class_counts"] for own in clients.values()])
    if len(classes) > MOST_CLASSES:
        common = np.argsort(-counts.sum(0), kind="stable")[: MOST_CLASSES - 1]
        counts = np.column_stack([counts[:, common], counts.sum(1) - counts[:, common].sum(1)])
        classes = [*(classes[index] for index in common), "(all others)"]
    shares = 100 * counts / counts.sum(1, keepdims=True)

    widths = [3] if data["noise_rate"] is None else [3, 1]
    figure, rows = new_figure(0.8 + ROW * len(clients)), range(len(clients))
    axes, *noise = figure.subplots(1, len(widths), sharey=True, width_ratios=widths, squeeze=False)[
        0
    ]
    colour = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    bars = [
        axes.barh(rows, share, left=end - share, color=colour(index), alpha=0.85)
        for index, (share, end) in enumerate(zip(shares.T, shares.cumsum(1).T, strict=True))
    ]
    name_rows(axes, list(clients))
    shown = "client" if len(clients) == len(everyone) else f"largest of {len(everyone):,} clients"
    axes.set(xlim=(0, 100), xlabel="class shares (%)", ylabel=shown)
    for panel in noise:
        panel.barh(rows, [100 * own["noise_rate"] for own in clients.values()], color="#555555")
        panel.set_xlabel("wrong labels (%)")
        panel.tick_params(axis="y", length=0)
        panel.grid(axis="x")
    add_legend(figure, bars, classes)
    return figure


@styled
def phases_plot(accuracy: Mapping[str, Mapping[str, Spread]]) -> Figure:
    """Each client's own model after each stage, from `Comparison.by_client`."""
    clients = list(accuracy)[:MOST_CLIENTS]
    stages = list(dict.fromkeys(stage for own in accuracy.values() for stage in own))
    figure = new_figure(0.8 + 1.2 * ROW * len(clients))
    axes, handles = figure.subplots(), []
    for stage, colour, marker in zip(stages, COLOURS, "^so+xDv<>*", strict=False):
        means = [100 * accuracy[c][stage].mean if stage in accuracy[c] else np.nan for c in clients]
        handles += axes.plot(means, range(len(clients)), marker, color=colour, markersize=5)
    name_rows(axes, clients)
    axes.set(xlabel="test accuracy (%)", ylabel="client")
    axes.grid()
    add_legend(figure, handles, stages[: len(handles)])
    return figure
