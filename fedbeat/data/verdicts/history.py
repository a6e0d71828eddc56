"""The verdicts that a run trains with: those that it or an earlier run keeps, and a new file's."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fedbeat.data.description import Description
from fedbeat.data.options import FederatedData
from fedbeat.data.schema import Schema
from fedbeat.data.verdicts.corrections import Correction, Corrector
from fedbeat.data.verdicts.lines import COLUMNS, Line, read_lines
from fedbeat.errors import UserError
from fedbeat.files import write_json
from fedbeat.runs.run import FORMAT_VERSION, Run, begun_runs, read_stamped

log = logging.getLogger(__name__)

KEPT_FILE = "verdicts.json"


@dataclass(frozen=True)
class Verdicts:
    """What a run keeps of its reviews.

    Args:
        lines: The cells of a line for each row that was reviewed.
        file_digest: Of the last file of corrections that went into them.
        unused: How many verdicts have matched no row since that file was last read.
    """

    lines: list[dict[str, str]]
    file_digest: str | None = None
    unused: int = 0


def keep_verdicts(verdicts: Verdicts | None, run_dir: Path) -> None:
    """Write a run's own copy. Without verdicts, remove that of a start that came to nothing."""
    if verdicts is None:
        (run_dir / KEPT_FILE).unlink(missing_ok=True)
    else:
        content = {"format_version": FORMAT_VERSION, **vars(verdicts)}
        write_json(run_dir / KEPT_FILE, content, private=True)


@dataclass(frozen=True)
class History:
    """The stored run whose verdicts apply, if there is one. A resumed run's schema applies too.

    Args:
        is_resumed: Whether it is the very run at hand, and not one that is being updated.
        is_taken_as_unchanged: True while the run's data is loaded to find that out.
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

    def applies_to(self, data: FederatedData) -> bool:
        """Tell whether there are any reviews. An empty `corrections` starts without the earlier."""
        has_earlier = self.run and ((self.run.path / KEPT_FILE).exists() or self._earlier_file)
        return bool(data.corrections or (has_earlier and data.corrections != ""))

    def gather(
        self, data: FederatedData, corrector: Corrector, is_data_of: Callable[[Run], bool]
    ) -> tuple[dict[int, Correction], Verdicts, str]:
        """Return the corrections by row, the copy to keep of them, and a name for messages.

        A newer verdict replaces an older one on the same row.
        """

        def is_unchanged() -> bool | None:
            return (self.is_taken_as_unchanged or is_data_of(self.run)) if self.run else None

        file = Path(data.corrections).expanduser() if data.corrections else None
        corrections, names, kept = dict[int, Correction](), [], Verdicts([])
        if self.run and (path := self.run.path / KEPT_FILE).exists():
            stored = read_stamped(path, json.loads)
            kept = Verdicts(stored["lines"], stored["file_digest"], stored["unused"])
            lines = [Line(f"row {cells['row']} of {self.run.path}", cells) for cells in kept.lines]
            corrections, _ = corrector.read(corrector.without_lost_classes(lines), is_unchanged)
            names.append(str(path))
            file = file if file and self._adds_to(kept, file) else None
            kept = replace(kept, unused=kept.unused + len(lines) - len(corrections))
        elif self._earlier_file and not (file and (self.is_resumed or self._is_earlier(file))):
            # The run has no copy of its verdicts, only the path of their file.
            try:
                lines = read_lines(self._earlier_file, corrector.source)
                corrections, _ = corrector.read(lines, is_unchanged)
                names.append(str(self._earlier_file))
            except UserError as error:
                log.warning("The earlier run's verdicts are not carried over. %s", error)
        if file:
            try:
                newer, unused = corrector.read(read_lines(file, corrector.source), is_unchanged)
            except UserError as error:
                if not file.is_file() or _digest(file) != kept.file_digest:
                    raise
                log.warning("The verdicts that the earlier run left unused stay so. %s", error)
                newer, unused = {}, kept.unused
            for row, correction in newer.items():
                if correction.is_checked or not corrections.get(row, correction).is_checked:
                    corrections[row] = correction
            names.append(str(file))
            kept = Verdicts([], _digest(file), unused)
        verdicts = replace(kept, lines=_as_lines(corrections, corrector))
        return corrections, verdicts, " with ".join(reversed(names)) or "The review"

    def _adds_to(self, kept: Verdicts, file: Path) -> bool:
        """Tell whether a file has to be read beside the verdicts that the stored run keeps."""
        if not file.is_file():
            return not self._is_earlier(file)
        if _digest(file) == kept.file_digest:
            return kept.unused > 0 and not self.is_resumed  # New data may have those rows.
        if self.run and self.is_resumed and self._is_earlier(file):
            log.warning(
                "%s has changed since %s began, which keeps the verdicts that it had. To train "
                "with the new ones too, give --init_from %s and a new --run_dir.",
                file, self.run.path, self.run.path,
            )  # fmt: skip
            return False
        return True

    def _is_earlier(self, file: Path) -> bool:
        return self._earlier_file is not None and file.resolve() == self._earlier_file.resolve()

    @property
    def _earlier_file(self) -> Path | None:
        path = self.run and self.run.config["data"].get("corrections")
        return Path(path) if path else None


def _as_lines(corrections: Mapping[int, Correction], corrector: Corrector) -> list[dict[str, str]]:
    return [
        {
            "row": str(row),
            **corrector.source.keys_of(row, taken=COLUMNS),
            "corrected" if correction.is_checked else "label": correction.label,
            "fingerprint": str(corrector.fingerprinter.current[row]),
        }
        for row, correction in sorted(corrections.items())
    ]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
