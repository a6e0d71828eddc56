"""What a client tells of a table's columns, and the features that all agree on from that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from fedbeat.data.description.agreed import pooled_moments
from fedbeat.data.description.quantiles import MOST_COUNTINGS, Histogram, counted
from fedbeat.data.inputs.tabular import MOST_CATEGORIES, Column, Records
from fedbeat.errors import require

# Has all clients count some columns again, each from an origin, and gives the summed counts.
Recount = Callable[[Mapping[str, float]], Mapping[str, Mapping[str, int]]]

# A column whose centre is so many spreads from zero would lose its detail in float32.
FAR_FROM_ZERO = 1000


@dataclass(frozen=True)
class Scaled:
    """A feature, with the centre and the spread of each of its slots."""

    column: Column
    centre: float = 0.0
    spread: float = 1.0


def describe_columns(records: Records, rows: np.ndarray, edition: int) -> dict[str, Any]:
    """By column, its type, and the count of each category or of each bin of its numbers."""
    types, counts, moments = {}, {}, {}
    for column, values in zip(records.columns, records.values.T, strict=True):
        known = (own := values[rows])[~np.isnan(own)]
        types[column.name] = [column.type, column.detail] if len(known) or edition == 1 else None
        if column.categories is not None:
            found = enumerate(np.bincount(known.astype(int)).tolist())
            counts[column.name] = _commonest({column.categories[c]: n for c, n in found if n})
        elif edition == 1:
            mean, variance = (known.mean(), known.var()) if len(known) else (0, 0)
            moments[column.name] = [len(known), [float(mean)], [float(variance)]]
        else:
            counts[column.name] = counted(known)
    return {"types": types, "counts": counts, "moments": moments}


def recount_columns(
    records: Records, rows: np.ndarray, origins: Mapping[str, float]
) -> dict[str, dict[str, int]]:
    return {name: counted(records.column(name)[1][rows], each) for name, each in origins.items()}


def agreed_columns(
    types: Mapping[str, Mapping[str, Any]], counts: Mapping[str, Mapping[str, int]]
) -> list[Column]:
    """The features, in the first client's order, from each one's types and the summed counts."""
    reference, first = next(iter(types.items()))
    for client, own in types.items():
        require(
            own.keys() == first.keys(),
            f"Only one of the clients {client} and {reference} has the columns "
            f"{sorted(own.keys() ^ first.keys())} as features. List them all in --data.features.",
        )
    return [_agreed(name, types, counts.get(name, {})) for name in first]


def scaled_by_quantiles(
    columns: Sequence[Column], counts: Mapping[str, Mapping[str, int]], size: int, recount: Recount
) -> list[Scaled]:
    """`size` is the number of rows that the counts are of."""
    numbers = [each.name for each in columns if each.categories is None and counts[each.name]]
    histograms = {name: Histogram.of(counts[name]) for name in numbers}
    for _ in range(MOST_COUNTINGS - 1):
        if origins := {name: own.median for name, own in histograms.items() if own.is_coarse}:
            finer = recount(origins)
            histograms |= {name: Histogram.of(finer[name], origins[name]) for name in origins}

    def scaled(column: Column, own: Histogram) -> Scaled:
        origin = own.median if abs(own.median) > FAR_FROM_ZERO * own.spread else 0.0
        column = replace(
            column, origin=origin, span=own.span, has_gaps=int(own.counts.sum()) < size
        )
        return Scaled(column, own.median - origin, own.spread)

    return [scaled(c, histograms[c.name]) if c.name in histograms else Scaled(c) for c in columns]


def scaled_by_moments(
    columns: Sequence[Column], tables: Sequence[Mapping[str, Any]]
) -> list[Scaled]:
    """As in edition 1, from each client's count, mean and variance."""

    def scaled(column: Column) -> Scaled:
        (mean,), (variance,) = pooled_moments([table[column.name] for table in tables])
        return Scaled(column, mean, sqrt(variance) if variance > 1e-20 else 1.0)

    return [scaled(each) if each.categories is None else Scaled(each) for each in columns]


def _agreed(name: str, types: Mapping[str, Mapping[str, Any]], counts: Mapping[str, int]) -> Column:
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
    return column if column.categories is None else Column(name, sorted(_commonest(counts)))


def _named(column: Column) -> str:
    return column.type + f" in {column.detail}" * (column.type == "amount")


def _commonest(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda each: (-each[1], each[0]))[:MOST_CATEGORIES])
