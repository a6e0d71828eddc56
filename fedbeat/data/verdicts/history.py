"""The verdicts that a run trains with: those that it or an earlier run keeps, and a new file's."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedbeat.data.description import Description
from fedbeat.data.options import FederatedData
from fedbeat.data.schema import Schema
from fedbeat.data.verdicts.checks import Draw
from fedbeat.data.verdicts.corrections import Correction, Corrector
from fedbeat.data.verdicts.lines import COLUMNS, Line, read_lines
from fedbeat.errors import UserError
from fedbeat.files import write_json
from fedbeat.runs.run import FORMAT_VERSION, Run, begun_runs, read_stamped

log = logging.getLogger(__name__)

VERDICTS_FILE = "verdicts.json"


@dataclass(frozen=True)
class Verdicts:
    """What a run keeps of its reviews.

    Args:
        lines: The cells of a line for each row that was reviewed.
        file_digest: The SHA-256 of the last file of corrections that went into the lines.
        unused: How many verdicts have matched no row since that file was last read.
    """

    lines: list[dict[str, str]]
    file_digest: str | None = None
    unused: int = 0


def save_verdicts(verdicts: Verdicts | None, run_dir: Path) -> None:
    """Write a run's copy of its verdicts. With None, remove any copy that a failed start left."""
    if verdicts is None:
        (run_dir / VERDICTS_FILE).unlink(missing_ok=True)
    else:
        content = {"format_version": FORMAT_VERSION, **vars(verdicts)}
        write_json(run_dir / VERDICTS_FILE, content, private=True)


