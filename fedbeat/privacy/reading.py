"""Under differential privacy, no cell may change how the other rows' numbers are read."""

from dataclasses import replace

import numpy as np

from fedbeat.data.beside import read_part
from fedbeat.data.options import FederatedData
from fedbeat.data.readers.layout import Layout
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require


def require_declared_decimal(data: FederatedData, source: Source, layout: Layout) -> None:
    """Refuse a table whose cells have decided that the comma is its decimal mark.

    One cell such as 1,5 would otherwise turn every 1.234 in the file into 1234.
    """
    if data.decimal or source.records is None:
        return
    try:
        with_points = read_part(data, data.source, replace(layout, decimal=".")).records
    except UserError:
        with_points = None
    require(
        with_points and np.array_equal(with_points.values, source.records.values, equal_nan=True),
        "Under differential privacy, no row may decide how numbers are read. If data of this "
        "kind has decimal commas, say so with --data.decimal ','",
    )
