"""A review's lines, as changes to the labels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.source import Source, listed
from fedbeat.data.verdicts.fingerprints import Fingerprint, Fingerprinter, hash_label
from fedbeat.data.verdicts.lines import DROP, Line
from fedbeat.data.verdicts.matching import Matcher
from fedbeat.data.verdicts.references import find_rows
from fedbeat.errors import UserError, require

log = logging.getLogger(__name__)


class Correction(NamedTuple):
    """A row's new class, or DROP. A verdict is checked, and an edited `label` is not."""

    label: str
    is_checked: bool


@dataclass(frozen=True)
class Corrector:
    """Reads reviews against one source, whose `labels` [N] are those before any review."""

    source: Source
    labels: Tensor
    fingerprinter: Fingerprinter

    def read(
        self, lines: Sequence[Line], is_unchanged: Callable[[], bool | None]
    ) -> tuple[dict[int, Correction], int]:
        """Return the corrections by row, and how many match no row. A warning names those."""
        fingerprints = _read_fingerprints(lines)
        rows = self._match(lines, fingerprints)
        if unmarked := [index for index, found in enumerate(fingerprints) if found is None]:
            facts = self.source, self._names, self.fingerprinter.has_running_ids, is_unchanged
            rows |= dict(
                zip(unmarked, find_rows([lines[i] for i in unmarked], *facts), strict=True)
            )
        corrections, lost = dict[int, Correction](), []
        for index, (line, fingerprint) in enumerate(zip(lines, fingerprints, strict=True)):
            row = rows.get(index)
            if row is None or not self._names[row]:
                lost += [line] * bool(line["corrected"] or self._is_edited(line, fingerprint))
            elif new := self._correction(line, fingerprint, row):
                old = corrections.setdefault(row, new)
                require(
                    old.label == new.label or old.is_checked != new.is_checked,
                    f"Row {row} gets a second, different label in {line.where}.",
                )
                corrections[row] = new if new.is_checked else old
        if lost:
            log.warning(
                "Verdicts that match no row of %s, and are not used: %s. Their rows are gone, "
                "changed or skipped, or cannot be told from equal rows. They are in %s.",
                self.source.name, f"{len(lost):,}", listed(map(self._describe, lost), len(lost)),
            )  # fmt: skip
        return corrections, len(lost)

    def without_lost_classes(self, lines: Sequence[Line]) -> list[Line]:
        """Leave out, with a warning, the kept verdicts for a class that the data no longer has."""
        usable, lost = list[Line](), list[Line]()
        for line in lines:
            label = line.find("corrected", self._classes) or line.find("label", self._classes)
            (usable if label else lost).append(line)
        if lost:
            log.warning(
                "Verdicts for a class that %s no longer has are not used: %s. They are in %s.",
                self.source.name, f"{len(lost):,}", listed(map(self._describe, lost), len(lost)),
            )  # fmt: skip
        return usable

    def apply(self, corrections: Mapping[int, Correction], name: str) -> tuple[Tensor, Tensor]:
        """Return each row's label, or -1 if it is dropped, and whether a person has checked it."""
        labels, is_checked = self.labels.clone(), torch.zeros(len(self.labels), dtype=torch.bool)
        labels[list(corrections)] = labels.new_tensor(
            [self._classes[c.label] for c in corrections.values()]
        )
        is_checked[[row for row, correction in corrections.items() if correction.is_checked]] = True
        changed = labels != self.labels
        dropped, confirmed = int((changed & (labels < 0)).sum()), int((is_checked & ~changed).sum())
        log.info(
            "%s changes %s labels, and drops %s rows. It confirms %s labels.",
            name, f"{changed.sum() - dropped:,}", f"{dropped:,}", f"{confirmed:,}",
        )  # fmt: skip
        if edited := (changed & ~is_checked).nonzero()[:, 0].tolist():
            log.warning(
                "%s has no verdict but another `label` for %s. That label is used, as unchecked.",
                name, listed(map(self.source.where, edited), len(edited)),
            )  # fmt: skip
        return labels, is_checked

    def _match(
        self, lines: Sequence[Line], fingerprints: Sequence[Fingerprint | None]
    ) -> dict[int, int | None]:
        """Return the rows by line. Audits of different exports may cover different columns."""
        by_columns, rows = defaultdict[int, dict[int, Fingerprint]](dict), dict[int, int | None]()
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
            wanted = {i: (then, lines[i].position(self.source)) for i, then in reviewed.items()}
            matcher = Matcher(list(wanted.values()), current, self.fingerprinter.has_running_ids)
            rows |= {index: matcher.find(*pair) for index, pair in wanted.items()}
        return rows

    def _correction(self, line: Line, then: Fingerprint | None, row: int) -> Correction | None:
        """Return what a line asks for. It may merely be older than the source's label."""
        column = "corrected" if line["corrected"] else "label"
        if column == "label":
            is_mended = then and then.label != hash_label(self.source.classes[self.source.y[row]])
            is_same = not line["label"] or line.find("label", {self._names[row]})
            if is_same or (is_mended and not self._is_edited(line, then)):
                return None
        if (label := line.find(column, self._classes)) is None:
            raise UserError(
                f"'{line[column]}' in {line.where} is neither a class nor '{DROP}'. The classes "
                f"are {listed(self.source.classes, len(self.source.classes))}."
            )
        return Correction(label, is_checked=column == "corrected")

    @staticmethod
    def _is_edited(line: Line, then: Fingerprint | None) -> bool:
        if then is None:
            return "corrected" not in line.cells
        spellings = line["label"], line.cells.get("label", "")
        return bool(line["label"]) and then.label not in map(hash_label, spellings)

    def _describe(self, line: Line) -> str:
        names = [f"{column} {line[column]}" for column in self.source.keys if line[column]]
        return f"{line.where} ({', '.join(names)})" if names else line.where

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {DROP: -1} | {name: index for index, name in enumerate(self.source.classes)}

    @cached_property
    def _names(self) -> list[str]:
        """Each row's class, and "" for a row that is skipped."""
        return np.array([*self.source.classes, ""], object)[self.labels.numpy()].tolist()


def _read_fingerprints(lines: Sequence[Line]) -> list[Fingerprint | None]:
    """If no cell is one of ours, the column is the source's own, as of `audit --with_inputs`."""
    fingerprints = [Fingerprint.parse(line["fingerprint"]) for line in lines]
    for line, fingerprint in zip(lines, fingerprints, strict=True) if any(fingerprints) else ():
        require(
            fingerprint or not line["fingerprint"],
            f"The fingerprint in {line.where} is damaged. Copy it again from the audit.",
        )
    return fingerprints
