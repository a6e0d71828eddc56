"""The one place where files, as their sites wrote them, become one table in the study's terms."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.nesting import flatten_columns
from fedbeat.data.readers.tables.sheet import Sheet, is_numeric
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.study.column_names import require_same_columns, rows_by_client
from fedbeat.data.study.document import suggest
from fedbeat.data.study.mapping import ColumnMapping, SiteMapping
from fedbeat.data.study.mapping_file import quote
from fedbeat.data.study.recoding import map_cells, parse_numbers, recode, rename_tags


def to_study_table(sheets: Sequence[Sheet], layout: Layout, clients: Sequence[str] = ()) -> Table:
    """Apply the clients' mappings and the schema's gap codes, and join the sheets.

    Args:
        clients: Each sheet's client, which applies unless the sheet has a column of clients.
    """
    clients = clients or [client_of_file(sheet.path) for sheet in sheets]
    sheets, layout = _translate_all(sheets, clients, layout)
    if layout.is_private:
        _require_known_names(sheets, clients, layout)
    sheets = [_blank_declared_gaps(sheet, layout) for sheet in sheets]
    require_same_columns(sheets, clients, layout)
    return Table(_with_same_columns(sheets))


def rename_columns(sheets: Sequence[Sheet], layout: Layout, clients: Sequence[str]) -> list[Sheet]:
    """Give sheets the study's columns, and leave their cells as the sites wrote them."""
    layout = replace(layout, mappings=layout.mappings.names_only(), is_private=False, expected=())
    return _with_same_columns(_translate_all(sheets, clients or [""] * len(sheets), layout)[0])


