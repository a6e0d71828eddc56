"""A reviewed audit file, as changes to the labels."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.matching import key_column, matched_rows, readings
from fedbeat.data.readers.tables.cells import Cells
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.numbers import read_numbers
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import Source, listed
from fedbeat.errors import UserError, require

log = logging.getLogger(__name__)

DROP = "drop"
# Nobody changes more than this share of the labels that the audit found sound, and this many.
MOST_SOUND_CHANGED, FEW_CHANGES = 0.2, 10
# A second review may correct so many labels that the first had changed.
FEW_STRANGERS = 2


@dataclass(frozen=True)
class Corrected:
    """For each row of the source: its label, or -1 if dropped, and whether someone checked it."""

    labels: Tensor
    is_checked: Tensor
    notice: str


def corrected(labels: Tensor, source: Source, path: Path) -> Corrected:
    """A row's new label is its cell under `corrected` or, where that is empty, under `label`.

    Only the first counts as checked. The second may just be older than the source's label.
    """
    require(path.is_file(), f"There is no file {path}.")
    sheet = _read(path)
    require(
        sheet.columns.keys() & {"corrected", "label"},
        f"{path} needs the columns row and corrected, as `fedbeat audit` writes them.",
    )
    lines = matched_rows(sheet, source)
    rows = {at: row for at, row in enumerate(lines) if row is not None}
    verdicts = _labels(sheet, "corrected", rows, source)
    unreviewed = {at: row for at, row in rows.items() if row not in verdicts}
    given = _labels(sheet, "label", unreviewed, source) | verdicts
    new, is_checked = labels.clone(), torch.zeros(len(labels), dtype=torch.bool)
    new[list(given)], is_checked[list(verdicts)] = new.new_tensor(list(given.values())), True
    changed = new != labels
    if not key_column(sheet, source):
        _require_same_order(sheet, path, rows, changed, labels, source)
    dropped = int((changed & (new < 0)).sum())
    notice = f"{path} changes {changed.sum() - dropped:,} labels, and drops {dropped:,} rows."
    if confirmed := int((is_checked & ~changed).sum()):
        notice += f" It confirms {confirmed:,} labels."
    if lost := len(lines) - len(rows):
        notice += f" {lost:,} of its rows are no longer in the data."
    if "corrected" in sheet.columns and len(unasked := (changed & ~is_checked).nonzero()[:, 0]):
        log.warning(
            "%s has no verdict but another `label` for %s. That label is used. If you have mended "
            "the source since the audit, delete those lines.",
            path, listed(map(source.where, unasked.tolist()), len(unasked)),
        )  # fmt: skip
    return Corrected(new, is_checked, notice)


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


def _labels(sheet: Sheet, column: str, rows: Mapping[int, int], source: Source) -> dict[int, int]:
    """By row, the class that a column gives. `rows` holds the row of each line to look at."""
    if column not in sheet.columns:
        return {}
    position = {DROP: -1} | {name: index for index, name in enumerate(source.classes)}
    cells, given = sheet.texts(column), dict[int, int]()
    for at, row in rows.items():
        if cells[at].strip():
            label = next((position[n] for n in readings(cells[at]) if n in position), None)
            if label is None:
                raise UserError(
                    f"'{cells[at]}' in {sheet.where(at)} is neither a class nor '{DROP}'."
                )
            if given.setdefault(row, label) != label:
                raise UserError(f"Row {row} gets a second, different label in {sheet.where(at)}.")
    return given


def _require_same_order(
    sheet: Sheet,
    path: Path,
    rows: Mapping[int, int],
    changed: Tensor,
    labels: Tensor,
    source: Source,
) -> None:
    """Lines that are matched by position would fit other rows just as well."""
    if "score" in sheet.columns:
        is_sound = read_numbers(Cells(sheet, "score", Layout())).values < 0.5
        sound = changed.numpy()[list(rows.values())][is_sound]
        require(
            sound.sum() <= max(FEW_CHANGES, MOST_SOUND_CHANGED * len(sound)),
            f"{path} would change {sound.sum():,} labels that the audit found sound. Has the data "
            "changed its order since? If you mean it, delete the column score.",
        )
    elif {"label", "corrected"} <= sheet.columns.keys():
        then, verdicts = sheet.texts("label"), sheet.texts("corrected")
        fits = [
            source.classes[labels[row]] in readings(then[at])
            for at, row in rows.items()
            if verdicts[at].strip() and then[at] != verdicts[at]
        ]
        require(
            fits.count(False) <= max(FEW_STRANGERS, MOST_SOUND_CHANGED * len(fits)),
            f"{fits.count(False):,} rows no longer have the label that {path} corrects. Has the "
            "data changed its order since? If you mean it, delete the column label.",
        )


def _read(path: Path) -> Sheet:
    try:
        return read_sheet(path, Layout(features=["row", "corrected"]))
    except UserError as error:
        if isinstance(error.__cause__, UnicodeDecodeError):
            raise UserError(f"{path} is not UTF-8. Save it as UTF-8 CSV, or as .xlsx.") from error
        raise