@dataclass(frozen=True)
class History:
    """The stored run whose verdicts apply, if there is one. A resumed run's schema applies too.

    Args:
        is_resumed: True if `run` itself goes on, and False if a new run starts from it.
        is_taken_as_unchanged: Skips the check that the data is the run's, during that very check.
        keeps_schema: False if a site's folder is used again, for another run.
    """

    run: Run | None = None
    is_resumed: bool = False
    is_taken_as_unchanged: bool = False
    keeps_schema: bool = True

    @classmethod
    def of(cls, *run_dirs: str | Path | None, init_from: str | Path | None = None) -> "History":
        """Take the first of these folders in which a run has begun, or else `init_from`."""
        if begun := begun_runs(*run_dirs):
            return cls(begun[0], is_resumed=True)
        return cls(Run(init_from) if init_from else None)

    @property
    def schema(self) -> Schema | None:
        """The schema by which the data must be read, or None if it is yet to be inferred."""
        if self.run is None or not (self.is_resumed and self.keeps_schema):
            return None
        return Description.from_plain(self.run.data["description"]).schema

    @property
    def giveaways(self) -> Sequence[str]:
        """The columns that gave the label away in the run from which a new one starts."""
        if self.run is None or self.is_resumed:
            return ()
        return self.run.data["description"]["rules"]["roles"].get("giveaways", ())

    @property
    def classes(self) -> Sequence[str]:
        """The stored run's classes or tags."""
        return self.run.data["description"]["classes"] if self.run else ()

    def applies_to(self, data: FederatedData) -> bool:
        """Return whether there is any review. An empty `corrections` discards earlier ones."""
        has_earlier = self.run and ((self.run.path / VERDICTS_FILE).exists() or self._earlier_file)
        return bool(data.corrections or (has_earlier and data.corrections != ""))

    def gather(
        self, data: FederatedData, corrector: Corrector, is_data_of: Callable[[Run], bool]
    ) -> tuple[dict[int, Correction], Verdicts, str]:
        """Return the corrections by row, the copy to keep of them, and a name for messages.

        A newer verdict replaces an older one on the same row.
        """

        def is_unchanged() -> bool | None:
            return (self.is_taken_as_unchanged or is_data_of(self.run)) if self.run else None

        new_file = Path(data.corrections).expanduser() if data.corrections else None
        corrections: dict[int, Correction] = {}
        origins, verdicts = [], Verdicts([])
        if self.run and (path := self.run.path / VERDICTS_FILE).exists():
            content = read_stamped(path, json.loads)
            verdicts = Verdicts(content["lines"], content["file_digest"], content["unused"])
            lines = [
                Line(f"row {cells['row']} of {self.run.path}", cells) for cells in verdicts.lines
            ]
            kept, _ = corrector.read(corrector.drop_lost_classes(lines), is_unchanged)
            corrections = _merge({}, kept)
            origins.append(str(path))
            if new_file and not self._must_read(new_file, verdicts):
                new_file = None
            verdicts = replace(verdicts, unused=verdicts.unused + len(lines) - len(corrections))
        elif self._earlier_file and not (
            new_file and (self.is_resumed or self._is_earlier_file(new_file))
        ):
            # The run has no copy of its verdicts, only the path of their file.
            try:
                lines = read_lines(self._earlier_file, corrector.source)
                corrections = _merge({}, corrector.read(lines, is_unchanged)[0])
                origins.append(str(self._earlier_file))
            except UserError as error:
                log.warning("The earlier run's verdicts are not carried over. %s", error)
        if new_file:
            try:
                newer, unused = corrector.read(read_lines(new_file, corrector.source), is_unchanged)
            except UserError as error:
                if not new_file.is_file() or _hash_file(new_file) != verdicts.file_digest:
                    raise
                log.warning("The verdicts that the earlier run left unused stay so. %s", error)
                newer, unused = {}, verdicts.unused
            if not newer and not unused:
                log.warning(
                    "%s has no verdicts, so it checks no label. Write the true labels under "
                    "`corrected`, also where the label is right, and save the file.",
                    new_file,
                )
            corrections = _merge(corrections, newer)
            origins.append(str(new_file))
            verdicts = Verdicts([], _hash_file(new_file), unused)
        updated = replace(verdicts, lines=_as_lines(corrections, corrector))
        return corrections, updated, " with ".join(reversed(origins)) or "The review"

    def _must_read(self, file: Path, verdicts: Verdicts) -> bool:
        """Return whether a file must be read beside the verdicts that the stored run keeps."""
        if not file.is_file():
            return not self._is_earlier_file(file)
        if _hash_file(file) == verdicts.file_digest:
            return verdicts.unused > 0 and not self.is_resumed  # New data may have those rows.
        if self.run and self.is_resumed and self._is_earlier_file(file):
            log.warning(
                "%s has changed since %s began, which keeps the verdicts that it had. To train "
                "with the new ones too, give --init_from %s and a new --run_dir.",
                file, self.run.path, self.run.path,
            )  # fmt: skip
            return False
        return True

    def _is_earlier_file(self, file: Path) -> bool:
        return self._earlier_file is not None and file.resolve() == self._earlier_file.resolve()

    @property
    def _earlier_file(self) -> Path | None:
        """The file of corrections that the stored run's config names."""
        path = self.run and self.run.config["data"].get("corrections")
        return Path(path) if path else None


def _merge(
    older: Mapping[int, Correction], newer: Mapping[int, Correction]
) -> dict[int, Correction]:
    """Add a review to the earlier ones. A verdict without a `draw` gets one for a picked row."""
    counts = [correction.draw.verdicts_before for correction in newer.values() if correction.draw]
    earlier = max([sum(correction.is_checked for correction in older.values()), *counts])
    by_hand, merged = Draw(earlier), dict(older)
    for row, correction in newer.items():
        if correction.is_checked:
            correction = correction._replace(draw=correction.draw or by_hand)
        merged[row] = correction.after(older[row]) if row in older else correction
    return merged


def _as_lines(corrections: Mapping[int, Correction], corrector: Corrector) -> list[dict[str, str]]:
    write = corrector.notation.write
    return [
        {
            "row": str(row),
            **corrector.source.keys_of(row, taken=COLUMNS),
            "corrected" if correction.is_checked else "label": write(correction.label),
            "fingerprint": str(corrector.fingerprinter.current[row]),
            **(
                {"given": write(correction.given), "draw": str(correction.draw)}
                if correction.draw
                else {}
            ),
        }
        for row, correction in sorted(corrections.items())
    ]


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
