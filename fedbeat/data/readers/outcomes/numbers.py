"""A column of measurements or of times, which is parsed as a feature would be."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from fedbeat.data.inputs.tabular import Column
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.cells import Cells, ParsedColumn
from fedbeat.data.readers.tables.column_types import infer_type
from fedbeat.data.readers.tables.features import declared_column, read_column
from fedbeat.data.readers.tables.table import Table
from fedbeat.errors import require

# Beside a feature's gaps, these cells say that a row has no outcome.
NO_OUTCOME = ("unlabelled", "unlabeled", "no label", "no_label", "nolabel")


def read_measurements(table: Table, name: str, layout: Layout) -> ParsedColumn:
    """Parse a column of numbers, with NaN for a gap. Refuse any cell that is neither."""
    require(
        not table.is_nested(name),
        f"The column '{name}' holds lists, not numbers. For several labels in a row, give "
        "--data.target labels.",
    )
    layout = replace(layout, gap_codes=(*layout.gap_codes, *NO_OUTCOME))
    kind = infer_type([Cells(sheet, name, layout) for sheet in table.sheets], None)
    require(
        kind != "date",
        f"The column '{name}' holds dates. An outcome is a number, such as the days from the "
        "start to that date.",
    )
    known = declared_column(name, layout) if name in layout.declared else None
    if layout.outcome_unit:
        known = Column(name, None, "amount", layout.outcome_unit)
    if not (known and known.type in ("number", "amount")):
        has_new_unit = kind == "amount" and layout.is_private
        known = Column(name, None, "amount" if has_new_unit else "number")
    _, parsed = read_column(table, name, layout, known)
    if all(pa.types.is_float32(sheet.columns[name].type) for sheet in table.sheets):
        # Through their shortest digits, so that 24.45 does not become 24.450000762939453.
        digits = pa.array(parsed.values.astype(np.float32)).cast(pa.string())
        parsed = parsed._replace(values=digits.cast(pa.float64()).to_numpy())
    return parsed


def format_numbers(values: np.ndarray) -> list[str]:
    """Write each number in the fewest digits that give it back, such as 24.45 or 154000."""
    return [repr(value).removesuffix(".0") for value in (values + 0.0).tolist()]  # -0 becomes 0.
