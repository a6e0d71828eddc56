"""Columns that some files lack, or have under another name."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import chain, product

import numpy as np

from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import group_rows
from fedbeat.data.study.mapping import ColumnMapping
from fedbeat.data.study.mapping_file import format_column
from fedbeat.data.study.mismatches import Mismatch, MismatchError
from fedbeat.data.study.written_units import SAMPLED_ROWS, other_written_units

# Two names that are at least this alike are taken for one column's.
MIN_SIMILARITY = 0.6
# A column whose first rows have so few values holds codes.
MAX_CODES = 12
ABSENT = ColumnMapping(absent=True)

# Tells whether the cells under two names could be one column's.
AreAlike = Callable[[str, str], bool]


def require_same_columns(sheets: Sequence[Sheet], clients: Sequence[str], layout: Layout) -> None:
    """Refuse files that lack a column which the schema declares, or which other files use."""
    names = [[name for name in sheet.columns if _may_be_used(name, layout)] for sheet in sheets]
    content_of = cache(partial(_content_of, sheets, layout))

    def are_alike(name: str, other: str) -> bool:
        return bool(content_of(name) & content_of(other))

    if layout.is_private and layout.declared:  # A client may be a whole file, and have no column.
        roles = {name: column.role for name, column in layout.declared.items()}
        wanted = [name for name, role in roles.items() if role not in ("ignore", "client")]
    else:
        wanted = common_columns(names, layout.known_names, are_alike)
    by_sheet: list[list[Mismatch]] = []
    ignored = set(map(normalize_name, layout.ignore or ())) - set(wanted)
    for sheet in sheets:
        present = [name for name in sheet.columns if name not in ignored]
        parts = _without(wanted, present)  # They appear once a nested column is flattened.
        present += [name for name in parts if re.split(r"[.\[]", name)[0] in sheet.columns]
        by_sheet.append(missing_columns("", str(sheet.path), present, wanted, are_alike))
    labels = () if layout.target == "number" else layout.names("label")
    measured = _without(wanted, [*labels, *layout.names("text"), *(layout.categorical or ())])
    for name in measured if layout.is_private else ():
        for index, found in other_written_units(sheets, name, layout):
            by_sheet[index].append(replace(found, finding=f"{sheets[index].path} {found.finding}"))
    if not any(by_sheet):
        return
    owners = [[client] for client in clients]
    if len(sheets) > 1 or layout.mappings.by_client:
        owners = [list(rows_by_client(*pair, layout)) for pair in zip(sheets, clients, strict=True)]
    mismatches = []
    for names_of_owners, found_in_sheet in zip(owners, by_sheet, strict=True):
        for client, found in product(names_of_owners, found_in_sheet):
            lacks_label = found.column in layout.outcome_names and found.remedy == ABSENT
            mismatches.append(
                replace(found, client=client, remedy=None if lacks_label else found.remedy)
            )
    all_clients = set(chain(*owners))
    raise MismatchError(mismatches, layout.mappings.for_each(all_clients), len(all_clients) == 1)


def rows_by_client(sheet: Sheet, client: str, layout: Layout) -> dict[str, np.ndarray]:
    """Return a sheet's rows by the client that a column names, or else all as this client's."""
    column = next((name for name in layout.names("client") if name in sheet.columns), None)
    return {client: np.arange(len(sheet))} if column is None else group_rows(sheet.strings(column))


def describe_partial_columns(
    holders: Mapping[str, int], places: Mapping[str, float], num_sites: int
) -> str:
    """Return the message for features that only some sites have, if nobody knows which sites.

    Args:
        holders: How many sites have each of those columns.
        places: Each one's mean position among the features.
    """
    lines = [
        f"Only some clients have the columns {list(holders)} as features, and secure sums do not "
        "tell which. Each site adds to its --data.mapping the lines that are true of its file. If "
        "all files have a column, list it in --data.features."
    ]
    pending = sorted(holders, key=lambda name: -holders[name])
    while pending:
        name = pending.pop(0)
        others = [other for other in pending if holders[name] + holders[other] <= num_sites]
        others = [
            other
            for other in others
            if _similarity(name, other) >= MIN_SIMILARITY or places[name] == places[other]
        ]
        pending = _without(pending, others)
        cases = [(f"has '{other}'", ColumnMapping(other)) for other in others]
        if sum(holders[column] for column in (name, *others)) < num_sites:
            cases.append((f"has no '{name}' under any name", ABSENT))
        for case, remedy in cases:
            lines += [
                "",
                f"# Only where the file {case}:",
                "columns:",
                f"  {format_column(name, remedy)}",
            ]
    return "\n".join(lines)


def common_columns(
    names_by_file: Sequence[Sequence[str]],
    preferred: Collection[str] = (),
    are_alike: AreAlike | None = None,
) -> list[str]:
    """Return every column of any file, under the name that is preferred, or else commonest."""
    counts = Counter(name for names in names_by_file for name in names)

    def authority(names: Sequence[str]) -> tuple[int, int]:
        return sum(name in preferred for name in names), sum(counts[name] - 1 for name in names)

    wanted: list[str] = []
    for names in sorted(names_by_file, key=authority, reverse=True):
        known = {*wanted, *guess_renames(names, wanted, are_alike).values()}
        wanted += [name for name in names if name not in known]
    return wanted


def missing_columns(
    client: str,
    subject: str,
    present: Sequence[str],
    wanted: Sequence[str],
    are_alike: AreAlike | None = None,
) -> list[Mismatch]:
    """Return a mismatch for each wanted column that is not present. Both are in their order."""
    renames, mismatches = guess_renames(present, wanted, are_alike), []
    for name in _without(wanted, present):
        if name in renames:
            finding = f"{subject} has no column '{name}', but has '{renames[name]}'."
            mismatches.append(Mismatch(client, name, finding, ColumnMapping(renames[name])))
        else:
            mismatches.append(Mismatch(client, name, f"{subject} has no column '{name}'.", ABSENT))
    return mismatches


def guess_renames(
    present: Sequence[str], wanted: Sequence[str], are_alike: AreAlike | None = None
) -> dict[str, str]:
    """Return the present column that stands for each missing one: by name, place or content."""
    missing, extra = _without(wanted, present), _without(present, wanted)
    if not 0 < len(missing) * len(extra) <= 10_000:
        return {}
    pairs = [(name, other) for name in missing for other in extra]
    scored = sorted(((_similarity(*pair), pair) for pair in pairs), reverse=True)
    by_name = _one_to_one([pair for score, pair in scored if score >= MIN_SIMILARITY])
    new_names = {other: name for name, other in by_name.items()}
    blocks = SequenceMatcher(None, wanted, [new_names.get(name, name) for name in present], False)
    missing, extra = _without(missing, by_name), _without(extra, new_names)
    candidates: list[tuple[str, str]] = []
    for _, start, end, other_start, other_end in blocks.get_opcodes():
        names = [name for name in wanted[start:end] if name in missing]
        others = [name for name in present[other_start:other_end] if name in extra]
        candidates += zip(names, others, strict=True) if len(names) == len(others) else ()
    if len(missing) == len(extra) == 1:
        candidates.append((missing[0], extra[0]))
    return by_name | _one_to_one([pair for pair in candidates if not are_alike or are_alike(*pair)])


def _one_to_one(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for name, other in pairs:
        if name not in chosen and other not in chosen.values():
            chosen[name] = other
    return chosen


def _without(names: Sequence[str], others: Collection[str]) -> list[str]:
    excluded = set(others)
    return [name for name in names if name not in excluded]


def _similarity(first: str, second: str) -> float:
    shorter, longer = sorted((re.sub(r"[\W_]", "", name) for name in (first, second)), key=len)
    numbers = [re.findall(r"\d+", name) for name in (first, second)]
    if all(numbers) and numbers[0] != numbers[1]:
        return 0.0  # Such as x1 and x2.
    is_start = len(shorter) >= 3 and longer.startswith(shorter)
    return max(SequenceMatcher(None, shorter, longer).ratio(), MIN_SIMILARITY * is_start)


def _may_be_used(name: str, layout: Layout) -> bool:
    """Return whether the options leave a column any use."""
    if name in map(normalize_name, layout.ignore or ()):
        return False
    if layout.is_private and not layout.features:
        return True
    used = {*layout.known_names, *layout.vote_columns, *map(normalize_name, layout.fields)}
    if not layout.is_private:
        used -= {*layout.names("id"), *(layout.outcome_names if layout.is_new_input else ())}
    return name in used or any(part.startswith((f"{name}.", f"{name}[")) for part in used)


def _content_of(sheets: Sequence[Sheet], layout: Layout, name: str) -> set[str]:
    """Return what a column may hold, of codes, measurements and words."""
    sheet = next((sheet for sheet in sheets if name in sheet.columns), None)
    if sheet is None:
        declared = layout.declared[name]
        has_classes = declared.role == "label" and layout.target != "number"
        if declared.categories or declared.type == "yes/no" or has_classes:
            return {"codes"}
        return {"codes", "measurements"} | (set() if declared.type == "number" else {"words"})
    cells = set(map(str, sheet.columns[name][:SAMPLED_ROWS].to_pylist()))
    if len(cells) <= MAX_CODES:
        return {"codes"}
    num_numbers = sum(bool(re.match(r"\W*\d", cell)) for cell in cells)
    return {"measurements" if 2 * num_numbers > len(cells) else "words"}
