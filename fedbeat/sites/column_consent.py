"""Which columns a coordinator's schema may choose, at a site that has no copy of that schema."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fedbeat.data.auxiliary_sets import read_part
from fedbeat.data.description.small_counts import MIN_COUNT, count_holders
from fedbeat.data.options import FederatedData
from fedbeat.data.readers.tables.roles import SET_ASIDE
from fedbeat.data.row_hashes import group_hashes
from fedbeat.data.rules import ReadingRules
from fedbeat.data.source import Source
from fedbeat.data.study.declared import DeclaredColumn
from fedbeat.errors import require

# How `Source.roles` describes the columns that a model learns from, besides its features.
IN_USE = ("is the input", "is the label", "is the time", "is the event")


def require_no_withheld_column(
    own: FederatedData, adopted: FederatedData, source: Source, site: str
) -> None:
    """Refuse a schema under which the site would give away more than by its own options.

    Args:
        own: The site's options, without a schema.
        adopted: The same with the coordinator's schema, by which `source` was read.
    """
    if not (source.is_table and adopted.study.columns):
        return
    findings = "".join(f"\n- {line}" for line in _find_oversteps(own, adopted, source, site))
    require(
        not findings,
        f"The coordinator's schema asks for more than this site gives unasked:{findings}\n"
        "To agree to that, get the schema's file, read it, and join with it as --data.schema.",
    )


def _find_oversteps(
    own: FederatedData, adopted: FederatedData, source: Source, site: str
) -> Iterator[str]:
    usual = _read_with_own_roles(own, adopted, source, site)
    used = [column.name for column in source.records.columns] if source.records else []
    used += [name for name, role in source.roles.items() if role == "is the input"]
    label = source.label_name
    # Classes are shared by name, however few rows have them. Declared ones are known already.
    has_undeclared_names = bool(source.class_names) and not adopted.study.classes
    shares_classes = has_undeclared_names and usual.roles.get(label) != "is the label"
    for name in (name for name, role in source.roles.items() if role in IN_USE[1:]):
        if shares_classes or usual.roles.get(name) in ("is ignored", "is not used"):
            used.append(name)
    for name in used:
        role = usual.roles.get(name, "is the input")
        if role not in IN_USE:
            yield f"It uses the column '{name}', which here {role.removesuffix(SET_ASIDE)}."

    person = usual.found_group
    people = group_hashes(usual, person) if person else None
    if shares_classes and source.labels is not None:
        holders = count_holders(source.y, people)
        if any(count < MIN_COUNT for code, count in holders.items() if code >= 0):
            yield f"It lists no classes, and its label '{label}' has values that few rows hold."
    group = adopted.group_column or source.found_group
    if people is not None and group != person:
        groups = group_hashes(source, group).tolist() if group else range(len(people))
        if len(set(zip(people.tolist(), groups, strict=True))) > len(set(people.tolist())):
            yield f"It does not keep the rows of each '{person}' together."


def _read_with_own_roles(
    own: FederatedData, adopted: FederatedData, source: Source, site: str
) -> Source:
    """Read the schema's columns by its types and gap codes, but give them the site's own roles."""
    layout = ReadingRules.of(own).at_site(site).layout_for(own)
    declared = dict(adopted.study.columns)
    # As an amount or a date, an id would not be judged as the plain number that it is.
    amounts = [name for name, column in declared.items() if column.unit]
    for name in (*amounts, *_find_dates_in_digits(adopted, site)):
        declared[name] = replace(declared[name], type=None, unit=None, format=None)
    if source.class_names:
        label = declared.get(source.label_name, DeclaredColumn())
        declared[source.label_name] = replace(label, type="category")
    unused = [name for name, role in source.roles.items() if role not in IN_USE]
    ignore = [*(layout.ignore or ()), *unused]
    layout = replace(layout, declared=declared, ignore=ignore, judges_declared=True)
    layout = replace(layout, target=layout.target or "classes")  # No outcome need be parsed.
    return read_part(own, own.source, layout)


def _find_dates_in_digits(adopted: FederatedData, site: str) -> list[str]:
    """Return the columns that the schema calls dates or times, and that mostly hold numbers."""
    columns = adopted.study.columns.items()
    dates = [name for name, column in columns if column.type in ("date", "time") or column.format]
    if not dates:
        return []
    layout = ReadingRules.of(adopted).at_site(site).layout_for(adopted)
    layout = replace(layout, fields=[*layout.fields, *dates])
    fields = read_part(adopted, adopted.source, layout).fields
    return [name for name in dates if _is_mostly_numbers(fields.get(name, ()))]


def _is_mostly_numbers(cells: Iterable[str]) -> bool:
    is_number = [cell.replace(".", "", 1).isdigit() for cell in map(str.strip, cells) if cell]
    return 2 * sum(is_number) > len(is_number)
