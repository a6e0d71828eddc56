"""Permutation importance: how much the loss rises when a column is shuffled among unseen rows."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from fedbeat.data.options import FederatedData, Place
from fedbeat.data.pipeline import load_test
from fedbeat.data.population import Population
from fedbeat.data.trained_rows import find_trained_rows, load_trained_rows
from fedbeat.errors import require
from fedbeat.inference.explaining.probe import column_slots
from fedbeat.inference.explaining.unseen_rows import REMEDY, UnseenRows, draw_unseen_rows
from fedbeat.inference.run_data import is_unchanged, load_run_data, stored_data_options
from fedbeat.inference.serving import announce_model, load_serving_target
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import capture_warnings
from fedbeat.reports.explanation import Explanation, Importance
from fedbeat.runs.run import Run
from fedbeat.seeding import generator

log = logging.getLogger(__name__)

FEW_UNITS = 30


def explain(
    run: Run | str | Path,
    data: FederatedData | Place | None = None,
    test: Place | None = None,
    client: str | None = None,
) -> Explanation:
    """Rank the columns by how much the loss rises when each is shuffled among unseen rows.

    Args:
        run: A run or its folder. Its held-out rows and its test rows are used.
        data: The run's data, if it has moved or was a Python object.
        test: Labelled rows that the model has not seen, to use in place of those.
        client: Whose model to explain, as in `Predictor`. The other clients' rows are left out.
    """
    model = TrainedModel.of(run)
    column_slots(model.description)  # Texts and images are refused before they are read.
    if client is not None or test is not None:
        model.owner(client)  # So is a client that is unknown, or that is needed and not given.
    announce_model(model, client)
    if test is not None or model.run.data["role"] == "coordinator":
        population = _load_test_rows(model, test)
    else:
        with capture_warnings():  # `fit` has shown them.
            population = load_run_data(model, data)
        require(
            is_unchanged(model, population),
            f"The data has changed since the run, so its held-out rows are not known. {REMEDY}",
        )
    rows = draw_unseen_rows(model, population, client)
    if rows.unit_count < FEW_UNITS:
        log.warning("%d rows or groups are too few to rely on. %s", rows.unit_count, REMEDY)
    return rank_columns(model, rows, client)


def _load_test_rows(model: TrainedModel, test: Place | None) -> Population:
    """Load these rows, or else the run's test data, without those that are known from training."""
    options = stored_data_options(model.run, None)
    options = options if test is None else replace(options, test=test, test_samples=None)
    require(options.test is not None, f"A coordinator has no rows. Use a site's folder. {REMEDY}")
    seed, schema = model.run.summary["seed"], model.description
    population = load_test(options, schema, seed, torch.device("cpu"))
    if not population.test or (hashes := load_trained_rows(model.run)) is None:
        return population
    is_seen = torch.from_numpy(find_trained_rows(population, hashes, schema))[population.test.rows]
    if is_seen.any():
        log.warning("%d rows are left out, since the model has trained on them.", is_seen.sum())
    return replace(population, test=population.test[~is_seen])


def rank_columns(model: TrainedModel, rows: UnseenRows, client: str | None = None) -> Explanation:
    """Return each column's importance. All columns get the same shuffles."""
    count, target = len(rows.labels), load_serving_target(model, client) if client else model.target
    random = generator(model.run.summary["seed"], "shuffles")
    # Each row takes the cell of the next row in a random cycle, so none keeps its own.
    cycles = torch.rand(rows.repeats, count, generator=random).argsort(1)
    donors = torch.empty_like(cycles).scatter_(1, cycles, cycles.roll(1, 1))
    inputs = torch.cat([probe.inputs for probe in rows.probes])
    labels = torch.cat([rows.labels] * rows.repeats)
    outputs = torch.cat([probe.outputs for probe in rows.probes])
    losses = target.losses(outputs.repeat(rows.repeats, 1), labels)
    importances = []
    for name, slots in column_slots(model.description).items():
        cells = inputs[:, slots][donors].split([len(probe.inputs) for probe in rows.probes], 1)
        pairs = zip(rows.probes, cells, strict=True)
        shuffled = torch.cat([probe.outputs_with(slots, values) for probe, values in pairs], 1)
        rises = target.losses(shuffled.flatten(0, 1), labels) - losses
        importances.append(summarize_rises(name, rises.view_as(donors), donors, rows.units))
    importances.sort(key=lambda found: -found.importance)
    return Explanation(importances, rows.name, rows.repeats, rows.are_trained_on)


def summarize_rises(column: str, rises: Tensor, donors: Tensor, units: Tensor) -> Importance:
    """Return the mean rise of the loss, with the error that comes from the sample of rows.

    The mean is a U-statistic: a row enters once as itself and once as a donor, and both count
    towards its influence. The influences are summed within each group.

    Args:
        rises: The rise of each row's loss in each shuffle, [R, N].
        donors: The row whose cell it was given, [R, N].
        units: Each row's group, numbered from 0, [N].
    """
    mean = float(rises.double().mean())
    centred = rises.double() - mean
    influences = centred.scatter_add(1, donors, centred).mean(0)
    by_unit = np.bincount(units, influences)
    variance = float(by_unit.var(ddof=1)) * len(by_unit)
    # Each rise stands in two influences, so its square has been counted twice.
    variance = max(variance - float(centred.square().sum()) / len(rises) ** 2, variance / 2)
    error = variance**0.5 / len(units)
    margin = float(stdtrit(len(by_unit) - 1, 0.975)) * error
    return Importance(column, mean, error, mean - margin, mean + margin)
