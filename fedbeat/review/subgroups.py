"""The model's results in the subgroups that one column defines."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from fedbeat.data.description.cohort import are_codes, round_quartiles
from fedbeat.data.description.small_counts import MIN_COUNT, count_holders
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import read_labelled
from fedbeat.data.population import Population
from fedbeat.data.readers.layout import GAP_CODES, normalize_name
from fedbeat.data.source import encode
from fedbeat.errors import require
from fedbeat.inference.label_scores import PredictedRows
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.listing import format_list
from fedbeat.notices import capture_warnings
from fedbeat.reports.evaluation import Breakdown
from fedbeat.reports.metric_names import metric_title
from fedbeat.review.cohort import choose_levels, find_levels
from fedbeat.review.intervals import MAIN_METRICS, interval_cells
from fedbeat.targets.ranking import positive_class

MAX_SUBGROUPS = 20


def score_subgroups(
    model: TrainedModel,
    population: Population,
    predicted: Mapping[str, PredictedRows],
    data: FederatedData,
    name: str,
) -> Breakdown:
    """Score the rows that the model did not train on, by the column of this name."""
    require(
        not model.description.has_epsilon,
        "--subgroup cannot apply under ε: every row trained the model, and the figures would be "
        "outside the budget. Score a file of the subgroup's other rows with `fedbeat test`.",
    )
    column, values = read_column(population, data, name, model.run.data.get("site"))
    parts = []
    for scored in predicted.values():
        is_chosen = scored.is_unseen & (not scored.is_outvoted)
        parts.append([part[is_chosen] for part in (scored.rows, scored.logits, scored.labels)])
    rows, outputs, labels = map(torch.cat, zip(*parts, strict=True))
    require(
        len(rows), "--subgroup needs rows that the model did not train on. Fit with --data.holdout."
    )
    groups, values = population.groups_of(rows), values[rows.numpy()]
    if column.categories is None and not are_codes(np.unique(values[~np.isnan(values)])):
        column, values = cut_at_quartiles(column, values, groups)
    levels = choose_levels(column, values, groups, MAX_SUBGROUPS)
    require(
        len(levels) > 1,
        f"--subgroup {column.name} does not divide the {len(rows):,} rows that the model did not "
        f"train on into groups of {MIN_COUNT} or more. Choose another column.",
    )
    if column.categories:  # This keeps a number's bands in their order.
        levels[:-1] = sorted(levels[:-1], key=column.categories.index)
    positions = torch.from_numpy(find_levels(column, values, levels))
    names, positive, lines = MAIN_METRICS[model.target.kind], positive_class(model.run.arrays), []
    for at in positions.unique().tolist():
        is_member = positions == at
        chosen = rows[is_member], outputs[is_member], labels[is_member]
        size = int(is_member.sum())
        # At a site, the cohort's total less an exact size could give another site's small count.
        size_text = f"about {round(size, -1):,}" if "site" in model.run.data else f"{size:,}"
        cells = interval_cells(population, model.target, *chosen, positive, names)
        lines.append([levels[at], size_text, *cells])
    note = (
        "Each row is predicted by a model that did not train on it. Brackets hold 95% intervals. "
        "A subgroup under ten is pooled with others, and one with under ten rows of an outcome "
        "has too few to be scored."
    )
    titles = [metric_title(name.removeprefix("test_")) for name in names]
    return Breakdown(note, [column.name, "rows", *titles], lines)


def cut_at_quartiles(
    column: Column, values: np.ndarray, groups: np.ndarray | None
) -> tuple[Column, np.ndarray]:
    """Turn numbers, [N], into bands between rounded quartiles, none of which is small."""
    is_known, cuts = ~np.isnan(values), list[float]()
    for cut in np.unique(round_quartiles(column, values[is_known], None) if is_known.any() else []):
        bands = np.searchsorted([*cuts, cut], values[is_known])
        sizes = count_holders(bands, None if groups is None else groups[is_known])
        if len(sizes) == len(cuts) + 2 and min(sizes.values()) >= MIN_COUNT:
            cuts.append(cut)
    ends = list(map(column.format_value, cuts))
    names = [f"over {low}, up to {high}" for low, high in pairwise(ends)]
    names = [f"up to {ends[0]}", *names, f"over {ends[-1]}"] if ends else ["known"]
    return Column(column.name, names), np.where(is_known, np.searchsorted(cuts, values), np.nan)


def read_column(
    population: Population, data: FederatedData, name: str, site: str | None
) -> tuple[Column, np.ndarray]:
    """Return any column of the data, with its number or its category's code in each row."""
    source, name = population.source, normalize_name(name)
    features = [column.name for column in source.records.columns] if source.records else []
    if source.records and name in features:
        column, values = source.records.column(name)
        return column, values + column.origin
    if name in source.roles and name not in source.fields:
        layout = population.rules.layout_for(data)
        with capture_warnings():
            source = read_labelled(data, replace(layout, fields=[*layout.fields, name]), site)
    known = list(dict.fromkeys([*features, *source.roles, *source.fields]))
    require(
        name in source.fields,
        f"--subgroup names '{name}', which is no column of the data. It has: "
        f"{format_list(known) or 'no columns'}.",
    )
    codes, cells = encode(source.fields[name])
    if name not in ("client", normalize_name(data.client_column)):
        with suppress(ValueError):
            texts = (
                "nan" if cell.lower() in GAP_CODES else cell.replace(",", ".") for cell in cells
            )
            numbers = np.array(list(map(float, texts)))
            return Column(name), np.where(np.isfinite(numbers), numbers, np.nan)[codes]
    values = np.array([at if cell else np.nan for at, cell in enumerate(cells)], float)
    return Column(name, cells), values[codes]
