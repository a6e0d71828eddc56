"""From a table's file, whatever its format, to a `Sheet`."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.tables.delimited import decoded, read_bytes, read_delimited
from fedbeat.data.readers.tables.sheet import TITLE_LINES, Sheet, header_position
from fedbeat.errors import UserError, require

DAMAGED = (OSError, EOFError, KeyError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


def read_sheet(path: Path, layout: Layout) -> Sheet:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            return _parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return _excel(path, layout.marks)
        if suffix in (".jsonl", ".ndjson"):
            return _json_lines(path, layout.encoding)
        return read_delimited(path, layout.marks, layout.encoding)
    except DAMAGED as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _parquet(path: Path) -> Sheet:
    table = pq.read_table(path)
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    names = {key(column): own["names"] for column, own in features.items() if "names" in own}
    return replace(Sheet.of_columns(path, table.column_names, table.columns), class_names=names)


def _excel(path: Path, marks: set[str]) -> Sheet:
    """The first worksheet whose header has the most known names."""
    from openpyxl import load_workbook

    book = load_workbook(path, read_only=True, data_only=True)
    found = []
    for page in book.worksheets:
        page.reset_dimensions()  # Some programs record them wrongly.
        rows = ([_written(cell) for cell in row] for row in page.iter_rows(values_only=True))
        if any(map(any, top := list(islice(rows, TITLE_LINES)))):
            at = header_position(top, marks)
            found.append((page.title, top[at], at + 2, chain(top[at + 1 :], rows)))
    require(found, f"{path} is empty.")
    title, header, first, body = max(found, key=lambda each: len(marks & set(map(key, each[1]))))
    padded = (row + [""] * (len(header) - len(row)) for row in body)
    sheet = Sheet.of_rows(path, header, enumerate(padded, first))
    book.close()
    others = [f"Of the worksheets in {path}, only '{title}' is read."] * (len(found) > 1)
    return replace(sheet, notices=(*sheet.notices, *others), is_typed=True)


def _json_lines(path: Path, encoding: str | None) -> Sheet:
    records = {}
    for number, line in enumerate(decoded(read_bytes(path), encoding, path).split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"Line {number} of {path} is not JSON: {error}.") from error
            require(isinstance(record, dict), f"Line {number} of {path} is not a JSON object.")
            records[number] = record
    return sheet_of_records(path, records)


def sheet_of_records(
    path: Path, given: Mapping[int, Mapping[str, object]], keep_empty: bool = False
) -> Sheet:
    """From a dict for each line."""
    records = {at: {key(n): _written(cell) for n, cell in own.items()} for at, own in given.items()}
    header = list(dict.fromkeys(chain.from_iterable(records.values())))
    rows = ((number, [own.get(name, "") for name in header]) for number, own in records.items())
    return replace(Sheet.of_rows(path, header, rows, keep_empty), is_typed=True)


def _written(cell: object) -> str:
    """The cell as a CSV file would hold it. JSON can hold half of a surrogate pair; text cannot."""
    return "" if cell is None or cell != cell else str(cell).encode(errors="replace").decode()
