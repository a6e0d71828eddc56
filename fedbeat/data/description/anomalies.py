"""Warnings about a table's values that do not fit the description which all clients share."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from fedbeat.data.description.description import Description
from fedbeat.data.description.quantiles import Histogram, count_in_bins
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.population import Population
from fedbeat.data.schema import Schema
from fedbeat.data.source import Source
from fedbeat.listing import format_list
from fedbeat.notices import Minor, Serious

log = logging.getLogger(__name__)

# Distances of a client's median from the centre, in spreads. The first gets a warning. Beyond the
# second, the column must be in another unit.
FAR_DISTANCE, OTHER_UNIT_DISTANCE = 5, 30
MIN_VALUES, SAMPLED_ROWS = 10, 10_000


@dataclass(frozen=True)
class Anomaly:
    """A column that differs at one client from the other clients'. The text holds no value."""

    client: str
    text: str
    spoils_predictions: bool = False


def log_anomalies(population: Population, description: Description) -> list[Anomaly]:
    """Warn of odd clients, of outliers with their lines, and of test values that are new."""
    oddities = list(find_client_anomalies(population, description))
    for oddity in oddities:
        log.warning(Serious(oddity.text) if oddity.spoils_predictions else oddity.text)
    _announce_small_counts(population.source, description)
    unreliable = {oddity.client for oddity in oddities if oddity.spoils_predictions}
    reliable = (client for name, client in population.clients.items() if name not in unreliable)
    rows = [part.rows.numpy() for client in reliable for part in vars(client).values()]
    if rows:
        announce_far_values(population.source, description, np.sort(np.concatenate(rows)))
    if (test := population.test_source) is not None:
        announce_new_values(test, description)
    return oddities


def find_client_anomalies(population: Population, description: Description) -> Iterator[Anomaly]:
    """Yield the columns that are empty or far off at a client. Each client can do so alone."""
    records = population.source.records
    if records is None or len(description.sizes) < 2:
        return
    for client, holdings in population.clients.items():
        rows = holdings.train.rows.numpy()
        for column, centre, spread in description.scales if len(rows) >= MIN_VALUES else ():
            if population.rules.mappings.of(client).accepts(column.name):
                continue
            known = _sample_known(records.column(column.name)[1], rows)
            subject = f"The column '{column.name}'"
            if not len(known) and (column.span or column.categories):
                yield Anomaly(client, f"{subject} is empty at client {client}.")
            elif column.span:
                distance = _distance_in_spreads(known, centre, spread)
                if not distance > FAR_DISTANCE:
                    continue
                text = f"{subject} at client {client} is far from the others'."
                text += " Is it in another unit?"
                is_other_unit = distance > OTHER_UNIT_DISTANCE and column.type != "date"
                yield Anomaly(client, text, is_other_unit)


def _sample_known(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows' values without gaps, or enough of them for a median and a spread."""
    sample = values[rows[:: len(rows) // SAMPLED_ROWS + 1]]
    sample = values[rows] if np.isnan(sample).mean() > 0.9 else sample
    return sample[~np.isnan(sample)]


def announce_new_values(source: Source, schema: Schema) -> None:
    """Warn of unseen categories, missing columns and outliers in test data or new rows."""
    present = {column.name: column for column in (source.records.columns if source.records else ())}
    for column in schema.columns if present else ():
        names = np.array(present[column.name].categories or (), object)
        new = names[np.isnan(column.positions(names.tolist()))]
        if len(new):
            shown = format_list(new, repr)
            log.warning(
                "In the column '%s', these are new or were rare, and count as %s: %s.",
                column.name, _fallback_name(column), shown,
            )  # fmt: skip
    missing = [column.name for column in schema.beside_text if column.name not in present]
    if missing and source.is_table:
        log.warning("%s lacks the columns %s, which count as gaps.", source.name, missing)
    announce_far_values(source, schema, np.arange(len(source)))


def announce_far_values(source: Source, schema: Schema, rows: np.ndarray) -> None:
    """Warn of values in these rows that lie far outside their column's range in training."""
    for column, _, spread in schema.scales:
        if column.span and source.records is not None:
            values, (low, high) = source.records.column(column.name)[1], column.span
            margin = max(high - low, 2 * spread)
            outliers = rows[((values < low - margin) | (values > high + margin))[rows]]
            if len(outliers):
                cells = format_list(outliers, partial(_locate_value, source, column, values))
                log.warning(
                    "The column '%s' has values far outside its usual range, about %s to %s: %s.",
                    column.name, *_format_span(column), cells,
                )  # fmt: skip


def _locate_value(source: Source, column: Column, values: np.ndarray, row: int) -> str:
    return f"{column.format_value(values[row])} in {source.where(row)}"


def _announce_small_counts(source: Source, description: Description) -> None:
    """Say what the small-count rule has kept out of the model, without naming a value."""
    if description.withheld:
        log.warning(
            "These columns are no features, since each would single out fewer than %d rows or "
            "groups: %s.", MIN_COUNT, format_list(description.withheld),
        )  # fmt: skip
    pooled = []
    for column in description.columns if source.records else ():
        names = cast(Records, source.records).column(column.name)[0].categories or ()
        if rare := np.isnan(column.positions(names)).sum():
            pooled.append(f"{rare:,} in '{column.name}', as {_fallback_name(column)}")
    if pooled:
        log.warning(
            Minor(
                "Categories that fewer than %d training rows or groups hold stay private, and "
                "count as something else: %s."
            ),
            MIN_COUNT,
            "; ".join(pooled),
        )


def _fallback_name(column: Column) -> str:
    return "gaps" if column.fallback is None else repr(column.fallback)


def _format_span(column: Column) -> list[str]:
    needs_all_digits = column.origin or column.type in ("date", "time")
    ends = (round(end) if needs_all_digits else float(f"{end:.3g}") for end in column.span or ())
    return [column.format_value(end) for end in ends]


def _distance_in_spreads(values: np.ndarray, centre: float, spread: float) -> float:
    """Return how far a client's values are from the centre, in spreads.

    If half of all rows are in another unit, the spreads differ too, and their ratio counts.
    """
    counts = count_in_bins(values, centre)
    if len(counts) < MIN_VALUES:
        return abs(float(np.median(values)) - centre) / spread * (len(values) >= MIN_VALUES)
    histogram = Histogram.of(counts, centre)
    ratio = max(histogram.spread / spread, spread / histogram.spread)
    return max(abs(histogram.median - centre) / spread, ratio * (ratio > OTHER_UNIT_DISTANCE))
