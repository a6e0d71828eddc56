"""Summarising the cohort client by client, where the data is."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from fedbeat.data.description import Description, cohort
from fedbeat.data.description.cohort import Variable, are_codes, count_gaps, pool_small
from fedbeat.data.description.small_counts import MIN_COUNT, count_holders
from fedbeat.data.inputs.tabular import EXACT, Column
from fedbeat.data.population import Population
from fedbeat.reports.evaluation import ClientCohort

MAX_CLIENTS_SHOWN = 13


def summarize_cohort(
    population: Population, description: Description, totals: Sequence[Variable] | None
) -> list[ClientCohort]:
    """Return all rows of a simulation and then each client's, or a site's training rows alone.

    Args:
        totals: At a site, the variables over all sites, whose levels apply.
    """
    if totals is None:
        rows = {
            name: torch.cat([part.rows for part in vars(held).values()]).numpy()
            for name, held in population.clients.items()
        }
        by_client = fold_small_clients(rows, population) if len(rows) > 1 else {}
        parts = [("all", np.concatenate(list(rows.values()))), *by_client.items()]
    else:
        parts = [(name, held.train.rows.numpy()) for name, held in population.clients.items()]
    known = {variable.name: variable for variable in totals or ()}
    variables: list[list[Variable]] = [[] for _ in parts]
    for column, values in _columns(population, description):
        like = known.get(column.name)
        for (_, chosen), found in zip(parts, variables, strict=True):
            found.append(summarize(column, values[chosen], _groups(population, chosen), like))
            like = like or found[-1]
    return [
        ClientCohort(name, len(chosen), count_units(population, chosen), found)
        for (name, chosen), found in zip(parts, variables, strict=True)
    ]


def fold_small_clients(
    rows: Mapping[str, np.ndarray], population: Population
) -> dict[str, np.ndarray]:
    """Return the rows of the largest clients by name, and then those of all others together."""
    sizes = {name: count_units(population, rows[name]) for name in rows}
    *shown, _ = pool_small(sizes, 0, MAX_CLIENTS_SHOWN + (len(rows) == MAX_CLIENTS_SHOWN + 1))
    folded = {name: rows[name] for name in shown}
    if others := [rows[name] for name in rows if name not in folded]:
        folded[f"{len(others):,} smaller clients"] = np.concatenate(others)
    return folded


def count_units(population: Population, rows: np.ndarray) -> int:
    """Count these rows' groups, or the rows themselves if they are not grouped."""
    groups = _groups(population, rows)
    return len(rows if groups is None else np.unique(groups))


def summarize(
    column: Column, values: np.ndarray, groups: np.ndarray | None, like: Variable | None = None
) -> Variable:
    """Count a column's values, [N], in the levels of `like`, or else in levels that are not small.

    Args:
        groups: A hash of each row's group, [N], if rows are grouped.
    """
    is_gap = np.isnan(values)
    if like:
        is_number = like.quartiles is not None
    else:
        is_outcome = column.name in (cohort.OUTCOME, cohort.TIME)
        is_number = column.categories is None
        is_number = is_number and (is_outcome or not are_codes(np.unique(values[~is_gap])))
    if is_number:
        by_gap = count_holders(is_gap, groups)
        known, gaps = by_gap.get(False, 0), by_gap.get(True, 0)
        levels = like.counts if like else count_gaps(known, gaps)
        counts = dict(
            zip(levels, [known, gaps] if len(levels) > 1 else [known + gaps], strict=True)
        )
        return Variable(
            column.name, counts, cohort.format_quartiles(column, values[~is_gap], known)
        )
    names = list(like.counts) if like else choose_levels(column, values, groups)
    by_level = count_holders(find_levels(column, values, names), groups)
    return Variable(column.name, {name: by_level.get(at, 0) for at, name in enumerate(names)})


def choose_levels(
    column: Column, values: np.ndarray, groups: np.ndarray | None, limit: int = cohort.MAX_LEVELS
) -> list[str]:
    """Return the names of a column's commonest values, and last a name for all other rows."""
    distinct, positions = np.unique(values, return_inverse=True)
    by_position = count_holders(positions, groups)
    common = [at for at, n in by_position.items() if n >= MIN_COUNT and not np.isnan(distinct[at])]
    rest = count_holders(np.isin(positions, common), groups).get(False, 0)
    counts = {column.format_value(distinct[at]): by_position[at] for at in common}
    return list(pool_small(counts, rest, limit))


def find_levels(column: Column, values: np.ndarray, levels: Sequence[str]) -> np.ndarray:
    """Return each value's position among the levels, [N]. The last level takes any other value."""
    distinct, positions = np.unique(values, return_inverse=True)
    names = [column.format_value(value) for value in distinct[~np.isnan(distinct)]]
    found = np.append(Column("", levels[:-1], detail=EXACT).positions(names), np.nan)
    return np.nan_to_num(found, nan=len(levels) - 1).astype(int)[positions]


def _groups(population: Population, rows: np.ndarray) -> np.ndarray | None:
    return population.groups_of(torch.from_numpy(rows))


def _columns(
    population: Population, description: Description
) -> Iterator[tuple[Column, np.ndarray]]:
    """Yield the outcome and then each feature, with its value for every row of the source."""
    source, labels = population.source, population.checks.labels.numpy()
    if source.target == "classes":
        yield Column(cohort.OUTCOME, description.classes), labels.astype(float)
    elif source.target == "labels":
        has_tag = description.target.encode(source.classes).double().numpy()
        for at, tag in enumerate(description.classes[: cohort.MAX_LEVELS]):
            yield Column(f"{cohort.OUTCOME}: {tag}", type="yes/no"), has_tag[labels, at]
    else:
        values, is_event = (part[labels] for part in source.numbers_and_events)
        if has_events := source.target == "survival":
            yield Column(cohort.EVENT, type="yes/no"), is_event.astype(float)
        yield Column(cohort.TIME if has_events else cohort.OUTCOME, detail=source.unit), values
    for feature in description.columns[: cohort.MAX_COLUMNS]:
        assert source.records is not None
        column, values = source.records.column(feature.name)
        yield column, values + column.origin
