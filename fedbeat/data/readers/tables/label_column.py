"""A table's column of labels."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from fedbeat.data.readers.checks import NO_LABEL
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.missing_codes import advise_on_codes, find_missing_labels
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, encode
from fedbeat.errors import require


def add_labels(source: Source, table: Table, column: str, layout: Layout) -> Source:
    """Return the source with its labels. Test or public data whose column is empty has none."""
    require(
        not table.is_nested(column),
        f"The column '{column}' holds lists: several labels in a row. Give --data.target "
        "labels, or keep one label in each.",
    )
    cells = table.strings(column)
    class_names = table.sheets[0].class_names.get(column, ())
    if class_names:
        cells = pc.if_else(pc.equal(cells, "-1"), "", cells)  # Hugging Face's mark for no label.
    labelled = source.with_labels(cells)
    if not labelled.classes:
        require(
            not layout.is_private,
            f"The column '{column}' of {source.name} is empty, so there are no labels to learn "
            "from. Fill it in, or name another column with --data.label_column. To have a trained "
            "model label these rows, use `fedbeat predict`.",
        )
        return source
    by_number = {str(number): name for number, name in enumerate(class_names)}
    classes = tuple(by_number.get(label, label) for label in labelled.classes)
    notices = labelled.notices
    if not layout.classes and (codes := find_missing_labels(classes, labelled.y)):
        finding = f"The label {' or '.join(codes)} is a class, though unlike the others"
        notices += (f"{finding}. {advise_on_codes(column, codes)}.",)
    return replace(labelled, classes=classes, notices=notices)


def number_labels(table: Table, column: str) -> np.ndarray:
    """Return a number for each row's label, [rows], and -1 where the row has none."""
    codes, names = encode(table.strings(column))
    is_label = np.array([bool(name) and not NO_LABEL.fullmatch(name) for name in names])
    return np.where(is_label[codes], codes, -1)
