"""A reviewed audit file, as changes to the labels."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.cells import Cells
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.numbers import read_numbers
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import Source, name_of
from fedbeat.errors import UserError, require

DROP = "drop"
# Nobody changes more than this share of the labels that the audit found sound, and this many.
MOST_SOUND_CHANGED, FEW_CHANGES = 0.2, 10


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
    rows, given = _rows(sheet, source), dict[int, int]()
    for at, row in enumerate(rows):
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
    if "score" in sheet.columns and not source.keys:
        sound = changed[rows][read_numbers(Cells(sheet, "score", Layout())).values < 0.5]
        require(
            sound.sum() <= max(FEW_CHANGES, MOST_SOUND_CHANGED * len(sound)),
            f"{path} would change {sound.sum():,} labels that the audit found sound. Has the data "
            "changed its order since? If you mean it, delete the column score.",
        )
    dropped = np.count_nonzero(changed & (new < 0).numpy())
    return new, f"{path} changes {changed.sum() - dropped:,} labels, and drops {dropped:,} rows."


def is_reviewed(path: Path, labels: Mapping[int, str]) -> bool:
    """Whether this file has verdicts, or other labels than these, which are by row."""
    if not path.is_file() or not path.stat().st_size:
        return False
    try:
        sheet = _read(path)
        columns = [sheet.texts(name) for name in ("row", "label", "corrected")]
        return any(
            verdict.strip() or labels.get(int(row)) not in _readings(label)
            for row, label, verdict in zip(*columns, strict=True)
        )
    except (KeyError, ValueError):
        return True  # It is not as an audit left it.


def _rows(sheet: Sheet, source: Source) -> list[int]:
    """Each line's row in the source, which must still have that line's file and id."""
    known = source.keys
    cells = {name: sheet.texts(name) for name in known.keys() & sheet.columns.keys()}
    rows = []
    for at, cell in enumerate(map(name_of, sheet.texts("row"))):
        if not (cell.isdecimal() and (row := int(cell)) < len(source)):
            raise UserError(f"'{cell}' in {sheet.where(at)} is no row of {source.name}.")
        for name, own in cells.items():
            if own[at].strip() and not _is_same(known[name][row], own[at]):
                raise UserError(
                    f"Row {row} of {source.name} has the {name} '{known[name][row]}', but "
                    f"{sheet.where(at)} has '{own[at]}'. Has the data changed since the audit?"
                )
        rows.append(row)
    return rows


def _is_same(key: object, cell: str) -> bool:
    """A spreadsheet takes the zeros off an id like 007, and rounds a long one."""
    name = name_of(key)
    if name in _readings(cell):
        return True
    try:
        return float(name) == float(cell) or (
            len(name) > 11 and abs(float(cell) / float(name) - 1) < 1e-2
        )
    except (ValueError, ZeroDivisionError):
        return False


def _read(path: Path) -> Sheet:
    try:
        return read_sheet(path, Layout(features=["row", "corrected"]))
    except UserError as error:
        if isinstance(error.__cause__, UnicodeDecodeError):
            raise UserError(f"{path} is not UTF-8. Save it as UTF-8 CSV, or as .xlsx.") from error
        raise


def _readings(cell: str) -> tuple[str, str]:
    """As it stands, and without the apostrophe that keeps it from being a formula."""
    return name_of(cell), name_of(cell.removeprefix("'"))
