"""JSON Lines, JSON arrays, and lists of dicts in Python."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.limits import check_table_size
from fedbeat.data.readers.tables.delimited import decode_text, read_bytes
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.errors import UserError, require

MAX_NESTING_DEPTH = 20


def read_json(path: Path, layout: Layout) -> Sheet:
    """Read an object on each line, an array of objects, or an object of columns."""
    text = decode_text(read_bytes(path), layout.encoding, path)
    first_line, _, rest = text.strip().partition("\n")
    is_json_lines = rest and first_line.rstrip().endswith("}")
    is_one_object = ".json" in path.suffixes and first_line and not is_json_lines
    if first_line.startswith("[") or is_one_object:
        rows = _extract_rows(_parse_json(text, str(path)))
        require(rows and all(isinstance(row, dict) for row in rows), f"{path} must list objects.")
        # The items of an array have no line numbers.
        return replace(records_to_sheet(path, dict(enumerate(rows)), layout), lines=())
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    records = {
        number: _parse_json(line, f"Line {number} of {path}") for number, line in lines.items()
    }
    for number, record in records.items():
        require(isinstance(record, dict), f"Line {number} of {path} is not a JSON object.")
    return records_to_sheet(path, records, layout)


def records_to_sheet(
    path: Path,
    objects: Mapping[int, Mapping[str, object]],
    layout: Layout,
    keep_empty: bool = False,
) -> Sheet:
    """Build a sheet from a dict for each line number."""
    labels = layout.names("label")
    records = {
        line: dict(_flatten_record(record, "", MAX_NESTING_DEPTH, labels))
        for line, record in objects.items()
    }
    header = list(dict.fromkeys(chain.from_iterable(records.values())))
    # An object that is null in some rows has left a column of its own name, with nothing in it.
    parents = {name.rpartition(".")[0] for name in header}
    header = [
        column
        for column in header
        if column not in parents or any(record.get(column) for record in records.values())
    ]
    check_table_size(path, len(records), len(header))
    rows = (
        (number, [record.get(name, "") for name in header]) for number, record in records.items()
    )
    return replace(Sheet.of_rows(path, header, rows, keep_empty), is_typed=True)


def _extract_rows(document: Any) -> list[Any]:
    """Return a document's rows. They may lie under a key, or be stored by column as by pandas."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    arrays = [value for value in document.values() if isinstance(value, list)]
    if len(arrays) == 1 and arrays[0] and isinstance(arrays[0][0], dict):
        return arrays[0]
    columns = [
        list(value.values()) if isinstance(value, dict) else value for value in document.values()
    ]
    if all(isinstance(value, list) and len(value) == len(columns[0]) for value in columns):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [document]


def _flatten_record(
    record: Mapping[str, Any], prefix: str, max_depth: int, keep_nested: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Yield each name and cell as a CSV file would hold them. Objects get dotted names."""
    for field, value in record.items():
        name = prefix + normalize_name(field)
        if isinstance(value, Mapping) and max_depth and name not in keep_nested:
            yield from _flatten_record(value, f"{name}.", max_depth - 1, keep_nested)
        else:
            value = value.tolist() if getattr(value, "ndim", 0) else value
            cell = "" if value is None or value != value else str(value)  # Or NaN.
            # JSON can hold half of a surrogate pair, and UTF-8 cannot.
            yield name, cell.encode(errors="replace").decode()


def _parse_json(text: str, description: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{description} is not JSON: {error}.") from error
