"""What a client tells of a table's columns, and the features that all agree on from that."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import MOST_COUNTINGS, Histogram
from fedbeat.data.description.questions import commonest
from fedbeat.data.description.small_counts import MIN_COUNT, Ask, is_small
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.errors import require

# A column whose centre is so many spreads from zero would lose its detail in float32.
FAR_FROM_ZERO = 1000
# In place of a column's type: a client has found that the column identifies a person.
PERSON = ["person", None]


@dataclass(frozen=True)
class Scaled:
    """A feature, with the centre and the spread of each of its slots."""

    column: Column
    centre: float = 0.0
    spread: float = 1.0


def column_types(records: Records, rows: np.ndarray) -> dict[str, Any]:
    """Return each column's type and detail, or None if these rows have only gaps in it."""
    return {
        column.name: None if np.isnan(values[rows]).all() else [column.type, column.detail]
        for column, values in zip(records.columns, records.values.T, strict=True)
    }


def agreed_columns(types: Mapping[str, Mapping[str, Any]]) -> list[Column]:
    """Return the features, as yet without categories, from each client's types by column.

    They are in the first client's order. What identifies a person at any client is no feature.
    """
    personal = {name for own in types.values() for name, kind in own.items() if kind == PERSON}
    reference, first = next(iter(types.items()))
    for client, own in types.items():
        unshared = (own.keys() ^ first.keys()) - personal
        require(
            not unshared,
            f"Only one of the clients {client} and {reference} has the columns "
            f"{sorted(unshared)} as features. List them all in --data.features.",
        )
    return [_agreed(name, types) for name in first if name not in personal]


def with_common_categories(columns: Sequence[Column], ask: Ask) -> list[Column]:
    """Give each column of categories those that ten rows hold. One that has none is left out.

    All other rows of a column share a pool. If that is small too, its rows count as the commonest
    category: sums of the columns' products would otherwise give those rows back.
    """
    names = [column.name for column in columns if column.categories is not None]
    if not names:
        return list(columns)
    salt = secrets.token_hex(16)
    by_hash = ask({"task": "count_categories", "columns": names, "salt": salt})
    hashes = {
        name: sorted(key for key, count in by_hash.get(name, {}).items() if count >= MIN_COUNT)
        for name in names
    }
    by_name = ask({"task": "name_categories", "hashes": hashes, "salt": salt})
    categories = {name: list(commonest(by_name[name])) for name in names if hashes[name]}
    pooled = ask({"task": "count_unlisted", "categories": categories})
    agreed = {
        name: Column(name, sorted(listed), fallback=listed[0] if is_small(pooled[name]) else None)
        for name, listed in categories.items()
    }
    kept = (column for column in columns if column.categories is None or column.name in agreed)
    return [agreed.get(column.name, column) for column in kept]


def scaled_by_quantiles(columns: Sequence[Column], ask: Ask) -> list[Scaled]:
    """Give each number its centre and spread. One that singles out a few rows is left out."""
    origins = {column.name: 0.0 for column in columns if column.categories is None}
    histograms: dict[str, Histogram] = {}
    for _ in range(MOST_COUNTINGS):
        if origins:
            counts = ask({"task": "count_numbers", "origins": origins})
            histograms |= {name: Histogram.of(counts[name], origins[name]) for name in origins}
            coarse = (name for name in origins if histograms[name].is_coarse)
            origins = {name: histograms[name].median for name in coarse}
    revealing = _find_revealing(histograms, ask)
    kept = (column for column in columns if column.name not in revealing)
    return [_scaled(column, histograms.get(column.name)) for column in kept]


def _find_revealing(histograms: Mapping[str, Histogram], ask: Ask) -> set[str]:
    """Return the columns of numbers that single out a few rows or groups."""
    usual = {
        name: [histogram.origin, histogram.usual_value]
        for name, histogram in histograms.items()
        if histogram.usual_value is not None
    }
    holders = ask({"task": "count_unusual", "usual": usual}) if usual else {}
    return {name for name in usual if histograms[name].singles_out_rows(**holders[name])}


def _scaled(column: Column, histogram: Histogram | None) -> Scaled:
    if histogram is None or histogram.is_empty:
        return Scaled(column)
    median, spread = histogram.median, histogram.spread
    origin = median if abs(median) > FAR_FROM_ZERO * spread else 0.0
    has_gaps = histogram.gaps >= MIN_COUNT  # The flag of a few gaps would single their rows out.
    column = replace(column, origin=origin, span=histogram.span, has_gaps=has_gaps)
    return Scaled(column, median - origin, spread)


def _agreed(name: str, types: Mapping[str, Mapping[str, Any]]) -> Column:
    """A client that has only gaps in the column has no say."""
    holders = {tuple(own[name]): client for client, own in types.items() if own[name]}
    seen = {
        client: Column(name, ()) if kind == "category" else Column(name, None, kind, detail)
        for (kind, detail), client in holders.items()
    }
    if not seen:
        return Column(name)
    reference, column = max(
        seen.items(), key=lambda each: (each[1].type != "number", bool(each[1].detail))
    )
    for client, own in seen.items():
        require(
            own.is_like(column),
            f"Clients {client} and {reference} disagree on the column '{name}': one has the type "
            f"{_named(own)}, and the other {_named(column)}. Correct it, or list it in "
            "--data.categorical or --data.ignore.",
        )
    return column


def _named(column: Column) -> str:
    return column.type + f" in {column.detail}" * (column.type == "amount")
