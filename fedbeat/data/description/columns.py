"""Choosing a table's features, categories and scaling from the clients' summed counts."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import MAX_PASSES, Histogram
from fedbeat.data.description.questions import most_common
from fedbeat.data.description.small_counts import MIN_COUNT, Ask, is_small
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.study.column_names import common_columns, missing_columns
from fedbeat.data.study.mapping import Mappings
from fedbeat.data.study.mismatches import Mismatch, MismatchError
from fedbeat.errors import UserError
from fedbeat.settings import plain

# A column whose centre is so many spreads from zero would lose its detail in float32.
FAR_FROM_ZERO = 1000
# In place of a column's type: at some client, it identifies a person or gives the label away.
LEFT_OUT = ["left out", None]


@dataclass(frozen=True)
class ScaledColumn:
    """A feature, with the centre and the spread of each of its slots."""

    column: Column
    centre: float = 0.0
    spread: float = 1.0


class PartlyYesOrNo(UserError):
    """Columns that hold yes and no at some clients, and other categories at others."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"Only some clients have nothing but yes and no in the columns {names}. List those in "
            "--data.categorical or --data.ignore."
        )
        self.names = names


def table_fields(features: Sequence[ScaledColumn]) -> dict[str, Any]:
    """Return the schema's `shape`, `columns`, `mean` and `deviation` for these features."""
    slots = [feature for feature in features for _ in range(feature.column.width)]
    num_gap_flags = sum(feature.column.has_gaps for feature in features)
    return {
        "shape": [len(slots) + num_gap_flags],
        "columns": plain([feature.column for feature in features]),
        "mean": [slot.centre for slot in slots],
        "deviation": [slot.spread for slot in slots],
    }


def column_types(records: Records, rows: np.ndarray) -> dict[str, Any]:
    """Return each column's type and detail, or None if these rows have only gaps in it."""
    return {
        column.name: None if _is_empty(values, rows) else [column.type, column.detail]
        for column, values in zip(records.columns, records.values.T, strict=True)
    }


def _is_empty(values: np.ndarray, rows: np.ndarray) -> bool:
    return all(np.isnan(values[searched]).all() for searched in (rows[:100], rows))


def merge_column_types(types: Mapping[str, Mapping[str, Any]]) -> list[Column]:
    """Return the features, as yet without categories, from each client's types by column.

    They are in the first client's order. What any client leaves out is no feature.
    """
    left_out = {
        name for by_name in types.values() for name, kind in by_name.items() if kind == LEFT_OUT
    }
    names_by_client = {
        client: [name for name in by_name if name not in left_out]
        for client, by_name in types.items()
    }
    wanted = common_columns(list(names_by_client.values()))
    mismatches = [
        mismatch
        for client, names in names_by_client.items()
        for mismatch in missing_columns(
            client, f"Among its features, client {client}", names, wanted
        )
    ]
    typed = {name: _columns_by_client(name, types) for name in wanted}
    mixed = [
        name
        for name, by_client in typed.items()
        if {column.type for column in by_client.values()} == {"yes/no", "category"}
    ]
    mismatches += [
        found for name in wanted if name not in mixed for found in _other_types(typed[name])
    ]
    if mismatches:
        raise MismatchError(mismatches, Mappings(), is_one_site=True)
    if mixed:
        raise PartlyYesOrNo(mixed)
    return [_merge_types(name, typed[name]) for name in next(iter(names_by_client.values()))]


def with_common_categories(columns: Sequence[Column], ask: Ask, hides_rare: bool) -> list[Column]:
    """Keep the categories that ten rows hold, and drop a column that has no such category.

    All other rows of a column share a pool. If that is small too, its rows count as the commonest
    category: sums of the columns' products would otherwise give those rows back. Without
    `hides_rare`, one row is enough for a category or a pool.
    """
    names = [column.name for column in columns if column.categories is not None]
    if not names:
        return list(columns)
    salt, min_count = secrets.token_hex(16), MIN_COUNT if hides_rare else 1
    by_hash = ask({"task": "count_categories", "columns": names, "salt": salt})
    hashes = {
        name: sorted(key for key, count in by_hash.get(name, {}).items() if count >= min_count)
        for name in names
    }
    by_name = ask({"task": "name_categories", "hashes": hashes, "salt": salt})
    categories = {name: list(most_common(by_name[name])) for name in names if hashes[name]}
    pooled = ask({"task": "count_unlisted", "categories": categories})
    small_pools = {name for name in categories if hides_rare and is_small(pooled[name])}
    categorical = {
        name: Column(name, sorted(common), fallback=common[0] if name in small_pools else None)
        for name, common in categories.items()
    }
    kept = (column for column in columns if column.categories is None or column.name in categorical)
    return [categorical.get(column.name, column) for column in kept]


