"""A pandas DataFrame, which is read as its Parquet file would be."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from fedbeat.data.readers.tables.parquet import to_plain_type
from fedbeat.data.readers.tables.sheet import Sheet

# It stands where a file's path would, so images are looked for from the working directory.
NAME = "the DataFrame"


def is_frame(data: object) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def read_frame(frame: Any) -> Sheet:
    """Return the frame's columns, with any level of its index that has a name of its own."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    named = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    header = [str(name) for name, _ in named]
    return Sheet.of_columns(Path(NAME), header, [_to_arrow(column) for _, column in named])


def _to_arrow(column: Any) -> pa.ChunkedArray:
    try:
        cells = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Mixed or unknown types, as in [1, "n/a"].
        pairs = zip(column, column.isna(), strict=True)
        cells = pa.array([None if is_gap else str(cell) for cell, is_gap in pairs], pa.string())
    cells = cells.cast(pa.string()) if pa.types.is_null(cells.type) else cells
    return to_plain_type(cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells]))
