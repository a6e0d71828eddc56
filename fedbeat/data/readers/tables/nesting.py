"""Objects and lists of numbers in cells, spread out over columns of their own."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.limits import check_column_count
from fedbeat.data.readers.tables.sheet import Sheet, is_text


def flatten_columns(sheet: Sheet, except_for: Collection[str]) -> Sheet:
    """Flatten `vitals` to `vitals.pulse` and so on, and `embedding` to `embedding[0]` and on."""
    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in sheet.columns.items():
        for part, cells in [(name, column)] if name in except_for else _flatten(name, column):
            columns.setdefault(part, cells)
            check_column_count(sheet.path, len(columns))
    return replace(sheet, columns=columns)


def _flatten(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") < 0:
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from _flatten(f"{name}.{normalize_name(field.name)}", part)
    elif (matrix := _to_matrix(column)) is not None:
        for index, values in enumerate(matrix.T):
            yield f"{name}[{index}]", pa.chunked_array([np.ascontiguousarray(values)])
    else:
        yield name, column


def _to_matrix(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return a matrix [N, D] if the cells are lists of D numbers, stored or written as such."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if is_text(column):
            if not pc.any(pc.starts_with(column[:1000], "[")).as_py():
                return None
            inner = pc.utf8_trim(column, "[] ")
            column = pc.split_pattern_regex(pc.if_else(pc.equal(inner, ""), None, inner), r"[,\s]+")
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if lengths.max() and np.isin(lengths, (0, lengths.max())).all():
            values = pc.list_flatten(column).cast(pa.float64()).to_numpy()
            matrix = np.full((len(column), lengths.max()), np.nan)
            matrix[lengths > 0] = values.reshape(-1, lengths.max())
            return matrix
    return None
