"""Writing a file whole or not at all."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fedbeat.errors import UserError

# A cell that a spreadsheet would evaluate. A plain signed number is none.
_FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(\s*[=+@-]|[\t\r])")


@contextmanager
def whole(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with whole(path) as file:
        file.write(text.encode())


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Text that would become a formula in a spreadsheet gets a leading apostrophe."""
    lines = [rows[0], *(row.values() for row in rows)] if rows else []
    write_text(path, _as_csv(lines))


def append_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Add rows to a log, in one write. A new file gets their header."""
    if rows:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            header = [] if file.tell() else [rows[0]]
            file.write(_as_csv([*header, *(row.values() for row in rows)]).encode())


def csv_line(cells: Iterable[Any]) -> str:
    """One line as `write_csv` would write it, without its end."""
    return _as_csv([cells]).removesuffix("\r\n")


def _as_csv(lines: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in line]
        for line in lines
    )
    return text.getvalue()


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def slug(name: str) -> str:
    """A name that any file system takes."""
    return re.sub(r"[^\w.]+", "-", name.lower()).strip("-.")[:100]
