"""Parquet files, with Arrow's rarer types turned into the few that the readers know."""

import json
from dataclasses import replace
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.limits import BYTES_PER_CELL, check_expanded_size, check_table_size
from fedbeat.data.readers.tables.sheet import Sheet

UUID_BYTES = 16


def read_parquet(path: Path) -> Sheet:
    metadata, schema = pq.read_metadata(path), pq.read_schema(path)
    check_table_size(path, metadata.num_rows, len(schema))
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in row_groups for index in range(group.num_columns))
    sizes = (
        max(chunk.total_uncompressed_size, BYTES_PER_CELL * chunk.num_values) for chunk in chunks
    )
    check_expanded_size(path, sum(sizes))
    # A text that repeats is stored once, so its full size shows only in the dictionary.
    text_columns = [field.name for field in schema if _is_text_type(field.type)]
    table = pq.read_table(path, read_dictionary=text_columns)
    text_chunks = (chunk for name in text_columns for chunk in table[name].chunks)
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in text_chunks)
    check_expanded_size(path, sum(pc.sum(length).as_py() or 0 for length in lengths))
    columns = [to_plain_type(column) for column in table.columns]
    hugging_face = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = hugging_face.get("info", {}).get("features", {})
    class_names = {}
    for name, info in features.items():
        item = info[0] if isinstance(info, list) else info.get("feature", info)  # That of a list.
        if "names" in item:
            class_names[normalize_name(name)] = item["names"]
    return replace(Sheet.of_columns(path, table.column_names, columns), class_names=class_names)


def _is_text_type(dtype: pa.DataType) -> bool:
    value_type = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def to_plain_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the same values in a type that Arrow's functions take. A UUID becomes its text."""
    dtype = column.type
    if isinstance(dtype, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], dtype.storage_type)
        is_boolean = dtype.extension_name == "arrow.bool8"
        return pc.not_equal(storage, 0) if is_boolean else to_plain_type(storage)
    if pa.types.is_struct(dtype) and dtype.num_fields:
        fields = [to_plain_type(field) for field in column.flatten()]
        return pa.chunked_array(pc.make_struct(*fields, field_names=dtype.names))
    if pa.types.is_fixed_size_binary(dtype) and dtype.byte_width == UUID_BYTES:
        texts = [cell and str(UUID(bytes=cell)) for cell in column.to_pylist()]
        return pa.chunked_array([texts], pa.large_string())
    if pa.types.is_fixed_size_binary(dtype) or pa.types.is_binary_view(dtype):
        return column.cast(pa.large_binary())
    if pa.types.is_string_view(dtype):
        return column.cast(pa.large_string())
    if pa.types.is_dictionary(dtype):
        is_text = dtype.value_type in (pa.string(), pa.large_string())
        return to_plain_type(column.cast(pa.large_string() if is_text else dtype.value_type))
    return column.cast(pa.float32()) if pa.types.is_float16(dtype) else column
