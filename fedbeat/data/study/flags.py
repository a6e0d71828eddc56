"""The options under `--data` that say what a schema says too. They may repeat it, or add to it."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.outcomes.events import normalize_code
from fedbeat.data.source import name_of
from fedbeat.data.study.declared import SINGLE_ROLES, StudySchema
from fedbeat.errors import require


def settle_options(schema: StudySchema, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the schema sets. Refuse given ones that contradict it."""
    lines = "".join(f"\n  {line}" for line in _find_contradictions(schema, given))
    require(
        not lines,
        f"These flags contradict the schema:{lines}\nLeave them out, or change the schema. Where "
        "only this file differs from the study's, say so in a --data.mapping.",
    )
    options = schema.implied_options
    if given["categorical"]:
        names = [*options.get("categorical", ()), *map(normalize_name, given["categorical"])]
        options["categorical"] = list(dict.fromkeys(names))
    return options


def _find_contradictions(schema: StudySchema, given: Mapping[str, Any]) -> Iterator[str]:
    implied, columns = schema.implied_options, schema.columns
    for option, normalize in (("classes", name_of), ("features", normalize_name)):
        names = set(map(normalize, given[option] or ()))
        if names and option in implied and names != set(implied[option]):
            yield f"--data.{option} is {given[option]}, but the schema has {implied[option]}."
    for option in ("target", "event_value"):
        is_in_both = given[option] is not None and option in implied
        if is_in_both and normalize_code(given[option]) != normalize_code(implied[option]):
            yield f"--data.{option} is {given[option]}, but the schema has {implied[option]}."
    for role in SINGLE_ROLES:
        option = f"{role}_column"
        if not given[option]:
            continue
        name = normalize_name(given[option])
        other_role = columns[name].role if name in columns else role
        if implied.get(option, name) != name:
            yield f"--data.{option} is '{name}', but the schema's {role} is '{implied[option]}'."
        # Any column may group rows as well.
        elif other_role not in (role, "ignore") and role != "group":
            yield f"--data.{option} is '{name}', which has the role {other_role} in the schema."
    for name in map(normalize_name, given["ignore"] or ()):
        if name in implied.get("features", ()):
            yield f"--data.ignore has '{name}', which the schema learns from."
    for name in map(normalize_name, given["categorical"] or ()):
        if name in columns and columns[name].type not in (None, "category"):
            yield f"--data.categorical has '{name}', but its type is {columns[name].type}."
    for name, column in columns.items():
        if given["date_order"] and column.format not in (None, given["date_order"]):
            yield f"--data.date_order is {given['date_order']}, but '{name}' is {column.format}."
