"""The labels of an .npz or a `Dataset`, which are read as a table's would be."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.outcomes.inference import settle_target
from fedbeat.data.readers.outcomes.reading import read_outcomes
from fedbeat.data.readers.tables.roles import find_columns
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, name_of
from fedbeat.errors import require


def with_array_outcomes(
    source: Source, y: np.ndarray | None, layout: Layout, class_names: tuple[str, ...] = ()
) -> Source | None:
    """Return the source with its outcomes, or None if it has classes or no labels.

    Args:
        y: A label for each row, [N], a 0 or a 1 for each of L labels, [N, L], or a time and an
            event, [N, 2]. Those two may also be fields of the source.
        class_names: The names of labels that are given by their numbers.
    """
    layout = replace(layout, label_column=None, header=True, features=None, client_column=None)
    arrays = _name_arrays(y, source.fields, layout)
    if not arrays or layout.is_new_input or layout.target == "classes":
        return None
    columns = {name: _to_arrow(values) for name, values in arrays.items()}
    sheet = Sheet(Path(source.name), columns, class_names={"label": class_names}, is_typed=True)
    table = Table([sheet])
    layout, notices = settle_target(source.name, table, layout)
    by_role = find_columns(table, layout)
    if layout.target == "classes" or not by_role.keys() >= {*layout.outcome_roles}:
        return None
    source = replace(source, notices=(*source.notices, *notices))
    return read_outcomes(table, by_role, layout).add_to(source, layout)


def _name_arrays(
    y: np.ndarray | None, fields: Mapping[str, np.ndarray], layout: Layout
) -> dict[str, np.ndarray]:
    """Return the arrays that may hold the outcome, by the names that a table's columns have."""
    names = (*layout.names("time"), *layout.names("event"))
    arrays = {name: fields[name] for name in names if name in fields}
    if y is None or (arrays and layout.target == "survival"):
        return arrays
    if layout.target == "survival":
        require(y.shape[1:] == (2,), "For survival, each label is a time and then an event.")
        return dict(zip(names, y.T, strict=True))
    if y.ndim == 1:
        return {"label": y}
    is_marks = y.dtype.kind in "buif" and np.isin(y, (0, 1)).all()
    # Rows with exactly one 1 each are classes that have been spread out.
    is_clear = is_marks and (layout.target or (y.sum(1) != 1).any())
    return {"label": y} if is_clear or layout.target == "labels" else {}


def _to_arrow(values: np.ndarray) -> pa.ChunkedArray:
    if values.ndim == 2:
        return pa.chunked_array([values.tolist()])
    is_numeric = values.dtype.kind in "iu" or values.dtype in (np.float32, np.float64)
    return pa.chunked_array([values if is_numeric else list(map(name_of, values.tolist()))])
