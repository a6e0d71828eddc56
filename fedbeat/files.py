"""Write files atomically. Files that hold rows or secrets are readable only by their owner."""

import codecs
import csv
import io
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fedbeat.errors import UserError

log = logging.getLogger(__name__)

# Modes for new files, before the umask. Windows ignores them, and uses the folder's access list.
SHARED_FILE, PRIVATE_FILE, PRIVATE_FOLDER = 0o666, 0o600, 0o700
# Matches a cell that a spreadsheet would evaluate as a formula, but not a plain signed number.
_FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+@-]|[\t\r])")


@contextmanager
def atomic_write(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on disk.

    A `private` file is readable by its owner alone, from its first byte on.
    """
    draft = path.with_name(f".{path.name}.partial")
    opener = partial(os.open, mode=PRIVATE_FILE if private else SHARED_FILE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)  # A draft that a crash left would keep its old mode.
        with open(draft, "xb", opener=opener) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file a second name, or where the file system cannot, copy it whole or not at all."""
    try:
        os.link(source, target)
    except OSError:
        is_private = Path(source).stat().st_mode & 0o777 == PRIVATE_FILE
        with (
            Path(source).open("rb") as file,
            atomic_write(Path(target), private=is_private) as copy,
        ):
            shutil.copyfileobj(file, copy)


def create_private_file(path: Path) -> None:
    """Create an empty file that only its owner can read, such as a database, unless it exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(PRIVATE_FILE)


def create_private_folder(path: Path) -> None:
    """Create a folder that only its owner can enter, unless it exists."""
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic_write(path, private=private) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, *, private: bool = False) -> None:
    """Write a JSON file atomically."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n", private=private)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], *, private: bool = False) -> None:
    """Write a table. Text that would be a formula in a spreadsheet gets a leading apostrophe."""
    lines = [rows[0], *(row.values() for row in rows)] if rows else []
    write_text(path, mark_as_utf8(_format_csv(lines)), private=private)


def write_log(path: Path, table: str, *, private: bool = False) -> None:
    """Replace a run's CSV log, even while another program has locked it.

    Windows refuses to change a file that Excel has open. The log then waits in a hidden file
    beside it, which `read_log` prefers.
    """
    was_waiting = _waiting_path(path).exists()
    write_text(_waiting_path(path), mark_as_utf8(table), private=private)
    if not publish_log(path) and not was_waiting:
        log.warning(
            "%s is locked, perhaps by Excel. Its new rows are kept, and appear once it is closed. "
            "If the run has ended by then, give the same command again.",
            path,
        )


def publish_log(path: Path) -> bool:
    """Move a log that is waiting into place. Return False if the file is still locked."""
    try:
        with suppress(FileNotFoundError):
            _waiting_path(path).replace(path)
    except PermissionError:
        return False
    return True


def read_log(path: Path) -> str:
    """Return the newest text of a CSV log."""
    try:
        content = _waiting_path(path).read_bytes()
    except FileNotFoundError:
        content = path.read_bytes()
    return content.decode("utf-8-sig")


def append_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Add rows to a client's private log, in one write. A new file gets their header."""
    if not rows:
        return
    text = _format_csv(row.values() for row in rows)
    is_new = not (path.exists() or _waiting_path(path).exists())
    if is_new or not _append_in_place(path, text):
        existing = _format_csv([rows[0]]) if is_new else read_log(path)
        write_log(path, existing + text, private=True)


def _append_in_place(path: Path, text: str) -> bool:
    """Append to a log. Return False if the log is locked, or lacks a needed byte-order mark."""
    with suppress(PermissionError):
        target = path if publish_log(path) else _waiting_path(path)
        with target.open("a+b") as file:
            file.seek(0)
            if text.isascii() or file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                file.write(text.encode())
                return True
    return False


def _waiting_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.waiting")


def mark_as_utf8(table: str) -> str:
    """Put a byte-order mark before CSV text, without which Excel reads a legacy encoding.

    Pure ASCII gets no mark: every such encoding reads it alike, and the mark upsets other programs.
    """
    return table if table.isascii() else f"\ufeff{table}"


def csv_line(cells: Iterable[Any]) -> str:
    """Return one line as `write_csv` would write it, without the line break."""
    return _format_csv([cells]).removesuffix("\r\n")


def _format_csv(lines: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in line]
        for line in lines
    )
    return text.getvalue()


def slug(name: str) -> str:
    """Return a lower-case form of the name that is a valid file name on any system."""
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-.")[:100]
