"""A pandas DataFrame or an Arrow table, which is read as its Parquet file would be."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from fedbeat.data.readers.tables.parquet import to_plain_type
from fedbeat.data.readers.tables.sheet import Sheet

# It stands where a file's path would, so images are looked for from the working directory.
NAME = "the DataFrame"


def is_frame(data: object) -> bool:
    return isinstance(data, pa.Table) or (hasattr(data, "iloc") and hasattr(data, "columns"))


def read_frame(frame: Any) -> Sheet:
    """Return the frame's columns, with any level of its index that has a name of its own."""
    if isinstance(frame, pa.Table):
        return Sheet.of_columns(Path(NAME), frame.column_names, list(map(to_plain_type, frame)))
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    named = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    header = [str(name) for name, _ in named]
    return Sheet.of_columns(Path(NAME), header, [to_arrow(column) for _, column in named])


def to_arrow(column: Any) -> pa.ChunkedArray:
    """Convert a pandas column or a NumPy array, [N], to a type that the readers know."""
    try:
        cells = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Mixed or unknown types, as in [1, "n/a"].
        cells = pa.array([None if _is_gap(cell) else str(cell) for cell in column], pa.string())
    cells = cells.cast(pa.string()) if pa.types.is_null(cells.type) else cells
    return to_plain_type(cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells]))


def _is_gap(cell: object) -> bool:
    """Return whether a cell is None, NaN, or one of pandas' marks for a gap."""
    return cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))
