"""JSON Lines, JSON arrays, and lists of dicts in Python."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.limits import require_modest_table
from fedbeat.data.readers.tables.delimited import decoded, read_bytes
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.errors import UserError, require

DEEPEST = 20


def read_json(path: Path, layout: Layout) -> Sheet:
    """An object on each line, or one document: an array of objects, or an object of columns."""
    text = decoded(read_bytes(path), layout.encoding, path)
    first, _, rest = text.strip().partition("\n")
    has_lines = rest and first.rstrip().endswith("}")
    if first.startswith("[") or (".json" in path.suffixes and first and not has_lines):
        rows = _rows_of(_parsed(text, str(path)))
        require(rows and all(isinstance(each, dict) for each in rows), f"{path} must list objects.")
        return replace(sheet_of_records(path, dict(enumerate(rows)), layout), lines=())
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    records = {number: _parsed(line, f"Line {number} of {path}") for number, line in lines.items()}
    for number, record in records.items():
        require(isinstance(record, dict), f"Line {number} of {path} is not a JSON object.")
    return sheet_of_records(path, records, layout)


def sheet_of_records(
    path: Path, given: Mapping[int, Mapping[str, object]], layout: Layout, keep_empty: bool = False
) -> Sheet:
    """From a dict for each line."""
    labels = layout.names("label")
    records = {at: dict(_cells(own, "", DEEPEST, labels)) for at, own in given.items()}
    header = list(dict.fromkeys(chain.from_iterable(records.values())))
    # An object that is null in some rows has left a column of its own name, with nothing in it.
    objects = {name.rpartition(".")[0] for name in header}
    header = [n for n in header if n not in objects or any(own.get(n) for own in records.values())]
    require_modest_table(path, len(records), len(header))
    rows = ((number, [own.get(name, "") for name in header]) for number, own in records.items())
    return replace(Sheet.of_rows(path, header, rows, keep_empty), is_typed=True)


def _rows_of(document: Any) -> list[Any]:
    """An array may lie under a key such as `data`, and pandas writes a dict for each column."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    arrays = [each for each in document.values() if isinstance(each, list)]
    if len(arrays) == 1 and arrays[0] and isinstance(arrays[0][0], dict):
        return arrays[0]
    columns = [
        list(each.values()) if isinstance(each, dict) else each for each in document.values()
    ]
    if all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [document]


def _cells(
    record: Mapping[str, object], prefix: str, depth: int, whole: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Each cell as a CSV file would hold it, with objects spread out under dotted names."""
    for name, cell in ((prefix + key(name), cell) for name, cell in record.items()):
        if isinstance(cell, Mapping) and depth and name not in whole:
            yield from _cells(cell, f"{name}.", depth - 1, whole)
        else:
            cell = cell.tolist() if getattr(cell, "ndim", 0) else cell  # type: ignore[attr-defined]
            # JSON can hold half of a surrogate pair, and text cannot.
            written = "" if cell is None or cell != cell else str(cell)
            yield name, written.encode(errors="replace").decode()


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what} is not JSON: {error}.") from error
