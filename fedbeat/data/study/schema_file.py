"""Reading a study's schema, from its file or from a run's config."""

import re
from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, get_args

from fedbeat.data.inputs.tabular import MAX_CATEGORIES
from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.source import name_of
from fedbeat.data.study.declared import SINGLE_ROLES, DeclaredColumn, StudySchema
from fedbeat.data.study.document import Entry, read_document
from fedbeat.targets.target import TargetKind

ROLES = ("feature", *SINGLE_ROLES, "ignore")
TYPES = ("number", "category", "yes/no", "date", "time")
DATE_FORMATS = ("day_first", "month_first")
# The types that a key applies to. A column that has the key and names no type has the first.
TYPES_BY_KEY = {
    "categories": ("category",),
    "format": ("date",),
    "unit": ("number",),
    "range": ("number", "date", "time"),
}
TIME_OF_DAY = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)")


def read_schema(origin: str | Path | Mapping[str, Any] | None) -> StudySchema:
    """Read and check a schema's file, or the same content as dicts and lists."""
    if origin is None:
        return StudySchema()
    document = (
        Entry.of(origin, "data.schema") if isinstance(origin, Mapping) else read_document(origin)
    )
    entries = document.entries([part.name for part in fields(StudySchema)])
    classes = _read_names(entries["classes"]) if "classes" in entries else ()
    target = entries["target"].choice(get_args(TargetKind)) if "target" in entries else None
    event_value = entries["event_value"].text() if "event_value" in entries else None
    if classes and target != "labels":
        entries["classes"].require(len(classes) > 1, "A classifier needs at least two classes.")
    columns = _read_columns(entries["columns"]) if "columns" in entries else {}
    document.require(classes or columns or target, "A schema needs `classes`, `columns` or both.")
    if not (target or classes) and _has_numeric_label(columns):
        target = "number"
    flags = {key: entries[key].flag() for key in ("inferred", "public") if key in entries}
    return StudySchema(classes, columns, **flags, target=target, event_value=event_value)


def _has_numeric_label(columns: Mapping[str, DeclaredColumn]) -> bool:
    return any(
        column.role == "label" and (column.range or column.unit) for column in columns.values()
    )


def _read_columns(section: Entry) -> dict[str, DeclaredColumn]:
    columns: dict[str, DeclaredColumn] = {}
    by_role: dict[str, str] = {}
    for title, entry in section.entries().items():
        name, column = normalize_name(title), _read_column(entry)
        entry.require(
            name not in columns, f"'{title}' is given twice. Case does not count in names."
        )
        first = by_role.setdefault(column.role, name)
        entry.require(
            first == name or column.role not in SINGLE_ROLES,
            f"Only one column can have the role {column.role}, and '{first}' has it.",
        )
        columns[name] = column
    has_other_input = bool(by_role.keys() & {"feature", "text"})
    section.require(
        not columns or has_other_input or "image" in by_role,
        "No column is a feature, a text or an image. A column that is not listed is not used.",
    )
    section.require(
        not (has_other_input and "image" in by_role),
        "Beside images, no other column is an input. Give the others `role: ignore`.",
    )
    return columns


def _read_column(column: Entry) -> DeclaredColumn:
    entries = column.entries([part.name for part in fields(DeclaredColumn)])
    role = entries["role"].choice(ROLES) if "role" in entries else "feature"
    kind = entries["type"].choice(TYPES) if "type" in entries else None
    for key, kinds in TYPES_BY_KEY.items():
        if key in entries:
            kind = kind or kinds[0]
            entries[key].require(kind in kinds, f"A column of the type {kind} has no `{key}`.")
    if role == "label" and "categories" in entries:
        raise entries["categories"].error("List the label's values under `classes`, at the top.")
    categories = _read_names(entries["categories"]) if "categories" in entries else ()
    column.require(
        len(categories) <= MAX_CATEGORIES, f"A column has at most {MAX_CATEGORIES:,} categories."
    )
    return DeclaredColumn(
        role,
        kind,
        unit=(entries["unit"].text().strip() or None) if "unit" in entries else None,
        format=entries["format"].choice(DATE_FORMATS) if "format" in entries else None,
        range=_read_range(entries["range"], kind) if "range" in entries else None,
        categories=categories or None,
        gaps=tuple(entries["gaps"].texts()) if "gaps" in entries else (),
    )


def _read_names(entry: Entry) -> tuple[str, ...]:
    """Read classes or categories as a file's cells are read, in which 1.0 is 1."""
    names: list[str] = []
    for item in entry.items():
        name = name_of(item.text())
        item.require(name, f"{entry.key} has an empty name.")
        item.require(name not in names, f"{entry.key} lists '{name}' twice.")
        names.append(name)
    return tuple(names)


def _read_range(entry: Entry, kind: str | None) -> tuple[float, float]:
    ends = entry.items()
    entry.require(len(ends) == 2, "A range is the least and the greatest value, as in [20, 90].")
    low, high = map({"date": _read_date, "time": _read_time}.get(kind or "", Entry.number), ends)
    entry.require(low < high, "A range goes from the least value to a greater one.")
    return low, high


def _read_date(entry: Entry) -> float:
    """Return days since 1970."""
    text = entry.text()
    try:
        return (datetime.fromisoformat(text) - datetime(1970, 1, 1)) / timedelta(days=1)
    except (ValueError, TypeError):  # The second is for a date with a time zone.
        raise entry.error(f"In a range, write a date as 2024-12-31, not as '{text}'.") from None


def _read_time(entry: Entry) -> float:
    """Return hours since midnight."""
    if match := TIME_OF_DAY.fullmatch(entry.text()):
        return int(match[1]) + int(match[2]) / 60
    raise entry.error(f"In a range, write a time as \"18:30\", not as '{entry.text()}'.")
