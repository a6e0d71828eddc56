"""Drafting a study's schema from loaded data, with nothing that only a few rows hold."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import yaml

from fedbeat.data.auxiliary_sets import read_part
from fedbeat.data.description.quantiles import Histogram, count_in_bins
from fedbeat.data.description.questions import most_common
from fedbeat.data.description.small_counts import MIN_COUNT, count_holders
from fedbeat.data.inputs.tabular import Column, Records
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.tables.missing_codes import find_missing_codes, find_missing_labels
from fedbeat.data.readers.tables.roles import SET_ASIDE
from fedbeat.data.source import Source, natural_order
from fedbeat.data.study.checking import split_by_client
from fedbeat.data.study.conformity import differences_from_schema
from fedbeat.data.study.declared import DeclaredColumn, StudySchema
from fedbeat.data.study.document import in_double_quotes
from fedbeat.data.study.schema_file import DATE_FORMATS, ROLES, TYPES

HEADER = f"""\
# A study's schema, inferred from data. Correct it, and give it as --data.schema.
# Every site gets to see it. For a run under differential privacy, first make sure that all of it
# may be known, and then add the line `public: true`.
#
#   role        {", ".join(ROLES)}
#   type        {", ".join(TYPES)}
#   unit        of a number, such as mg/dl
#   format      of a date: {" or ".join(DATE_FORMATS)}
#   range       the least and the greatest value. Those below are rounded outwards.
#   categories  those below are held by at least {MIN_COUNT} rows or groups
#   gaps        codes for a missing value, such as [-9, unknown]
#
# A column without a role is a feature. One that is not listed is not used.

"""


@dataclass(frozen=True)
class Draft:
    """An inferred schema, with a comment for each column that needs a person's attention."""

    schema: StudySchema
    comments: Mapping[str, str]

    def as_yaml(self) -> str:
        """Return the file's text, with one line for each column."""
        content = self.schema.as_written()
        columns = content.pop("columns", {})
        lines = [f"{key}: {_in_one_line(value)}" for key, value in content.items()]
        lines += ["columns:"] if columns else []
        for name, entry in columns.items():
            comment = (
                f"  # {' '.join(self.comments[name].split())}" if name in self.comments else ""
            )
            lines.append(f"  {_in_one_line(name)}: {_in_one_line(entry)}{comment}")
        return HEADER + "\n".join(lines) + "\n"


def draft_schema(data: FederatedData, population: Population) -> Draft:
    """Return the schema under which the data is read as it was for this population."""
    source, declared = population.source, data.study.columns
    columns = {name: DeclaredColumn(role) for name, role in _find_roles(data, source).items()}
    comments = {}
    features = source.records.columns if source.records else ()
    groups = None if population.groups is None else population.groups.numpy()
    as_written = _read_as_written(data, population)
    for feature in features:
        assert source.records is not None
        name, values = feature.name, source.records.column(feature.name)[1]
        if feature.categories is None:
            column, comment = _draft_numbers(feature, values, groups)
            if name in as_written.fields:
                codes = _gap_codes(as_written.fields[name], values, population)
                column = replace(column, gaps=codes)
        else:
            column, comment = _draft_categories(feature, values, groups)
        columns[name] = column
        comments[name] = comment
    has_classes = source.target == "classes"
    if source.is_table and source.target in ("number", "survival"):
        name, role = source.label_name, columns[source.label_name].role
        values = np.append(source.numbers_and_events[0], np.nan)[source.y]
        column, comments[name] = _draft_numbers(Column(name, detail=source.unit), values, groups)
        columns[name] = replace(column, role=role)
    skipped_labels = _count_skipped_labels(as_written, population, groups) if has_classes else {}
    for name, description in source.roles.items():
        if name not in columns:
            columns[name] = DeclaredColumn("ignore")
            if description.endswith(SET_ASIDE):
                comments[name] = f"It {description.removesuffix(SET_ASIDE)}."
        elif columns[name].role == "label" and skipped_labels:
            common = tuple(label for label, count in skipped_labels.items() if count >= MIN_COUNT)
            columns[name] = replace(columns[name], gaps=common)
            comments[name] = (
                "Rows with these labels are skipped."
                if len(common) == len(skipped_labels)
                else "Rare labels that are no class occur. List them under gaps in a mapping."
            )
        elif (
            columns[name].role == "label"
            and has_classes
            and (labels := find_missing_labels(source.classes, source.y))
        ):
            listed = ", ".join(labels)
            comments[name] = (
                f"If {listed} means no label, add gaps: [{listed}], and drop that class."
            )
    for name in columns.keys() & declared.keys():  # What a person has declared stays.
        stated = {key: value for key, value in vars(declared[name]).items() if value}
        columns[name] = replace(columns[name], **stated)
    # The data must fit its own draft, also where most of a client's categories are too rare for it.
    draft = StudySchema(columns=columns)
    for mismatch in list(differences_from_schema(source, draft, split_by_client(source, None))):
        name = mismatch.column
        if mismatch.stops and columns[name].categories and name not in declared:
            columns[name] = replace(columns[name], categories=None)
            comments[name] = "Too many of its categories are rare to list them."
    schema = StudySchema(population.classes, columns, inferred=True)
    if not has_classes:
        event_value = None if data.event_value is None else str(data.event_value)
        schema = replace(schema, target=source.target, event_value=event_value)
    return Draft(schema, {name: comment for name, comment in comments.items() if comment})


def _count_skipped_labels(
    as_written: Source, population: Population, groups: np.ndarray | None
) -> dict[str, int]:
    """Return how many rows or groups hold each label that is not among the classes in use."""
    if as_written.labels is None:
        return {}
    counts = count_holders(as_written.y, groups)
    return {
        label: counts.get(code, 0)
        for code, label in enumerate(as_written.classes)
        if label not in population.classes
    }


