"""Objects and lists of numbers in cells, spread out over columns of their own."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.layout import key
from fedbeat.data.readers.limits import require_modest_table
from fedbeat.data.readers.tables.sheet import Sheet, is_text


def spread_out(sheet: Sheet, but: Collection[str]) -> Sheet:
    """`vitals` becomes `vitals.pulse` and so on, and `embedding` becomes `embedding[0]` and on."""
    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in sheet.columns.items():
        for part, cells in [(name, column)] if name in but else _parts(name, column):
            columns.setdefault(part, cells)
            require_modest_table(sheet.path, 0, len(columns))
    return replace(sheet, columns=columns)


def _parts(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    if pa.types.is_struct(column.type) and column.type.get_field_index("bytes") < 0:
        for field, part in zip(column.type, column.flatten(), strict=True):
            yield from _parts(f"{name}.{key(field.name)}", part)
    elif (matrix := _matrix(column)) is not None:
        for index, values in enumerate(matrix.T):
            yield f"{name}[{index}]", pa.chunked_array([np.ascontiguousarray(values)])
    else:
        yield name, column


def _matrix(column: pa.ChunkedArray) -> np.ndarray | None:
    """[N, D], if the cells are lists of D numbers, stored as such or written in brackets."""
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
