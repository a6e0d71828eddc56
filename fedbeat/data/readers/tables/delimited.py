"""CSV and its kin, as people save them, and Sentiment140, which has no header."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.limits import allowance, require_modest, require_modest_table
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
# Arrow is fastest with blocks that fit the cache, yet hold many rows.
BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN = 2**20, 2**13


@dataclass(frozen=True)
class Dialect:
    """How a file is laid out. `skipped` counts the lines above the first row."""

    separator: str
    is_quoted: bool
    skipped: int
    header: list[str]


def read_delimited(path: Path, layout: Layout) -> Sheet:
    content, encoding = read_bytes(path), layout.encoding
    if encoding is None and SENTIMENT140_ROW.match(content[:80].decode("ascii", "ignore")):
        content, encoding = content.removeprefix(codecs.BOM_UTF8), SENTIMENT140_ENCODING
    if encoding or not content.isascii():
        content = decoded(content, encoding, path).encode()
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    if {".txt", ".data"} & set(path.suffixes) and _is_spaced(content):
        content = re.sub(rb" +", b"\t", re.sub(rb"(?m)^ +| +(?=\r?$)", b"", content))
    dialect = _dialect(content, path, layout)
    require_modest_table(path, 0, len(dialect.header))
    sheet = _read_by_column(content, path, dialect)
    sheet = sheet or Sheet.of_rows(path, dialect.header, _rows(content, path, dialect))
    if dialect.header is SENTIMENT140_COLUMNS:  # Its dates give the labels away.
        return replace(sheet, ignored=("date", "query"))
    if dialect.separator != ";":
        return sheet
    has_commas = b"," in content and re.search(rb"\d,\d", content)
    return replace(sheet, decimal="," if has_commas else None, doubts_points=True)


def read_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        content = file.read(allowance(path) + 1)
    require_modest(path, len(content))
    return content


def decoded(content: bytes, encoding: str | None, path: Path) -> str:
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeDecodeError, LookupError) as error:
        if encoding:
            raise UserError(f"Cannot decode {path}: {error}. Set --data.encoding.") from error
        raise UserError(
            f"{path} is not UTF-8. Excel's plain 'CSV' is in a legacy encoding, such as "
            "Windows-1252. Save it as 'CSV UTF-8', or set --data.encoding, for instance to cp1252."
        ) from error


def _read_by_column(content: bytes, path: Path, dialect: Dialect) -> Sheet | None:
    """Arrow reads a regular file. None leaves any other to `_rows`, which can name its fault."""
    names = [str(index) for index in range(len(dialect.header))]
    has_quotes = dialect.is_quoted and b'"' in content
    if path.suffix.lower() == ".gz":
        require_modest_table(path, content.count(b"\n"), len(names))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=dialect.skipped,
                block_size=max(BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN * min(len(names), 8192)),
                use_threads=False,  # Its threads would not survive a fork.
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    numbers = np.arange(len(table)) + dialect.skipped + 1
    if has_quotes and (content.count(b'"') % 2 or _line_count(content) != numbers[-1:].sum()):
        # Cells span lines, or a quote is never closed, which Arrow would let pass.
        numbers = np.array([line for line, _ in _rows(content, path, dialect)])
    if len(numbers) != len(table):
        return None
    return Sheet.of_columns(path, dialect.header, table.columns, numbers).without_empty_rows()


def _line_count(content: bytes) -> int:
    return content.count(b"\n") + (not content.endswith(b"\n"))


def _rows(content: bytes, path: Path, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells."""
    reader = _reader(islice(_lines(content), dialect.skipped, None), dialect)
    try:
        yield from ((dialect.skipped + reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise UserError(f"Line {dialect.skipped + reader.line_num} of {path}: {error}.") from error


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _reader(lines: Iterator[str], dialect: Dialect) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=dialect.separator, quoting=quoting, strict=True)


def _dialect(content: bytes, path: Path, layout: Layout) -> Dialect:
    """The header is the row that has the most of the names that the layout knows."""
    top = [line[:MAX_TEXT_LENGTH] for line in islice(_lines(content), TITLE_LINES)]
    require("".join(top).strip(), f"{path} is empty.")
    marks = layout.marks
    for number, line in enumerate(top):
        if row := SENTIMENT140_ROW.match(line[:80]):
            return Dialect(row[1], True, number, SENTIMENT140_COLUMNS)
        if marks & set(map(key, _split(line, marks)[0])):
            break
    splits = [_split(line, marks) for line in top]
    number = header_position([cells for cells, _ in splits], marks)
    cells, separator = splits[number]
    if not marks & set(map(key, cells)) and (steady := _steady_separator(top[number:])):
        separator = steady
    elif len(cells) < 2:
        separator = NO_SEPARATOR
    is_bare = separator == "\t" and b'"' in content and _has_bare_quotes(content, number)
    dialect = Dialect(separator, not is_bare, number, [])
    end, header = next(_rows(content, path, dialect))
    if not layout.header:
        return replace(dialect, header=[str(index + 1) for index in range(len(header))])
    return replace(dialect, skipped=end, header=header)


def _is_spaced(content: bytes) -> bool:
    """Whether spaces are the separator, as in UCI's files: they give every line as many cells."""
    top = [line for line in islice(_lines(content), TITLE_LINES) if line.strip()]
    widths = {len(line.split()) for line in top}
    return len(top) > 1 and len(widths) == 1 and widths != {1} and not _steady_separator(top)


def _steady_separator(lines: list[str]) -> str | None:
    """The separator that gives every line the same number of cells, and the most."""
    filled = [line for line in lines if line.strip()]
    widths = {each: set(map(len, csv.reader(filled, delimiter=each))) for each in SEPARATORS}
    steady = {each: max(own) for each, own in widths.items() if len(own) == 1 and own != {1}}
    return max(steady, key=steady.__getitem__, default=None)


def _has_bare_quotes(content: bytes, skipped: int) -> bool:
    """TSV is often written without any quoting. Each line is then a row, and quotes do not pair."""
    widths, is_paired = set(), True
    for line in filter(str.strip, islice(_lines(content), skipped, None)):
        widths.add(line.count("\t"))
        if is_paired and '"' in line:
            cells = line.rstrip("\r\n").split("\t")
            is_paired = all(QUOTED.fullmatch(cell) for cell in cells if cell.startswith('"'))
    return len(widths) == 1 and not is_paired


def _split(line: str, marks: set[str]) -> tuple[list[str], str]:
    """The cells under the separator that gives the most known names, or else the most cells."""
    splits = [(next(csv.reader([line], delimiter=each), []), each) for each in SEPARATORS]
    return max(splits, key=lambda each: (len(marks & set(map(key, each[0]))), len(each[0])))
