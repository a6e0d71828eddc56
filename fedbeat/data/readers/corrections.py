"""A reviewed audit file, as changes to the labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.matching import key_column, matched_rows, readings
from fedbeat.data.readers.tables.cells import Cells
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.numbers import read_numbers
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require

DROP = "drop"
# Nobody changes more than this share of the labels that the audit found sound, and this many.
MOST_SOUND_CHANGED, FEW_CHANGES = 0.2, 10


@dataclass(frozen=True)
class Corrected:
    """For each row of the source: its label, or -1 if dropped, and whether someone checked it."""

    labels: Tensor
    is_checked: Tensor
    notice: str


def corrected(labels: Tensor, source: Source, path: Path) -> Corrected:
    """A row's new label is its cell under `corrected` or, where that is empty, under `label`.

    It counts as checked if the first is filled in, or if its label changes.
    """
    require(path.is_file(), f"There is no file {path}.")
    sheet = _read(path)
    verdicts = [sheet.texts(name) for name in ("corrected", "label") if name in sheet.columns]
    require(
        verdicts, f"{path} needs the columns row and corrected, as `fedbeat audit` writes them."
    )
    position = {DROP: -1} | {name: index for index, name in enumerate(source.classes)}
    lines = matched_rows(sheet, source)
    rows = {at: row for at, row in enumerate(lines) if row is not None}
    given, is_checked = dict[int, int](), torch.zeros(len(labels), dtype=torch.bool)
    for at, row in rows.items():
        if verdict := next((each[at] for each in verdicts if each[at].strip()), None):
            label = next((position[n] for n in readings(verdict) if n in position), None)
            if label is None:
                raise UserError(
                    f"'{verdict}' in {sheet.where(at)} is neither a class nor '{DROP}'."
                )
            if given.setdefault(row, label) != label:
                raise UserError(f"Row {row} gets a second, different label in {sheet.where(at)}.")
            if "corrected" in sheet.columns and verdicts[0][at].strip():
                is_checked[row] = True
    new = labels.clone()
    new[list(given)] = new.new_tensor(list(given.values()))
    changed = (new != labels).numpy()
    if "score" in sheet.columns and not key_column(sheet, source):
        sound = changed[list(rows.values())][
            read_numbers(Cells(sheet, "score", Layout())).values < 0.5
        ]
        require(
            sound.sum() <= max(FEW_CHANGES, MOST_SOUND_CHANGED * len(sound)),
            f"{path} would change {sound.sum():,} labels that the audit found sound. Has the data "
            "changed its order since? If you mean it, delete the column score.",
        )
    dropped = np.count_nonzero(changed & (new < 0).numpy())
    notice = f"{path} changes {changed.sum() - dropped:,} labels, and drops {dropped:,} rows."
    if confirmed := int((is_checked & (new == labels)).sum()):
        notice += f" It confirms {confirmed:,} labels."
    if lost := len(lines) - len(rows):
        notice += f" {lost:,} of its rows are no longer in the data."
    return Corrected(new, is_checked | (new != labels), notice)


def is_reviewed(path: Path, known: Mapping[int, tuple[str, str]]) -> bool:
    """Whether this file has other labels or verdicts than these, which are by row."""
    if not path.is_file() or not path.stat().st_size:
        return False
    try:
        sheet = _read(path)
        columns = [sheet.texts(name) for name in ("row", "label", "corrected")]
        return any(
            known[int(row)][0] not in readings(label)
            or (verdict.strip() and known[int(row)][1] not in readings(verdict))
            for row, label, verdict in zip(*columns, strict=True)
        )
    except (KeyError, ValueError):
        return True  # It is not as an audit left it.


def _read(path: Path) -> Sheet:
    try:
        return read_sheet(path, Layout(features=["row", "corrected"]))
    except UserError as error:
        if isinstance(error.__cause__, UnicodeDecodeError):
            raise UserError(f"{path} is not UTF-8. Save it as UTF-8 CSV, or as .xlsx.") from error
        raise
