"""Turning the rarer types of Arrow into the few that the readers know."""

from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

UUID_BYTES = 16


def as_plain_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the same values in a type that Arrow's functions take. A UUID becomes its text."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
        is_boolean = kind.extension_name == "arrow.bool8"
        return pc.not_equal(storage, 0) if is_boolean else as_plain_type(storage)
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = [as_plain_type(field) for field in column.flatten()]
        return pa.chunked_array(pc.make_struct(*fields, field_names=kind.names))
    if pa.types.is_fixed_size_binary(kind) and kind.byte_width == UUID_BYTES:
        texts = [cell and str(UUID(bytes=cell)) for cell in column.to_pylist()]
        return pa.chunked_array([texts], pa.large_string())
    if pa.types.is_fixed_size_binary(kind) or pa.types.is_binary_view(kind):
        return column.cast(pa.large_binary())
    if pa.types.is_string_view(kind):
        return column.cast(pa.large_string())
    if pa.types.is_dictionary(kind):
        is_text = kind.value_type in (pa.string(), pa.large_string())
        return as_plain_type(column.cast(pa.large_string() if is_text else kind.value_type))
    return column.cast(pa.float32()) if pa.types.is_float16(kind) else column
