"""CSV and its kin, as people save them, and Sentiment140, which has no header."""

import csv
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedbeat.errors import UserError, require

SEPARATORS = ",;\t|"
TITLE_LINES = 20
SENTIMENT140_COLUMNS = ["label", "id", "date", "query", "user", "text"]
SENTIMENT140_ROW = re.compile(rf'\W*[024]"?([{SEPARATORS}])"?\d+"?\1"?\w{{3}} \w{{3}} \d')
SENTIMENT140_ENCODING = "latin-1"


def read_columns(path: Path, mark: str, encoding: str | None = None) -> dict[str, np.ndarray]:
    """Each column's strings by its lower-case name. The header is the row that has `mark`."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        published = SENTIMENT140_ROW.search(content[:200].decode("ascii", "ignore"))
        text = content.decode(encoding or (SENTIMENT140_ENCODING if published else "utf-8-sig"))
    except (UnicodeDecodeError, LookupError) as error:
        raise UserError(f"Cannot decode {path}: {error}. Set --data.encoding.") from error
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    lines = io.StringIO(text, newline="")
    skipped, separator, header = _layout(lines, mark, path)
    rows = list(_rows(lines, skipped, separator, header, path))
    require(rows, f"{path} has a header but no rows.")
    return {
        name: np.array([row[index] for row in rows], dtype=object)
        for index, name in enumerate(header)
        if name
    }


def _layout(lines: io.StringIO, mark: str, path: Path) -> tuple[int, str, list[str]]:
    """Move to the first row of data. Returns the lines passed, the separator and the columns."""
    for number in range(TITLE_LINES):
        start, line = lines.tell(), lines.readline()
        if row := SENTIMENT140_ROW.search(line[:80]):
            lines.seek(start + row.end() - len(row[0].lstrip("\ufeffï»¿")))
            return number, row[1], SENTIMENT140_COLUMNS
        splits = {
            each: next(csv.reader([line[:10_000]], delimiter=each), []) for each in SEPARATORS
        }
        for separator, cells in splits.items():
            header = [cell.strip().lower() for cell in cells]
            if mark in header:
                twice = {name for name in header if name and header.count(name) > 1}
                require(not twice, f"{path} has more than one column named {sorted(twice)}.")
                return number + 1, separator, header
    raise UserError(
        f"{path} has no header with a column named {mark} in its first {TITLE_LINES} lines."
    )


def _rows(
    lines: io.StringIO, skipped: int, separator: str, header: list[str], path: Path
) -> Iterator[list[str]]:
    needed = [index for index, name in enumerate(header) if name in ("label", "client", "user")]
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            if len(row) < len(header) or "".join(row[len(header) :]).strip():
                raise csv.Error(f"{len(row)} cells under {len(header)} columns")
            for index in needed:
                if not row[index].strip():
                    raise csv.Error(f"no {header[index]}")
            yield row
    except csv.Error as error:
        raise UserError(f"Line {skipped + reader.line_num} of {path}: {error}.") from error
