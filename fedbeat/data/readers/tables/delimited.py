"""CSV and its kin, as people save them, and Sentiment140, which has no header."""

import csv
import gzip
import io
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fedbeat.data.readers.layout import key
from fedbeat.data.readers.tables.sheet import TITLE_LINES, Sheet, header_position
from fedbeat.data.source import MAX_TEXT_LENGTH
from fedbeat.errors import UserError, require

SEPARATORS = ",;\t|"
# For a file of one column, whose texts need no quotes around their commas.
NO_SEPARATOR = "\x1f"
QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
SENTIMENT140_COLUMNS = ["label", "id", "date", "query", "user", "text"]
SENTIMENT140_ROW = re.compile(rf'\W*[024]"?([{SEPARATORS}])"?\d+"?\1"?\w{{3}} \w{{3}} \d')
SENTIMENT140_ENCODING = "latin-1"


def read_delimited(path: Path, marks: set[str], encoding: str | None = None) -> Sheet:
    """The header is the row that has the most of the names in `marks`."""
    content = read_bytes(path)
    if encoding is None and SENTIMENT140_ROW.match(content[:80].decode("ascii", "ignore")):
        content, encoding = content.removeprefix("\ufeff".encode()), SENTIMENT140_ENCODING
    lines = io.StringIO(decoded(content, encoding, path), newline="")
    top = [line[:MAX_TEXT_LENGTH] for line in islice(lines, TITLE_LINES)]
    require("".join(top).strip(), f"{path} is empty.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    skipped, separator, header = _layout(top, marks)
    lines.seek(0)
    body = list(islice(lines, skipped, None))
    quoting = csv.QUOTE_NONE if separator == "\t" and _has_bare_quotes(body) else csv.QUOTE_MINIMAL
    reader = csv.reader(body, delimiter=separator, quoting=quoting, strict=True)  # type: ignore[arg-type]
    try:
        header = header or next(reader)
        sheet = Sheet.of_rows(path, header, ((skipped + reader.line_num, row) for row in reader))
    except csv.Error as error:
        raise UserError(f"Line {skipped + reader.line_num} of {path}: {error}.") from error
    if separator != ";":
        return sheet
    has_commas = re.search(r"\d,\d", lines.getvalue())
    return replace(sheet, decimal="," if has_commas else None, doubts_points=True)


def _has_bare_quotes(lines: list[str]) -> bool:
    """TSV is often written without any quoting. Each line is then a row, and quotes do not pair."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    quoted = (cell for row in rows for cell in row if cell.startswith('"'))
    return len(set(map(len, rows))) == 1 and not all(map(QUOTED.fullmatch, quoted))


def read_bytes(path: Path) -> bytes:
    content = path.read_bytes()
    return gzip.decompress(content) if path.suffix.lower() == ".gz" else content


def decoded(content: bytes, encoding: str | None, path: Path) -> str:
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeDecodeError, LookupError) as error:
        raise UserError(f"Cannot decode {path}: {error}. Set --data.encoding.") from error


def _layout(top: list[str], marks: set[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the table, its separator, and its header if it has none itself."""
    for number, line in enumerate(top):
        if row := SENTIMENT140_ROW.match(line[:80]):
            return number, row[1], SENTIMENT140_COLUMNS
        if marks & set(map(key, _split(line, marks)[0])):
            break
    splits = [_split(line, marks) for line in top]
    number = header_position([cells for cells, _ in splits], marks)
    cells, separator = splits[number]
    return number, separator if len(cells) > 1 else NO_SEPARATOR, []


def _split(line: str, marks: set[str]) -> tuple[list[str], str]:
    """The cells under the separator that gives the most known names, or else the most cells."""
    splits = [(next(csv.reader([line], delimiter=each), []), each) for each in SEPARATORS]
    return max(splits, key=lambda each: (len(marks & set(map(key, each[0]))), len(each[0])))
