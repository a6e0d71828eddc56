"""Which row a line without a fingerprint refers to, by its id or its number.

Such lines are written by hand, or come from fedbeat 0.2 or earlier. A number fits a stranger as
well as its own row, so all else that the lines hold is checked against the source.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from fedbeat.data.source import Source, name_of
from fedbeat.data.verdicts.lines import Line
from fedbeat.errors import UserError, require

EXCEL_DIGITS = 15
SCIENTIFIC = re.compile(r"\d[.,]?\d*e\+?\d\d", re.IGNORECASE)
# Labels may differ here and there, as mended ones do. Rows have moved if over this share of the
# labels differs: in all lines, or in at least so many lines of one class or from some row on.
MOST_MISFITS, FEW_MISFITS = 0.3, 3
# So many labels that all fit show that rows are in their places, in data that has changed.
ENOUGH_LABELS = 10


def find_rows(
    lines: Sequence[Line],
    source: Source,
    labels: Sequence[str],
    has_running_ids: bool,
    is_unchanged: Callable[[], bool | None],
) -> list[int | None]:
    """Return each line's row, or None if its id is gone. Refuse data that has visibly changed.

    Args:
        labels: Each row's class before any review.
        is_unchanged: Tells whether the data is that of the earlier run, or None without one.
    """
    is_image = source.records is None and not source.is_text  # A table's file names no one row.
    names = [source.id_column, *["file"] * is_image]
    column = next((name for name in names if name in source.keys and name in lines[0].cells), None)
    rows = _find_by_id(lines, source, column) if column else _find_by_number(lines, source)
    found = sorted(
        ((row, line) for row, line in zip(rows, lines, strict=True) if row is not None),
        key=lambda pair: -pair[0],
    )
    require(
        found,
        f"{source.name} has no {column} of the corrections, such as that in {lines[0].where}. Is "
        "it the same data?",
    )
    if column is None or (has_running_ids and column != "file"):
        _require_same_numbering(found, source, labels, is_unchanged())
    else:
        _require_same_ids(found, labels)
    return rows


def _find_by_number(lines: Sequence[Line], source: Source) -> list[int | None]:
    require(
        "row" in lines[0].cells,
        f"The corrections need the column fingerprint or row, or an id that {source.name} has too.",
    )
    rows = [line.position(source) for line in lines]
    owners = {
        column: [name_of(cell) for cell in np.asarray(cells[column])]
        for column, cells in (("file", source.keys), ("client", source.fields))
        if column in cells
    }
    known = {column: set(names) for column, names in owners.items()}
    for line, row in zip(lines, rows, strict=True):
        if row is None:
            raise UserError(f"'{line['row']}' in {line.where} is no row of {source.name}.")
        for column, names in owners.items():
            # Clients that were drawn by chance have names that the source does not know.
            if (name := line.find(column, known[column])) not in (None, names[row]):
                _refuse(f"Row {row} is no longer in {name}, as {line.where} says")
    return rows


def _find_by_id(lines: Sequence[Line], source: Source, column: str) -> list[int | None]:
    """Each client may count its ids from 1, so a line that names a client is sought there alone."""
    ids = [name_of(cell) for cell in np.asarray(source.keys[column])]
    clients = [name_of(name) for name in source.fields.get("client", [""] * len(ids))]
    exact, resaved = defaultdict(list), defaultdict(list)
    for row, (own_id, client) in enumerate(zip(ids, clients, strict=True)):
        for owner in (client, None):
            exact[own_id, owner].append(row)
            resaved[_as_resaved(own_id), owner].append(row)
    known_ids, known_clients = set(ids), set(clients) - {""}
    # One id that a spreadsheet would have changed shows that none has saved this file.
    is_intact = any(_as_resaved(line[column]) != line[column] for line in lines)
    rows, doubtful, has_moved = list[int | None](), list[tuple[Line, bool]](), False
    for line in lines:
        cell, position = line.find(column, known_ids) or line[column], line.position(source)
        found = (exact if is_intact else resaved)[cell, line.find("client", known_clients)]
        if len(found) > 1 and cell:
            doubtful.append((line, position in found))
        elif not cell or (not found and SCIENTIFIC.fullmatch(cell)):
            fits = position is not None and (not cell or _rounds_to(ids[position], cell))
            doubtful.append((line, fits))
        else:
            position = found[0] if found else None
            has_moved |= position not in (None, line.position(source))
        rows.append(position)
    for line, fits in doubtful:  # Only its number can tell, and only if no row has moved.
        require(
            fits and not has_moved,
            f"'{line[column]}' in {line.where} does not name one row of {source.name}. Ids must be "
            f"distinct, and saved as text: Excel rounds to {EXCEL_DIGITS} digits.",
        )
    return rows


def _as_resaved(cell: str) -> str:
    """Return an id as a spreadsheet saves it: without leading zeros, and a long one rounded."""
    if not cell.isdecimal():
        return cell
    digits = cell.lstrip("0") or "0"
    return digits[:EXCEL_DIGITS].ljust(len(digits), "0")


def _rounds_to(own_id: str, cell: str) -> bool:
    return (
        own_id.isdecimal() and abs(float(cell.replace(",", ".")) - int(own_id)) < int(own_id) / 100
    )


def _require_same_ids(found: Sequence[tuple[int, Line]], labels: Sequence[str]) -> None:
    """Refuse ids that many labels contradict. A label that is the verdict now was just mended."""
    witnesses = [(row, line) for row, line in found if _given_label(line)]
    misfits = [
        line
        for row, line in witnesses
        if labels[row] not in (_given_label(line), line["corrected"])
    ]
    unmended = sum(labels[row] != line["corrected"] for row, line in witnesses)
    if len(misfits) >= max(FEW_MISFITS, MOST_MISFITS * unmended):
        _refuse(f"The row of {misfits[0].where} has another label now, as many rows have")


def _require_same_numbering(
    found: Sequence[tuple[int, Line]],
    source: Source,
    labels: Sequence[str],
    is_unchanged: bool | None,
) -> None:
    """Refuse lines whose rows no longer have the labels that they had. The last row comes first."""
    witnesses = [(row, line, label) for row, line in found if (label := _given_label(line))]
    confirmed = [
        (row, line, line["label"])
        for row, line in found
        if line["corrected"] and line["corrected"] == line["label"] and not _given_label(line)
    ]
    if not is_unchanged and len(witnesses) < FEW_MISFITS:
        witnesses = sorted(witnesses + confirmed, key=lambda witness: -witness[0])
    given = np.array([label for _, _, label in witnesses], object)
    misfits = np.array([labels[row] != label for row, _, label in witnesses], bool)
    counts = [(misfits[given == label].sum(), (given == label).sum()) for label in set(given)]
    counts += zip(misfits.cumsum(), range(1, len(misfits) + 1), strict=True)
    has_cluster = any(some >= max(FEW_MISFITS, MOST_MISFITS * total) for some, total in counts)
    is_suspect = {True: False, None: has_cluster, False: misfits.any()}[is_unchanged]
    if is_suspect or misfits.sum() > MOST_MISFITS * len(misfits):
        _refuse(
            f"Rows of {source.name} no longer have the label that the corrections show: "
            f"{misfits.sum():,}, such as that of {witnesses[misfits.argmax()][1].where}"
        )
    fitting = {row for row, _, label in (*witnesses, *confirmed) if labels[row] == label}
    if is_unchanged is False and len(fitting) < ENOUGH_LABELS:
        _refuse(f"{source.name} has changed since the earlier run")


def _given_label(line: Line) -> str:
    """Return the label that the source gave the line's row, or "" if the line leaves that open.

    Under `label` may stand a reviewer's edit, or the verdict of an earlier round, which scores 0.
    """
    try:
        score = float(line["score"].replace(",", "."))
    except ValueError:
        score = 0
    if 0 < score < 0.5 and line["suggested"]:
        return line["suggested"]  # A label that is probably right is also the suggestion.
    is_new_verdict = line["corrected"] and (score > 0 or line["corrected"] != line["label"])
    return line["label"] if is_new_verdict else ""


def _refuse(finding: str) -> NoReturn:
    raise UserError(
        f"{finding}. Lines without a fingerprint cannot follow rows that may have moved. Train "
        "with them on the data that they were made from, and update that run with --init_from. If "
        "they are of this data, copy the verdicts into a new audit of it."
    )
