"""Partial dependence: the mean prediction when one column is set to each value of a grid."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.inputs.tabular import HASHED, Column, Records
from fedbeat.data.population import Population
from fedbeat.errors import UserError
from fedbeat.inference.explaining.importance import rank_columns
from fedbeat.inference.explaining.probe import (
    Probe,
    column_slots,
    explained_predictions,
    spelt_name,
)
from fedbeat.inference.explaining.unseen_rows import UnseenRows, draw_unseen_rows
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.reports.explanation import Effect, Explanation
from fedbeat.seeding import generator

LEADING_COLUMNS, MAX_CURVES, MAX_POINTS = 4, 4, 12
TAIL_SHARE = 0.025
MAX_ROWS = 500  # An effect is a mean over about this many rows at most.


def explain_with_effects(model: TrainedModel, population: Population) -> Explanation | None:
    """Return importances and the leading columns' effects, or None without columns or rows."""
    try:
        rows = draw_unseen_rows(model, population)
    except UserError:
        return None
    if rows.unit_count < MIN_COUNT:
        return None
    explanation = rank_columns(model, rows)
    training = population.pooled
    if not isinstance(training.inputs, Records):
        return explanation
    # One row stands for each group, so that the small-count rule counts groups.
    holders = training.rows[np.unique(population.units(training.rows), return_index=True)[1]]
    names = {spelt_name(model.description, c.name): c.name for c in training.inputs.columns}
    sample = _sample_rows(rows, model.run.summary["seed"])
    effects = []
    for found in explanation.importances[:LEADING_COLUMNS]:
        column, values = training.inputs.column(names[found.column])
        grid = choose_grid(column, values[holders.numpy()].astype(float) + column.origin)
        if found.importance > 0 and len(grid) > 1:
            effects.append(_measure_effect(model, sample, column, grid))
    return replace(explanation, effects=effects)


def choose_grid(column: Column, values: np.ndarray) -> np.ndarray:
    """Return values that ten rows hold, or round numbers with ten rows at or beyond either end."""
    values = np.sort(values[~np.isnan(values)])
    distinct, counts = np.unique(values, return_counts=True)
    if column.detail == HASHED:
        return distinct[:0]
    if column.categories or len(distinct) <= MAX_POINTS:
        commonest = np.sort(np.argsort(-counts, kind="stable")[:MAX_POINTS])
        return distinct[commonest[counts[commonest] >= MIN_COUNT]]
    tail = max(MIN_COUNT, int(TAIL_SHARE * len(values)))
    if values[tail - 1] >= values[-tail]:  # Nearly all rows may have one value.
        tail = MIN_COUNT
    low, high = values[tail - 1], values[-tail]
    if low >= high:
        return distinct[:0]
    least_step = max((high - low) / (2 * MAX_POINTS), float((distinct % 1 == 0).all()))
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step


def _sample_rows(rows: UnseenRows, seed: int) -> list[tuple[Probe, Tensor]]:
    """Return each probe with the positions of its part of a random sample of about `MAX_ROWS`."""
    random, share = generator(seed, "effects"), MAX_ROWS / len(rows.labels)
    sample = []
    for probe in rows.probes:
        order = torch.randperm(len(probe.inputs), generator=random)
        sample.append((probe, order[: math.ceil(share * len(order))]))
    return sample


def _measure_effect(
    model: TrainedModel, sample: list[tuple[Probe, Tensor]], column: Column, grid: np.ndarray
) -> Effect:
    schema = model.description
    cells = np.zeros((len(grid), len(schema.columns)))
    cells[:, schema.columns.index(column)] = grid - column.origin
    name = spelt_name(schema, column.name)
    slots = column_slots(schema)[name]
    prepared = schema.prepare(Records(schema.columns, cells).take(torch.arange(len(grid))))
    values = prepared[:, None, slots]
    outputs = torch.cat([probe.outputs_with(slots, values, rows) for probe, rows in sample], 1)
    means: Tensor = torch.stack([model.target.predict(point).double().mean(0) for point in outputs])
    names = explained_predictions(model)
    moved_most = sorted(names, key=lambda index: -float(means[:, index].std()))[:MAX_CURVES]
    return Effect(
        name,
        points=None if column.type in ("category", "yes/no") else grid.tolist(),
        names=[column.format_value(value) for value in grid.tolist()],
        curves={names[index]: means[:, index].tolist() for index in sorted(moved_most)},
    )
