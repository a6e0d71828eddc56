"""What is odd about a table's values, seen beside the description that all clients agreed on."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from fedbeat.data.description.agreed import Description
from fedbeat.data.description.quantiles import Histogram, count_in_bins
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.population import Population
from fedbeat.data.schema import Schema
from fedbeat.data.source import Source, listed

log = logging.getLogger(__name__)

# In spreads of the column: a client's median that is far from the centre, and one beyond belief.
FAR, OTHER_UNIT = 5, 30
VALUES_TO_JUDGE = 10


@dataclass(frozen=True)
class Oddity:
    """A column that is not at one client what it is at the others. The text holds no value."""

    client: str
    text: str
    spoils_predictions: bool = False


def announce_oddities(population: Population, description: Description) -> list[Oddity]:
    """Warn of odd clients, of outliers with their lines, and of test values that are new."""
    oddities = list(client_oddities(population, description))
    for oddity in oddities:
        log.warning("%s", oddity.text)
    _announce_small_counts(population.source, description)
    spoilt = {each.client for each in oddities if each.spoils_predictions}
    sound = (own for name, own in population.clients.items() if name not in spoilt)
    rows = [part.rows.numpy() for own in sound for part in vars(own).values()]
    if rows:
        announce_far_values(population.source, description, np.sort(np.concatenate(rows)))
    if (test := population.test_source) is not None:
        announce_new_values(test, description)
    return oddities


def client_oddities(population: Population, description: Description) -> Iterator[Oddity]:
    """Each client finds these on its own side."""
    records = population.source.records
    if records is None or len(description.sizes) < 2:
        return
    for client, holdings in population.clients.items():
        rows = holdings.train.rows.numpy()
        for column, centre, spread in description.scales if len(rows) >= VALUES_TO_JUDGE else ():
            values = records.column(column.name)[1][rows]
            known, about = values[~np.isnan(values)], f"The column '{column.name}'"
            if not len(known) and (column.span or column.categories):
                yield Oddity(client, f"{about} is empty at client {client}.")
            elif column.span and (distance := _distance(known, centre, spread)) > FAR:
                text = f"{about} at client {client} is far from the others'. Is it in another unit?"
                yield Oddity(client, text, distance > OTHER_UNIT and column.type != "date")


def announce_new_values(source: Source, schema: Schema) -> None:
    """For test data and new rows: categories that training never saw, and values far outside."""
    present = {each.name: each for each in (source.records.columns if source.records else ())}
    for column in schema.columns if present else ():
        names = np.array(present[column.name].categories or (), object)
        if len(new := names[np.isnan(column.positions(names.tolist()))]):
            shown = listed(map(repr, new), len(new))
            log.warning(
                "In the column '%s', these are new or were rare, and count as %s: %s.",
                column.name, _stand_in(column), shown,
            )  # fmt: skip
    missing = [each.name for each in schema.beside_text if each.name not in present]
    if missing and source.is_table:
        log.warning("%s lacks the columns %s, which count as gaps.", source.name, missing)
    announce_far_values(source, schema, np.arange(len(source)))


def announce_far_values(source: Source, schema: Schema, rows: np.ndarray) -> None:
    for column, _, spread in schema.scales:
        if column.span and source.records is not None:
            values, (low, high) = source.records.column(column.name)[1], column.span
            margin = max(high - low, 2 * spread)
            far = rows[((values < low - margin) | (values > high + margin))[rows]]
            if len(far):
                cells = (f"{column.written(values[row])} in {source.where(row)}" for row in far)
                log.warning(
                    "The column '%s' has values far outside its usual range, about %s to %s: %s.",
                    column.name, *_rounded(column), listed(cells, len(far)),
                )  # fmt: skip


def _announce_small_counts(source: Source, description: Description) -> None:
    """Say what the small-count rule has kept out of the model, without naming a value."""
    if description.withheld:
        log.warning(
            "These columns are no features, since each would single out fewer than %d rows or "
            "groups: %s.", MIN_COUNT, listed(description.withheld, len(description.withheld)),
        )  # fmt: skip
    pooled = []
    for column in description.columns if source.records else ():
        names = cast(Records, source.records).column(column.name)[0].categories or ()
        if rare := np.isnan(column.positions(names)).sum():
            pooled.append(f"{rare:,} in '{column.name}', as {_stand_in(column)}")
    if pooled:
        log.warning(
            "Categories that fewer than %d training rows or groups hold stay private, and count "
            "as something else: %s.", MIN_COUNT, "; ".join(pooled),
        )  # fmt: skip


def _stand_in(column: Column) -> str:
    return "gaps" if column.fallback is None else repr(column.fallback)


def _rounded(column: Column) -> list[str]:
    is_exact = column.origin or column.type in ("date", "time")
    return [column.written(round(v) if is_exact else float(f"{v:.3g}")) for v in column.span or ()]


def _distance(known: np.ndarray, centre: float, spread: float) -> float:
    """In spreads. Where half of all rows are in another unit, the spreads themselves differ."""
    counts = count_in_bins(known, centre)
    if len(counts) < VALUES_TO_JUDGE:
        return abs(float(np.median(known)) - centre) / spread * (len(known) >= VALUES_TO_JUDGE)
    own = Histogram.of(counts, centre)
    ratio = max(own.spread / spread, spread / own.spread)
    return max(abs(own.median - centre) / spread, ratio * (ratio > OTHER_UNIT))
