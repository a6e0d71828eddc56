"""Plots with one row for each client."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from fedbeat.reports.metric_names import axis_of, metric_title
from fedbeat.reports.plots.style import COLOURS, add_legend, label_rows, new_figure, with_style
from fedbeat.reports.scores import Spread
from fedbeat.runs.run import Run

MAX_CLIENTS = 30
MAX_CLASSES = 20
ROW_INCHES = 0.18
MARKERS = "^so+xDv<>*"


@with_style
def shares_plot(run: Run) -> Figure | None:
    """Plot the class shares of the largest clients and, if it is known, their label noise."""
    data = run.data
    # A coordinator never learns a site's class counts.
    if data["role"] == "coordinator" or run.target != "classes":
        return None
    all_clients = data["clients"]
    by_size = sorted(all_clients, key=lambda name: -sum(all_clients[name]["class_counts"]))
    largest = set(by_size[:MAX_CLIENTS])
    clients = {name: facts for name, facts in all_clients.items() if name in largest}
    counts = np.array([facts["class_counts"] for facts in clients.values()])
    counts, classes = _merge_rare_classes(counts, data["description"]["classes"])
    shares = 100 * counts / counts.sum(1, keepdims=True)
    left_edges = shares.cumsum(1) - shares

    has_noise = data["noise_rate"] is not None
    widths = [3, 1] if has_noise else [3]
    figure = new_figure(0.8 + ROW_INCHES * len(clients))
    figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    axes = figure.axes[0]
    rows = range(len(clients))
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    bars = [
        axes.barh(
            rows, shares[:, label], left=left_edges[:, label], color=palette(label), alpha=0.85
        )
        for label in range(len(classes))
    ]
    label_rows(axes, list(clients))
    is_complete = len(clients) == len(all_clients)
    ylabel = "client" if is_complete else f"largest of {len(all_clients):,} clients"
    axes.set(xlim=(0, 100), xlabel="class shares (%)", ylabel=ylabel)
    if has_noise:
        noise_axes = figure.axes[1]
        noise_rates = [100 * facts["noise_rate"] for facts in clients.values()]
        noise_axes.barh(rows, noise_rates, color="#555555")
        noise_axes.set_xlabel("wrong labels (%)")
        noise_axes.tick_params(axis="y", length=0)
        noise_axes.grid(axis="x")
    add_legend(figure, bars, classes)
    return figure


@with_style
def phases_plot(scores: Mapping[str, Mapping[str, Spread]], metric: str) -> Figure:
    """Plot each client's test metric after each stage, from `Comparison.by_client`."""
    factor, label = axis_of(metric, metric_title(metric))
    clients = list(scores)[:MAX_CLIENTS]
    stages = list(dict.fromkeys(stage for by_stage in scores.values() for stage in by_stage))
    figure = new_figure(0.8 + 1.2 * ROW_INCHES * len(clients))
    axes = figure.subplots()
    handles = []
    for stage, colour, marker in zip(stages, COLOURS, MARKERS, strict=False):
        spreads = [scores[client].get(stage) for client in clients]
        means = [factor * spread.mean if spread else np.nan for spread in spreads]
        handles += axes.plot(means, range(len(clients)), marker, color=colour, markersize=5)
    label_rows(axes, clients)
    axes.set(xlabel=label, ylabel="client")
    axes.grid()
    add_legend(figure, handles, stages[: len(handles)])
    return figure


def _merge_rare_classes(counts: np.ndarray, classes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return counts [clients, at most MAX_CLASSES] and their names, with rare classes merged."""
    if len(classes) <= MAX_CLASSES:
        return counts, classes
    common = np.argsort(-counts.sum(0), kind="stable")[: MAX_CLASSES - 1]
    rare_counts = counts.sum(1) - counts[:, common].sum(1)
    names = [classes[label] for label in common]
    return np.column_stack([counts[:, common], rare_counts]), [*names, "(all others)"]
