"""A number's metrics, from sums that are in spreads, so that secure sums can hold any unit."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedbeat.targets.number.grid import CELLS, RESIDUAL_EDGES
from fedbeat.targets.target import MetricSums

# Fewer labels than this are rounded to such a share of the spread before they are summed.
MIN_ROWS, COARSE_STEP = 10, 0.25


def error_sums(residuals: Tensor, labels: Tensor) -> MetricSums:
    """Return the sums for RMSE, MAE and R², from scaled residuals and labels in float64, [N]."""
    if len(labels) < MIN_ROWS:
        labels = (labels / COARSE_STEP).round() * COARSE_STEP
    totals = {
        "scaled_squared_error": residuals.square().sum(),
        "scaled_error": residuals.abs().sum(),
        "scaled_label": labels.sum(),
        "scaled_squared_label": labels.square().sum(),
    }
    return {name: (total, len(labels)) for name, total in totals.items()}


def error_metrics(values: Mapping[str, Any], spread: float) -> dict[str, float]:
    """Return RMSE, MAE and, unless all labels are equal, R², from the means of `error_sums`."""
    squared_error = values["scaled_squared_error"]
    metrics = {"rmse": spread * math.sqrt(squared_error), "mae": spread * values["scaled_error"]}
    variance = values["scaled_squared_label"] - values["scaled_label"] ** 2
    if variance > 1e-9:
        metrics["r2"] = 1 - squared_error / variance
    return metrics


def residual_arrays(counts: Tensor, centre: float, spread: float) -> dict[str, list[Any]]:
    """Return what the plots of residuals show, in the user's units, from `count_residuals`."""
    edges, rows = spread * RESIDUAL_EDGES, counts.sum(1)
    middles = (edges[1:] + edges[:-1]) / 2
    by_cell = {
        "bin_rows": rows,
        "bin_prediction": centre + spread * CELLS,
        "bin_residual": counts.double() @ middles / rows,
        "bin_rms_residual": (counts.double() @ middles.square() / rows).sqrt(),
    }
    is_shown = (rows >= MIN_ROWS).tolist()
    arrays = {"residual_edges": edges.tolist(), "residual_counts": counts.sum(0).tolist()}
    for name, values in by_cell.items():
        pairs = zip(values.tolist(), is_shown, strict=True)
        arrays[name] = [value if shown else None for value, shown in pairs]
    return arrays