def client_of_file(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _translate_all(
    sheets: Sequence[Sheet], clients: Sequence[str], layout: Layout
) -> tuple[Sequence[Sheet], Layout]:
    """Return the mapped sheets, and the layout with its mappings matched to these clients."""
    if not (layout.mappings.by_client or layout.mappings.for_all.columns):
        return sheets, layout
    rows = [rows_by_client(*pair, layout) for pair in zip(sheets, clients, strict=True)]
    names = {name for by_client in rows for name in by_client} - {""}
    layout = replace(layout, mappings=layout.mappings.settled_among(names))
    return [_translate(*pair, layout) for pair in zip(sheets, rows, strict=True)], layout


def _with_same_columns(sheets: Sequence[Sheet]) -> list[Sheet]:
    """Give each sheet, as gaps, the unused columns that only other sheets have."""
    blanks = {name: "" for sheet in sheets for name in sheet.columns}
    return [sheet.with_cells(blanks) for sheet in sheets]


def _translate(sheet: Sheet, rows: Mapping[str, np.ndarray], layout: Layout) -> Sheet:
    """Apply to each client's rows that client's mapping. The rows keep their order."""
    mappings = layout.mappings
    mapped = [client for client in rows if client in mappings.by_client]
    if mappings.by_client and layout.is_new_input and not _are_named(sheet, rows, layout):
        notice = (
            f"{sheet.path} is read with no mapping. If it is written as a client's own file is, "
            "name that client with --client, or in a column of clients."
        )
        return replace(sheet, notices=(*sheet.notices, notice))
    if not mapped or len(rows) == 1:
        return _apply(sheet, mappings.of(next(iter(rows))), layout)
    parts = [rows[client] for client in mapped]
    sheets = [_apply(_take(sheet, rows[client]), mappings.of(client), layout) for client in mapped]
    if len(others := np.setdiff1d(np.arange(len(sheet)), np.concatenate(parts))):
        parts.append(others)
        sheets.append(_take(sheet, others))
    order = np.argsort(np.concatenate(parts))
    columns = {}
    for name in dict.fromkeys(name for part in sheets[::-1] for name in part.columns):
        cells = _join_cells(sheets, name, layout)
        was_moved = name in mappings.source_names({n for part in sheets for n in part.columns})
        if not (was_moved and cells.drop_null().unique().to_pylist() in ([], [""])):
            columns[name] = cells.take(order)
    notices = tuple(dict.fromkeys(notice for part in sheets for notice in part.notices))
    return replace(sheet, columns=columns, notices=notices)


def _are_named(sheet: Sheet, clients: Collection[str], layout: Layout) -> bool:
    has_column = any(name in sheet.columns for name in layout.names("client"))
    return has_column or any(client in layout.mappings.by_client for client in clients)


def _take(sheet: Sheet, rows: np.ndarray) -> Sheet:
    columns = {name: cells.take(rows) for name, cells in sheet.columns.items()}
    lines = np.asarray(sheet.lines)[rows] if len(sheet.lines) else ()
    return replace(sheet, columns=columns, lines=lines)


def _join_cells(sheets: Sequence[Sheet], name: str, layout: Layout) -> pa.ChunkedArray:
    """Join a column's parts. Beside computed numbers, written ones lose their decimal commas."""
    sheets = [sheet.with_cells({name: ""}) for sheet in sheets]
    parts = [sheet.columns[name] for sheet in sheets]
    if len({part.type for part in parts}) > 1:
        if any(map(is_numeric, parts)):
            parsed = [parse_numbers(sheet, name, layout) for sheet in sheets]
            if not any(part.is_invalid.any() for part in parsed):
                return pa.chunked_array([pa.array(p.values, from_pandas=True) for p in parsed])
        parts = [sheet.strings(name).cast(pa.large_string()) for sheet in sheets]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def _apply(sheet: Sheet, mapping: SiteMapping, layout: Layout) -> Sheet:
    """Apply one mapping to all rows. A renamed column keeps its place."""
    if not mapping.columns:
        return sheet
    sources = {name: entry.source or name for name, entry in mapping.columns.items()}
    parents = {source.partition(".")[0] for source in sources.values()} - set(sources.values())
    sheet = flatten_columns(sheet, except_for=sheet.columns.keys() - parents)
    by_source: dict[str, dict[str, pa.ChunkedArray]] = {}
    class_names, notices = dict(sheet.class_names), list(sheet.notices)
    for name, entry in mapping.columns.items():
        source = sources[name]
        if entry.absent or not _has_source(sheet, name, entry, layout):
            continue
        origin = sheet
        if names := class_names.pop(source, None):  # The mapping speaks of names, not numbers.
            by_number = {"-1": ""} | {str(number): label for number, label in enumerate(names)}
            origin = replace(sheet, columns={source: recode(sheet, source, by_number)})
        if layout.target == "labels" and name in layout.outcome_names and entry.values:
            cells = rename_tags(sheet, source, entry.values)
            origin, entry = replace(sheet, columns={source: cells}), replace(entry, values={})
        by_source.setdefault(source, {})[name], findings = map_cells(origin, source, entry, layout)
        notices += [f"The column '{source}' {finding}." for finding in findings]
    columns: dict[str, pa.ChunkedArray] = {}
    for name, cells in sheet.columns.items():
        columns |= by_source.get(name, {} if name in sources else {name: cells})
    absent = {name: "" for name, entry in mapping.columns.items() if entry.absent}
    blank = replace(sheet, columns={"": next(iter(sheet.columns.values()))}).with_cells(absent)
    last = dict([columns.popitem()]) if columns else {}  # Without a header, it is the label.
    columns |= {name: blank.columns[name] for name in absent} | last
    return replace(sheet, columns=columns, class_names=class_names, notices=tuple(notices))


def _has_source(sheet: Sheet, name: str, entry: ColumnMapping, layout: Layout) -> bool:
    """Return whether the file has the column. Only other data may lack one, if it is no feature."""
    source = entry.source or name
    if source in sheet.columns:
        return True
    if layout.is_private or any(column.name == name for column in layout.expected):
        hint = suggest(source, list(sheet.columns))
        raise entry.error(f"{sheet.path} has no column '{source}'. {hint}")
    return False


def _require_known_names(sheets: Sequence[Sheet], clients: Sequence[str], layout: Layout) -> None:
    """Refuse a mapping that makes a column or a value which the study does not have."""
    for client in dict.fromkeys([*clients, *layout.mappings.by_client]):
        mapping = layout.mappings.of(client)
        if not mapping.columns:
            continue
        own = {n for s, c in zip(sheets, clients, strict=True) if c == client for n in s.columns}
        others = {n for s, c in zip(sheets, clients, strict=True) if c != client for n in s.columns}
        for name, entry in mapping.columns.items():
            if layout.declared and name not in {*layout.declared, *layout.known_names}:
                hint = suggest(name, list(layout.declared))
                raise entry.error(f"The schema has no column '{name}'. {hint}")
            if own and name not in others and get_close_matches(name, others - own):
                hint = suggest(name, sorted(others - own))
                raise entry.error(f"No other client has a column '{name}'. {hint}")
            if declared := layout.declared.get(name):
                valid = layout.classes if declared.role == "label" else declared.categories
                _require_declared_values(name, entry, valid or (), declared.gaps)


def _require_declared_values(
    name: str, entry: ColumnMapping, valid: Iterable[int | str], gaps: Sequence[str]
) -> None:
    names = list(map(str, valid))
    for value in entry.values.values() if names and not entry.is_linear else ():
        if value not in ("", *names, *gaps):
            hint = suggest(value, names)
            raise entry.error(f"The schema has no value {quote(value)} in '{name}'. {hint}")


def _blank_declared_gaps(sheet: Sheet, layout: Layout) -> Sheet:
    blanked = {
        name: recode(sheet, name, dict.fromkeys(column.gaps, ""))
        for name, column in layout.declared.items()
        if column.gaps and name in sheet.columns
    }
    return replace(sheet, columns={**sheet.columns, **blanked})
