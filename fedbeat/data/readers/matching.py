"""Which row of the source each line of a corrections file is about."""

from collections import defaultdict

import numpy as np

from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import Source, name_of
from fedbeat.errors import UserError, require


def key_column(sheet: Sheet, source: Source) -> str | None:
    """The id, or an image's file, if both have it. A table's file does not name one row."""
    names = [source.id_column, *["file"] * (source.records is None and not source.is_text)]
    return next((name for name in names if name in source.keys and name in sheet.columns), None)


def matched_rows(sheet: Sheet, source: Source) -> list[int | None]:
    """By the key column, and None if the source has lost that row. Without one, by position."""
    name = key_column(sheet, source)
    require(
        name or "row" in sheet.columns,
        f"The corrections need the column row, or an id that {source.name} has too.",
    )
    numbers = [name_of(each) for each in sheet.texts("row")] if "row" in sheet.columns else []
    places = [int(n) if n.isdecimal() and int(n) < len(source) else None for n in numbers]
    if name is None:
        _require_in_place(sheet, source, places)
        return places
    cells, keys = sheet.texts(name), [name_of(each) for each in np.asarray(source.keys[name])]
    rows = _by_key(sheet, source, list(cells), keys, places or [None] * len(cells))
    require(
        2 * rows.count(None) <= len(rows),
        f"Most values of {name} in the corrections are not in {source.name}, such as the one in "
        f"{sheet.where(rows.index(None) if None in rows else 0)}. Is it the same data?",
    )
    return rows


def readings(cell: str) -> tuple[str, str]:
    """As it stands, and without the apostrophe that keeps it from being a formula."""
    return name_of(cell), name_of(cell.removeprefix("'"))


def _require_in_place(sheet: Sheet, source: Source, places: list[int | None]) -> None:
    """Rows that are added to one file of a folder move those of the next."""
    has_files = "file" in sheet.columns and "file" in source.keys
    files = sheet.texts("file") if has_files else [""] * len(places)
    for at, (place, file) in enumerate(zip(places, files, strict=True)):
        if place is None:
            cell = sheet.texts("row")[at]
            raise UserError(f"'{cell}' in {sheet.where(at)} is no row of {source.name}.")
        if file.strip() and name_of(source.keys["file"][place]) not in readings(file):
            raise UserError(
                f"Row {place} of {source.name} is no longer in {file}, as {sheet.where(at)} says. "
                "Only rows with an id can be found again once they have moved."
            )


def _by_key(
    sheet: Sheet, source: Source, cells: list[str], keys: list[str], places: list[int | None]
) -> list[int | None]:
    """A spreadsheet takes the zeros off an id like 007, and rounds a long one."""
    has_owners = "client" in sheet.columns and "client" in source.fields
    owners = [name_of(each) for each in source.fields["client"]] if has_owners else [""] * len(keys)
    clients = sheet.texts("client") if has_owners else [""] * len(cells)
    # Each site may count its ids from 1, so a line that names a client is sought there alone.
    exact, unpadded = defaultdict(list), defaultdict(list)
    for row, (key, owner) in enumerate(zip(keys, owners, strict=True)):
        for own in (owner, None):
            exact[key, own].append(row)
            unpadded[key.lstrip("0"), own].append(row)
    rows: list[int | None] = []
    known = set(owners) - {""}
    unsure, has_moved = [], False
    for at, (cell, client, place) in enumerate(zip(cells, clients, places, strict=True)):
        named: list[str | None] = [each for each in readings(client) if each in known]
        tries = (
            found
            for own in named or [None]
            for key in readings(cell)
            for found in (exact.get((key, own)), unpadded.get((key.lstrip("0"), own)))
        )
        found = next(filter(None, tries), []) if cell.strip() else []
        if len(found) > 1 or (not found and (not cell.strip() or _is_rounded(cell))):
            unsure.append(at)
            rows.append(place)
        else:
            rows.append(found[0] if found else None)
            has_moved |= bool(found) and found[0] != place
    for at in unsure:  # Only their position can tell, and only if nothing has moved.
        if (place := rows[at]) is None or has_moved or not _may_be(keys[place], cells[at]):
            raise UserError(
                f"'{cells[at]}' in {sheet.where(at)} does not name one row of {source.name}, whose "
                "rows have moved since the audit. Ids must be distinct, and saved as text."
            )
    return rows


def _is_rounded(cell: str) -> bool:
    try:
        return abs(float(cell.replace(",", "."))) >= 1e11
    except ValueError:
        return False


def _may_be(key: str, cell: str) -> bool:
    if key.isdecimal() and _is_rounded(cell):
        return abs(float(cell.replace(",", ".")) - int(key)) < 1e-2 * int(key)
    return not cell.strip() or key.lstrip("0") in (each.lstrip("0") for each in readings(cell))
