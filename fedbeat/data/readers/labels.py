"""Files that hold only labels, row for row with a data set, such as CIFAR-10N's."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbeat.data.readers.files import is_data_file
from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.npz import read_arrays
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, encode, name_of
from fedbeat.errors import UserError, require

TRUE_LABELS = "clean_label"
# How `numpy.savetxt` writes even whole numbers.
_EXPONENT_FORM = re.compile(r"\d(\.\d+)?[eE]\+?\d{1,2}")

_RECONSTRUCT = np.empty(0).__reduce__()[0]
# What a pickled dict of integer arrays refers to, under NumPy 1's name and NumPy 2's.
_SAFE_GLOBALS: list[Any] = [
    _RECONSTRUCT,
    (_RECONSTRUCT, "numpy.core.multiarray._reconstruct"),
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"]},
]


def read_labels(path: Path, key: str, source: Source, encoding: str | None = None) -> np.ndarray:
    """Return a file's labels as positions in the source's classes, [N], and -1 for any other.

    The file is a table, an .npz, or a dict of positions that `torch.save` wrote. Its rows are
    matched by id if both have ids, and else by their order.
    """
    require(path.is_file(), f"There is no file {path}.")
    if is_data_file(path):
        key = normalize_name(key)
        columns = _read_columns(path, Layout(encoding=encoding, features=[key, TRUE_LABELS]))
    else:
        columns = _read_torch_file(path)
    require(key in columns, f"{path} has no '{key}'. It has: {', '.join(columns)}.")
    rows = _match_ids(path, columns, source)

    def positions(name: str) -> np.ndarray:
        cells = columns[name]
        require(
            cells.ndim == 1 and (rows is not None or len(cells) == len(source)),
            f"The labels in {path} do not line up with {source.name}: {name} has shape "
            f"{list(cells.shape)}, and needs one label for each of {len(source):,} rows.",
        )
        cells = cells if rows is None else cells[rows]
        return class_positions(cells, source) if is_data_file(path) else cells

    labels = positions(key)
    if TRUE_LABELS in columns:
        for row in np.flatnonzero(positions(TRUE_LABELS) != source.y)[:1]:
            raise UserError(
                f"The labels in {path} do not line up with {source.name}: its {TRUE_LABELS} is not "
                f"the label of {source.where(int(row))}. They need the same rows and classes."
            )
    return labels


def class_positions(cells: np.ndarray, source: Source) -> np.ndarray:
    """Return the position of each cell's class, and -1 for a cell that names no class."""
    codes, names = encode(cells)
    position = {name: index for index, name in enumerate(source.classes)}
    names = tuple(
        name_of(float(name)) if name not in position and _EXPONENT_FORM.fullmatch(name) else name
        for name in names
    )
    if position.keys().isdisjoint(names):  # Numbers, in a source whose classes have names.
        position = {str(index): index for index in position.values()}
    return np.array([position.get(name, -1) for name in names])[codes]


def _read_columns(path: Path, layout: Layout) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".npz":
        arrays = read_arrays(path).items()
        return {name: cells[:, 0] if cells.shape[1:] == (1,) else cells for name, cells in arrays}
    table = Table([read_sheet(path, layout)])
    table.sheets[0].require_unrepeated(layout.features or ())
    return {name: table.texts(name) for name in table.names if not table.is_nested(name)}


def _match_ids(path: Path, columns: dict[str, np.ndarray], source: Source) -> list[int] | None:
    """Return the file's row for each of the source's, or None if no ids tell rows apart."""
    name = source.id_column or ""
    if name not in columns or name not in source.keys:
        return None
    source_ids = [name_of(cell) for cell in np.asarray(source.keys[name])]
    if len(set(source_ids)) < len(source_ids):
        return None
    row_of = {name_of(cell): row for row, cell in enumerate(columns[name])}
    require(len(row_of) == len(columns[name]), f"{path} has one {name} in several rows.")
    missing = [cell for cell in source_ids if cell not in row_of]
    require(not missing, f"{path} has no label for {len(missing):,} ids, such as {missing[:3]}.")
    return [row_of[cell] for cell in source_ids]


def _read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Read a dict of integer arrays that `torch.save` wrote, without running any of its code."""
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            content = torch.load(path, weights_only=True)
        return {name: np.asarray(labels, dtype=np.int64) for name, labels in content.items()}
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise UserError(
            f"{path} is not a dict of integer arrays saved by torch.save, nor named as a table "
            "or an .npz."
        ) from error
