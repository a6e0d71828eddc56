"""A reviewed audit file, as changes to the labels."""

from pathlib import Path

import numpy as np
from torch import Tensor

from fedbeat.data.layout import Layout
from fedbeat.data.readers.formats import read_sheet
from fedbeat.data.readers.sheet import Sheet
from fedbeat.data.source import Source, name_of
from fedbeat.errors import UserError, require

DROP = "drop"


def corrected(labels: Tensor, source: Source, path: Path) -> tuple[Tensor, str]:
    """The labels after the file's changes, with -1 for a dropped row, and a notice.

    A row's new label is its cell under `corrected` or, where that is empty, under `label`.
    """
    require(path.is_file(), f"There is no file {path}.")
    sheet = _read(path)
    verdicts = [sheet.texts(name) for name in ("corrected", "label") if name in sheet.columns]
    require(
        "row" in sheet.columns and verdicts,
        f"{path} needs the columns row and corrected, as `fedbeat audit` writes them.",
    )
    position = {DROP: -1} | {name: index for index, name in enumerate(source.classes)}
    keys = {name: sheet.texts(name) for name in source.keys.keys() & sheet.columns.keys()}
    given: dict[int, int] = {}
    for at, cell in enumerate(map(name_of, sheet.texts("row"))):
        if not (cell.isdecimal() and (row := int(cell)) < len(source)):
            raise UserError(f"'{cell}' in {sheet.where(at)} is no row of {source.name}.")
        for name, cells in keys.items():
            if name_of(source.keys[name][row]) not in _readings(cells[at]):
                raise UserError(
                    f"Row {row} of {source.name} has the {name} '{source.keys[name][row]}', but "
                    f"{sheet.where(at)} has '{cells[at]}'. Has the data changed since the audit?"
                )
        if verdict := next((each[at] for each in verdicts if each[at].strip()), None):
            label = next((position[n] for n in _readings(verdict) if n in position), None)
            if label is None:
                raise UserError(
                    f"'{verdict}' in {sheet.where(at)} is neither a class nor '{DROP}'."
                )
            if given.setdefault(row, label) != label:
                raise UserError(f"Row {row} gets a second, different label in {sheet.where(at)}.")
    new = labels.clone()
    new[list(given)] = new.new_tensor(list(given.values()))
    changed = (new != labels).numpy()
    dropped = np.count_nonzero(changed & (new < 0).numpy())
    return new, f"{path} changes {changed.sum() - dropped:,} labels, and drops {dropped:,} rows."


def is_reviewed(path: Path) -> bool:
    """Whether this is an audit file that somebody has written verdicts into."""
    if not path.is_file() or not path.stat().st_size:
        return False
    sheet = _read(path)
    return "corrected" in sheet.columns and any(map(str.strip, sheet.texts("corrected")))


def _read(path: Path) -> Sheet:
    return read_sheet(path, Layout(features=["row", "corrected"]))


def _readings(cell: str) -> tuple[str, str]:
    """As it stands, and without the apostrophe that keeps it from being a formula."""
    return name_of(cell), name_of(cell.removeprefix("'"))
