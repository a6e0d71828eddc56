"""Finding the row of a line that has no fingerprint, by the line's id or row number.

People type such lines, and old audits have them. A row number fits any row that has moved into its
place, so all else that the lines hold is checked against the source.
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
# A few labels may differ because they were mended. Rows have moved if over this share differs in
# all lines, or in at least MIN_MISMATCHES lines of one class or from some row on.
MAX_MISMATCH_SHARE, MIN_MISMATCHES = 0.3, 3
# In data that has changed, this many matching labels show that the rows are in their places.
MIN_MATCHING_LABELS = 10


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
    matched = sorted(
        ((row, line) for row, line in zip(rows, lines, strict=True) if row is not None),
        key=lambda pair: -pair[0],
    )
    require(
        matched,
        f"{source.name} has no {column} of the corrections, such as that in {lines[0].where}. Is "
        "it the same data?",
    )
    if column is None or (has_running_ids and column != "file"):
        _require_same_numbering(matched, source, labels, is_unchanged())
    else:
        _require_same_ids(matched, labels)
    return rows


def _find_by_number(lines: Sequence[Line], source: Source) -> list[int | None]:
    require(
        "row" in lines[0].cells,
        f"The corrections need the column fingerprint or row, or an id that {source.name} has too.",
    )
    rows = [line.position(source) for line in lines]
    names_by_column = {
        column: [name_of(cell) for cell in np.asarray(cells[column])]
        for column, cells in (("file", source.keys), ("client", source.fields))
        if column in cells
    }
    known_names = {column: set(names) for column, names in names_by_column.items()}
    for line, row in zip(lines, rows, strict=True):
        if row is None:
            raise UserError(f"'{line['row']}' in {line.where} is no row of {source.name}.")
        for column, names in names_by_column.items():
            # Clients that were drawn by chance have names that the source does not know.
            if (name := line.find(column, known_names[column])) not in (None, names[row]):
                _refuse(f"Row {row} is no longer in {name}, as {line.where} says")
    return rows


def _find_by_id(lines: Sequence[Line], source: Source, column: str) -> list[int | None]:
    """Return each line's row. Clients may share ids, so a line's client narrows the search."""
    ids = [name_of(cell) for cell in np.asarray(source.keys[column])]
    clients = [name_of(name) for name in source.fields.get("client", [""] * len(ids))]
    rows_by_id, rows_by_resaved_id = defaultdict(list), defaultdict(list)
    for row, (row_id, client) in enumerate(zip(ids, clients, strict=True)):
        for scope in (client, None):
            rows_by_id[row_id, scope].append(row)
            rows_by_resaved_id[_as_resaved(row_id), scope].append(row)
    known_ids, known_clients = set(ids), set(clients) - {""}
    # One id that a spreadsheet would have changed shows that none has saved this file.
    is_intact = any(_as_resaved(line[column]) != line[column] for line in lines)
    index = rows_by_id if is_intact else rows_by_resaved_id
    rows: list[int | None] = []
    ambiguous: list[tuple[Line, bool]] = []  # With whether the line's row number fits its id.
    has_moved = False
    for line in lines:
        cell, position = line.find(column, known_ids) or line[column], line.position(source)
        candidates = index[cell, line.find("client", known_clients)]
        if len(candidates) > 1 and cell:
            ambiguous.append((line, position in candidates))
        elif not cell or (not candidates and SCIENTIFIC.fullmatch(cell)):
            fits = position is not None and (not cell or _rounds_to(ids[position], cell))
            ambiguous.append((line, fits))
        else:
            position = candidates[0] if candidates else None
            has_moved |= position not in (None, line.position(source))
        rows.append(position)
    for line, fits in ambiguous:  # Only its number can tell, and only if no row has moved.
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


def _rounds_to(row_id: str, cell: str) -> bool:
    """Return whether a cell such as 7.3E+15 is within 1% of a numeric id."""
    if not row_id.isdecimal():
        return False
    return abs(float(cell.replace(",", ".")) - int(row_id)) < int(row_id) / 100


def _require_same_ids(matched: Sequence[tuple[int, Line]], labels: Sequence[str]) -> None:
    """Refuse ids that many labels contradict. A label that is the verdict now was just mended."""
    evidence = [(row, line) for row, line in matched if _label_at_audit(line)]
    mismatches = [
        line
        for row, line in evidence
        if labels[row] not in (_label_at_audit(line), line["corrected"])
    ]
    unmended = sum(labels[row] != line["corrected"] for row, line in evidence)
    if len(mismatches) >= max(MIN_MISMATCHES, MAX_MISMATCH_SHARE * unmended):
        _refuse(f"The row of {mismatches[0].where} has another label now, as many rows have")


def _require_same_numbering(
    matched: Sequence[tuple[int, Line]],
    source: Source,
    labels: Sequence[str],
    is_unchanged: bool | None,
) -> None:
    """Refuse lines whose rows have other labels now. `matched` starts with the last row."""
    evidence = [(row, line, label) for row, line in matched if (label := _label_at_audit(line))]
    confirmed = [
        (row, line, line["label"])
        for row, line in matched
        if line["corrected"] and line["corrected"] == line["label"] and not _label_at_audit(line)
    ]
    if not is_unchanged and len(evidence) < MIN_MISMATCHES:
        evidence = sorted(evidence + confirmed, key=lambda item: -item[0])
    audited = np.array([label for _, _, label in evidence], object)
    mismatches = np.array([labels[row] != label for row, _, label in evidence], bool)
    counts = [
        (mismatches[audited == label].sum(), (audited == label).sum()) for label in set(audited)
    ]
    counts += zip(mismatches.cumsum(), range(1, len(mismatches) + 1), strict=True)
    has_cluster = any(
        count >= max(MIN_MISMATCHES, MAX_MISMATCH_SHARE * total) for count, total in counts
    )
    is_suspect = {True: False, None: has_cluster, False: mismatches.any()}[is_unchanged]
    if is_suspect or mismatches.sum() > MAX_MISMATCH_SHARE * len(mismatches):
        _refuse(
            f"Rows of {source.name} no longer have the label that the corrections show: "
            f"{mismatches.sum():,}, such as that of {evidence[mismatches.argmax()][1].where}"
        )
    matching_rows = {row for row, _, label in (*evidence, *confirmed) if labels[row] == label}
    if is_unchanged is False and len(matching_rows) < MIN_MATCHING_LABELS:
        _refuse(f"{source.name} has changed since the earlier run")


def _label_at_audit(line: Line) -> str:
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