def _find_roles(data: FederatedData, source: Source) -> dict[str, str]:
    """Return the role of each column that serves as something else than a feature."""
    by_description = {f"is the {role}": role for role in ("label", "time", "event", "client", "id")}
    by_description["is the input"] = "text" if source.is_text else "image"
    roles = {
        name: by_description[description]
        for name, description in source.roles.items()
        if description in by_description
    }
    named = {
        "group": data.group_column or source.found_group,
        "item": data.item_column,
        "annotator": data.annotator_column,
    }
    for role, name in named.items():
        if name and normalize_name(name) in source.roles:
            roles.setdefault(normalize_name(name), role)
    return roles


def _read_as_written(data: FederatedData, population: Population) -> Source:
    """Read a table again, with all of its labels, and the cells of numbers with gaps as fields."""
    source = population.source
    records = source.records or Records((), np.empty((0, 0)))
    features, has_gaps = records.columns, np.isnan(records.values).any(axis=0)
    with_gaps = [column.name for column in compress(features, has_gaps) if not column.categories]
    if not (source.is_table and (with_gaps or data.classes)):
        return source
    layout = population.rules.layout_for(data)
    texts = [name for name, role in _find_roles(data, source).items() if role == "text"]
    names = texts + [column.name for column in features]
    return read_part(data, data.source, replace(layout, features=names, fields=with_gaps))


def _gap_codes(cells: np.ndarray, values: np.ndarray, population: Population) -> tuple[str, ...]:
    """Return the usual codes for a gap that a column uses. Its cells and values are both [N]."""
    usual_codes = population.rules.table_format.gap_codes
    codes = {cell.strip() for cell in set(cells[np.isnan(values)])}
    return tuple(sorted(code for code in codes if code and code.lower() in usual_codes))


def _draft_categories(
    feature: Column, codes: np.ndarray, groups: np.ndarray | None
) -> tuple[DeclaredColumn, str]:
    names = feature.categories or ()
    counts = count_holders(np.nan_to_num(codes, nan=-1).astype(int), groups)
    counts.pop(-1, None)
    common = most_common({names[code]: n for code, n in counts.items() if n >= MIN_COUNT})
    categories = tuple(sorted(common, key=natural_order))
    comment = "Rarer categories occur too." if len(common) < len(counts) else ""
    return DeclaredColumn(type="category", categories=categories or None), comment


def _draft_numbers(
    feature: Column, values: np.ndarray, groups: np.ndarray | None
) -> tuple[DeclaredColumn, str]:
    if np.isnan(values).all():
        return DeclaredColumn(), "It is empty, so its type is not known."
    if feature.type == "yes/no":
        return DeclaredColumn(type="yes/no"), ""
    is_dated = feature.type in ("date", "time")
    column = DeclaredColumn(
        type=feature.type if is_dated else "number",
        unit=None if is_dated else feature.detail,
        format=feature.detail if feature.detail in DATE_FORMATS else None,
    )

    def count(is_chosen: np.ndarray) -> int:
        return count_holders(is_chosen, groups).get(True, 0)

    if count(~np.isnan(values)) < MIN_COUNT:
        return column, "Too few rows have a value to give a range."
    median = float(np.nanmedian(values))
    usual_low, usual_high = Histogram.of(count_in_bins(values, median), median).span
    margin = (usual_high - usual_low) / 2
    comment, is_in_range = "", ~np.isnan(values)
    for is_far in (values < usual_low - margin, values > usual_high + margin):
        if is_far.any():
            comment = "Some values lie far from the others. If they are codes, list them as gaps."
            is_in_range &= ~is_far | (count(is_far) >= MIN_COUNT)
    if codes := [code for code in find_missing_codes(values) if count(values == code) >= MIN_COUNT]:
        listed = ", ".join(map(replace(feature, detail=None).format_value, codes))
        comment = f"If {listed} means a missing value, add gaps: [{listed}]."
    low, high = float(values[is_in_range].min()), float(values[is_in_range].max())
    is_rare = [0 < count(values == end) < MIN_COUNT for end in (low, high)]
    if low == high or count(is_in_range & (values != median)) < MIN_COUNT:
        return column, comment  # A range would show how a few rows differ from all others.
    return replace(column, range=_round_outwards(feature.type, low, high, *is_rare)), comment


def _round_outwards(
    kind: str, low: float, high: float, is_low_rare: bool, is_high_rare: bool
) -> tuple[float, float]:
    """Return a range in round numbers or whole years. It ends at no value that few rows hold."""
    if kind == "time":
        return 0, 24
    if kind == "date":
        days = np.array([math.floor(low) - is_low_rare, math.ceil(high) + is_high_rare], "M8[D]")
        first_year, last_year = days.astype("M8[Y]")
        bounds = np.array([first_year, last_year + 1]).astype("M8[D]").astype(float)
        return float(bounds[0]), float(bounds[1]) - 1
    digits = -math.floor(math.log10((high - low) / 2))
    step = 10.0**-digits
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    if is_low_rare and low != 0 and round(first * step, digits) == low:
        first -= 1
    if is_high_rare and high != 0 and round(last * step, digits) == high:
        last += 1
    return round(first * step, digits), round(last * step, digits)


def _in_one_line(value: object) -> str:
    """Return a value in YAML's flow style, which quotes only what needs it."""
    if isinstance(value, str) and not value.isprintable():  # It might take several lines.
        return in_double_quotes(value)
    text = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    )
    return text.strip()[1:-1]
