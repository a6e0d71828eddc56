"""Turning the lines of a review into changes to the labels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedbeat.data.source import Source
from fedbeat.data.verdicts.checks import Checks, Draw
from fedbeat.data.verdicts.fingerprints import Fingerprint, Fingerprinter, hash_label
from fedbeat.data.verdicts.lines import DROP, Line
from fedbeat.data.verdicts.matching import Matcher
from fedbeat.data.verdicts.notation import Notation
from fedbeat.data.verdicts.without_fingerprints import find_rows
from fedbeat.errors import require
from fedbeat.listing import format_list
from fedbeat.notices import Serious

log = logging.getLogger(__name__)


class Correction(NamedTuple):
    """A row's new outcome, or DROP. A verdict is checked, and an edited `label` is not.

    Args:
        given: The outcome that the row had when it was first checked.
        draw: How it came to be checked, if its line says so.
    """

    label: str
    is_checked: bool
    given: str
    draw: Draw | None = None

    def after(self, older: "Correction") -> "Correction":
        """Return what holds once this correction follows another of the same row."""
        if not older.is_checked:
            return self
        return older._replace(label=self.label) if self.is_checked else older


@dataclass(frozen=True)
class Corrector:
    """Reads reviews against one source, whose `labels` [N] are those before any review.

    Args:
        run_names: The tags of the earlier run, which verdicts may give though no row has them.
    """

    source: Source
    labels: Tensor
    fingerprinter: Fingerprinter
    run_names: Sequence[str] = ()

    @cached_property
    def notation(self) -> Notation:
        return Notation.of(self.source, self.run_names, self.fingerprinter.layout.decimal)

    def read(
        self, lines: Sequence[Line], is_unchanged: Callable[[], bool | None]
    ) -> tuple[dict[int, Correction], int]:
        """Return the corrections by row, and the number of verdicts that match no row.

        `is_unchanged` tells whether the data is that of the earlier run, or None without one.
        """
        fingerprints = _read_fingerprints(lines)
        row_of_line = self._match_fingerprints(lines, fingerprints)
        if indices := [index for index, parsed in enumerate(fingerprints) if parsed is None]:
            bare_lines = [self._respell(lines[index]) for index in indices]
            has_running_ids = self.fingerprinter.has_running_ids
            rows = find_rows(
                bare_lines, self.source, self._row_classes, has_running_ids, is_unchanged
            )
            row_of_line.update(zip(indices, rows, strict=True))
        corrections, unmatched = dict[int, Correction](), []
        for index, (line, fingerprint) in enumerate(zip(lines, fingerprints, strict=True)):
            row = row_of_line.get(index)
            if row is None or not self._row_classes[row]:
                if line["corrected"] or self._is_label_edited(line, fingerprint):
                    unmatched.append(line)
            elif new := self._read_correction(line, fingerprint, row):
                old = corrections.setdefault(row, new)
                require(
                    old.label == new.label or old.is_checked != new.is_checked,
                    f"Row {row} gets a second, different label in {line.where}.",
                )
                corrections[row] = new if new.is_checked and not old.draw else old
        if unmatched:
            log.warning(
                Serious(
                    "Verdicts that match no row of %s, and are not used: %s. Their rows are gone, "
                    "changed or skipped, or cannot be told from equal rows. They are in %s."
                ),
                self.source.name,
                f"{len(unmatched):,}",
                self._list_lines(unmatched),
            )
        return corrections, len(unmatched)

    def drop_lost_classes(self, lines: Sequence[Line]) -> list[Line]:
        """Leave out, with a warning, the kept verdicts for a class that the data no longer has."""
        usable, lost = list[Line](), list[Line]()
        for line in lines:
            label = self.notation.find(line, "corrected") or self.notation.find(line, "label")
            (usable if label else lost).append(line)
        if lost:
            log.warning(
                "Verdicts for a class that %s no longer has are not used: %s. They are in %s.",
                self.source.name, f"{len(lost):,}", self._list_lines(lost),
            )  # fmt: skip
        return usable

    def with_outcomes(self, corrections: Mapping[int, Correction]) -> "Corrector":
        """Return the corrector of the same rows, with these verdicts' new outcomes appended."""
        outcomes = dict.fromkeys(self.source.classes)
        for correction in corrections.values():
            for outcome in (correction.label, correction.given):
                if outcome != DROP or DROP in self.notation.names:
                    outcomes[outcome] = None
        tags = tuple(self.notation.names) if self.source.target == "labels" else ()
        return replace(self, source=replace(self.source, classes=tuple(outcomes), tags=tags))

    def apply(self, corrections: Mapping[int, Correction], name: str) -> Checks:
        """Return the labels, with -1 for a dropped row, and how they were checked."""
        labels = self.labels.clone()
        labels[list(corrections)] = labels.new_tensor(
            [self._class_indices[correction.label] for correction in corrections.values()]
        )
        draws = {row: verdict.draw for row, verdict in corrections.items() if verdict.draw}
        given = labels.clone()
        given[list(draws)] = given.new_tensor(
            [self._class_indices[corrections[row].given] for row in draws]
        )
        checks = Checks.of(labels, given, draws)
        changed, is_checked = labels != self.labels, checks.is_checked
        dropped = int((changed & (labels < 0)).sum())
        confirmed = int((is_checked & ~changed).sum())
        log.info(
            "%s changes %s labels, and drops %s rows. It confirms %s labels.",
            name, f"{changed.sum() - dropped:,}", f"{dropped:,}", f"{confirmed:,}",
        )  # fmt: skip
        if edited := (changed & ~is_checked).nonzero()[:, 0].tolist():
            log.warning(
                "%s has no verdict but another `label` for %s. That label is used, as unchecked.",
                name, format_list(edited, self.source.where),
            )  # fmt: skip
        return checks

    def _match_fingerprints(
        self, lines: Sequence[Line], fingerprints: Sequence[Fingerprint | None]
    ) -> dict[int, int | None]:
        """Return the row for each line's index. Audits of two exports may cover other columns."""
        by_columns: dict[int, dict[int, Fingerprint]] = defaultdict(dict)
        rows: dict[int, int | None] = {}
        for index, fingerprint in enumerate(fingerprints):
            if fingerprint:
                by_columns[fingerprint.columns][index] = fingerprint
        for columns, reviewed in by_columns.items():
            if (current := self.fingerprinter.compute_over(columns)) is None:
                log.warning(
                    "%s lacks a column that it had at the audit of %s. Put it back under its old "
                    "name. --data.ignore keeps it from the model.",
                    self.source.name, lines[min(reviewed)].where,
                )  # fmt: skip
                continue
            with_positions = {
                line_index: (recorded, lines[line_index].position(self.source))
                for line_index, recorded in reviewed.items()
            }
            matcher = Matcher(
                list(with_positions.values()), current, self.fingerprinter.has_running_ids
            )
            rows |= {index: matcher.find(*pair) for index, pair in with_positions.items()}
        return rows

    def _read_correction(
        self, line: Line, recorded: Fingerprint | None, row: int
    ) -> Correction | None:
        """Return the change that a line asks for, or None if its label is unchanged or stale."""
        column = "corrected" if line["corrected"] else "label"
        source_label = self.source.classes[self.source.y[row]]
        is_mended = recorded and recorded.label != hash_label(source_label)
        current = self._row_classes[row]
        shown = self._find_outcome(line, "label", current)
        if column == "label":
            is_same = not line["label"] or line.find("label", {current}) or shown == current
            if is_same or (is_mended and not self._is_label_edited(line, recorded)):
                return None
        # A verdict such as `keep` refers to the label that its reviewer saw.
        label = self.notation.read(line, column, shown or current)
        given = self._find_outcome(line, "given", current) or (is_mended and shown)
        is_checked = column == "corrected"
        draw = Draw.parse(line["draw"]) if is_checked else None
        return Correction(label, is_checked, given or current, draw)

    def _find_outcome(self, line: Line, column: str, current: str) -> str | None:
        """Return the outcome in a cell, or None if it holds none or asks to drop the row."""
        outcome = self.notation.find(line, column, current)
        return None if outcome == DROP and DROP not in self.notation.names else outcome

    def _is_label_edited(self, line: Line, recorded: Fingerprint | None) -> bool:
        """Return whether the reviewer has changed the line's `label`, as far as the line shows."""
        if recorded is None:
            return "corrected" not in line.cells
        spellings = line["label"], line.cells.get("label", ""), self._respell(line)["label"]
        return bool(line["label"]) and recorded.label not in map(hash_label, spellings)

    def _respell(self, line: Line) -> Line:
        """Return the line with its outcomes in the form in which the source has them."""
        label = self.notation.find(line, "label") or ""
        outcomes = {
            column: outcome
            for column in ("label", "suggested", "corrected")
            if (outcome := self.notation.find(line, column, label)) not in (None, line[column])
        }
        return Line(line.where, {**line.cells, **outcomes})

    def _list_lines(self, lines: Sequence[Line]) -> str:
        """Name the first few lines, with their ids, for a message."""

        def describe(line: Line) -> str:
            ids = [f"{column} {line[column]}" for column in self.source.keys if line[column]]
            return f"{line.where} ({', '.join(ids)})" if ids else line.where

        return format_list(lines, describe)

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return {DROP: -1} | {name: index for index, name in enumerate(self.source.classes)}

    @cached_property
    def _row_classes(self) -> list[str]:
        """Each row's class, and "" for a row that is skipped."""
        return np.array([*self.source.classes, ""], object)[self.labels.numpy()].tolist()


def _read_fingerprints(lines: Sequence[Line]) -> list[Fingerprint | None]:
    """Parse each line's fingerprint, and refuse a damaged one.

    If no cell parses, the column is the source's own, copied by `audit --with_inputs`.
    """
    fingerprints = [Fingerprint.parse(line["fingerprint"]) for line in lines]
    if any(fingerprints):
        for line, fingerprint in zip(lines, fingerprints, strict=True):
            require(
                fingerprint or not line["fingerprint"],
                f"The fingerprint in {line.where} is damaged. Copy it again from the audit.",
            )
    return fingerprints
