"""From a table's file, whatever its format, to a `Sheet`."""

import json
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.limits import BYTES_PER_CELL, require_modest, require_modest_table
from fedbeat.data.readers.tables.arrow_types import as_plain_type
from fedbeat.data.readers.tables.delimited import read_delimited
from fedbeat.data.readers.tables.excel import read_excel
from fedbeat.data.readers.tables.records import read_json
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.errors import UserError

DAMAGED = (OSError, EOFError, KeyError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


def read_sheet(path: Path, layout: Layout) -> Sheet:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            return _parquet(path, layout)
        if suffix in (".xlsx", ".xlsm"):
            return read_excel(path, layout)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return read_json(path, layout)
        return read_delimited(path, layout)
    except DAMAGED as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _parquet(path: Path, layout: Layout) -> Sheet:
    meta, schema = pq.read_metadata(path), pq.read_schema(path)
    require_modest_table(path, meta.num_rows, len(schema))
    groups = map(meta.row_group, range(meta.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    require_modest(
        path, sum(max(c.total_uncompressed_size, BYTES_PER_CELL * c.num_values) for c in chunks)
    )
    # A text that repeats is stored once, so its full size shows only in the dictionary.
    texts = [each.name for each in schema if _holds_texts(each.type)]
    table = pq.read_table(path, read_dictionary=texts)
    coded = [chunk for name in texts for chunk in table[name].chunks]
    sizes = (pc.sum(pc.binary_length(c.dictionary).take(c.indices)).as_py() or 0 for c in coded)
    require_modest(path, sum(sizes))
    columns = [as_plain_type(column) for column in table.columns]
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    names = {key(column): own["names"] for column, own in features.items() if "names" in own}
    return replace(Sheet.of_columns(path, table.column_names, columns), class_names=names)


def _holds_texts(kind: pa.DataType) -> bool:
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    return values in (pa.string(), pa.large_string(), pa.string_view())