def fit_scaling(columns: Sequence[Column], ask: Ask, hides_rare: bool) -> list[ScaledColumn]:
    """Give each numeric column a centre and a spread.

    With `hides_rare`, drop those that single out a few rows.
    """
    origins = {column.name: 0.0 for column in columns if column.categories is None}
    histograms: dict[str, Histogram] = {}
    for _ in range(MAX_PASSES):
        if origins:
            counts = ask({"task": "count_numbers", "origins": origins})
            histograms |= {name: Histogram.of(counts[name], origins[name]) for name in origins}
            coarse = (name for name in origins if histograms[name].is_coarse)
            origins = {name: histograms[name].median for name in coarse}
    revealing = _find_revealing(histograms, ask) if hides_rare else set()
    kept = (column for column in columns if column.name not in revealing)
    return [_scale_column(column, histograms.get(column.name)) for column in kept]


def _find_revealing(histograms: Mapping[str, Histogram], ask: Ask) -> set[str]:
    """Return the columns of numbers that single out a few rows or groups."""
    usual = {
        name: [histogram.origin, histogram.usual_value]
        for name, histogram in histograms.items()
        if histogram.usual_value is not None
    }
    holders = ask({"task": "count_unusual", "usual": usual}) if usual else {}
    return {name for name in usual if histograms[name].singles_out_rows(**holders[name])}


def _scale_column(column: Column, histogram: Histogram | None) -> ScaledColumn:
    if histogram is None or histogram.is_empty:
        return ScaledColumn(column)
    median, spread = histogram.median, histogram.spread
    origin = median if abs(median) > FAR_FROM_ZERO * spread else 0.0
    has_gaps = histogram.gaps >= MIN_COUNT  # The flag of a few gaps would single their rows out.
    column = replace(column, origin=origin, span=histogram.span, has_gaps=has_gaps)
    return ScaledColumn(column, median - origin, spread)


def _columns_by_client(name: str, types: Mapping[str, Mapping[str, Any]]) -> dict[str, Column]:
    """Return a column as each client has read it. A client with only gaps has no say."""
    kinds = {client: by_name[name] for client, by_name in types.items() if by_name.get(name)}
    return {
        client: Column(name, ()) if kind == "category" else Column(name, None, kind, detail)
        for client, (kind, detail) in kinds.items()
    }


def _most_specific(by_client: Mapping[str, Column]) -> str:
    """Return the client whose type says the most and, among such, is the commonest."""
    counts = Counter(map(_type_name, by_client.values()))

    def rank(client: str) -> tuple[bool, bool, int]:
        column = by_client[client]
        return column.type != "number", bool(column.detail), counts[_type_name(column)]

    return max(by_client, key=rank)


def _other_types(by_client: Mapping[str, Column]) -> Iterator[Mismatch]:
    reference = _most_specific(by_client) if by_client else ""
    for client, column in by_client.items():
        if not column.is_like(usual := by_client[reference]):
            key = "scale" if column.type == usual.type else "values` or `gaps"
            finding = (
                f"Clients {client} and {reference} disagree on the column '{column.name}': one has "
                f"the type {_type_name(column)}, and the other {_type_name(usual)}. Give it "
                f"`{key}` in a mapping, or list it in --data.categorical or --data.ignore."
            )
            yield Mismatch(client, column.name, finding)


def _merge_types(name: str, by_client: Mapping[str, Column]) -> Column:
    if not by_client:
        return Column(name)
    column = by_client[_most_specific(by_client)]
    orders = (other.detail for other in by_client.values())
    return replace(column, detail=Column.merge_details(orders)) if column.type == "date" else column


def _type_name(column: Column) -> str:
    return f"amount in {column.detail}" if column.type == "amount" else column.type
