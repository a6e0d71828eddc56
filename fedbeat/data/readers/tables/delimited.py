"""Delimited text files such as CSV and TSV, and Sentiment140, which has no header."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.limits import (
    check_column_count,
    check_expanded_size,
    check_table_size,
    max_expanded_bytes,
)
from fedbeat.data.readers.tables.headers import (
    MAX_HEADER_LINE,
    count_known_names,
    find_header_row,
    read_header,
)
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import MAX_TEXT_LENGTH
from fedbeat.errors import UserError, require

SEPARATORS = ",;\t|"
# For a file of one column, whose texts need no quotes around their commas.
NO_SEPARATOR = "\x1f"
QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
FRACTION = re.compile(r"-?\d*[.,]\d+")
SENTIMENT140_COLUMNS = ["label", "id", "date", "query", "user", "text"]
SENTIMENT140_ROW = re.compile(rf'\W*[024]"?([{SEPARATORS}])"?\d+"?\1"?\w{{3}} \w{{3}} \d')
SENTIMENT140_ENCODING = "latin-1"
# Arrow is fastest with blocks that fit the cache, yet hold many rows.
BLOCK_BYTES, BLOCK_BYTES_PER_COLUMN = 2**20, 2**13


@dataclass(frozen=True)
class Dialect:
    """How a file is laid out.

    Args:
        skipped_lines: The number of lines above the first row of data.
        header: A name for each cell of a row.
        unwritten: The names of the last columns, if no row has cells for them.
    """

    separator: str
    is_quoted: bool
    skipped_lines: int
    header: list[str]
    unwritten: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


def read_delimited(path: Path, layout: Layout) -> Sheet:
    content, encoding = read_bytes(path), layout.encoding
    if encoding is None and SENTIMENT140_ROW.match(content[:80].decode("ascii", "ignore")):
        content, encoding = content.removeprefix(codecs.BOM_UTF8), SENTIMENT140_ENCODING
    if encoding or not content.isascii():
        content = decode_text(content, encoding, path).encode()
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    if {".txt", ".data"} & set(path.suffixes) and _is_space_separated(content):
        pieces = re.split(rb'("[^"\n]*")', re.sub(rb"(?m)^ +| +(?=\r?$)", b"", content))
        pieces[::2] = [re.sub(rb" +", b"\t", unquoted) for unquoted in pieces[::2]]
        content = b"".join(pieces)
    dialect = _detect_dialect(content, path, layout)
    check_column_count(path, len(dialect.header))
    sheet = _read_with_arrow(content, path, dialect)
    sheet = sheet or Sheet.of_rows(path, dialect.header, _parse_rows(content, path, dialect))
    sheet = replace(sheet, notices=(*dialect.notices, *sheet.notices))
    sheet = sheet.with_cells(dict.fromkeys(dialect.unwritten, ""))
    if dialect.header is SENTIMENT140_COLUMNS:  # Its dates give the labels away.
        return replace(sheet, ignored=("date", "query"))
    if dialect.separator != ";":
        return sheet
    has_commas = b"," in content and re.search(rb"\d,\d", content)
    return replace(sheet, decimal="," if has_commas else None, may_group_with_points=True)


def read_bytes(path: Path) -> bytes:
    """Return a file's content, decompressed if it is a .gz."""
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        content = file.read(max_expanded_bytes(path) + 1)
    check_expanded_size(path, len(content))
    return content


def decode_text(content: bytes, encoding: str | None, path: Path) -> str:
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeDecodeError, LookupError) as error:
        if encoding:
            raise UserError(f"Cannot decode {path}: {error}. Set --data.encoding.") from error
        raise UserError(
            f"{path} is not UTF-8. Excel's plain 'CSV' is in a legacy encoding, such as "
            "Windows-1252. Save it as 'CSV UTF-8', or set --data.encoding, for instance to cp1252."
        ) from error


def _read_with_arrow(content: bytes, path: Path, dialect: Dialect) -> Sheet | None:
    """Read a regular file quickly, or return None, so that `_parse_rows` can name its fault."""
    names = [str(index) for index in range(len(dialect.header))]
    has_quotes = dialect.is_quoted and b'"' in content
    if path.suffix.lower() == ".gz":
        check_table_size(path, content.count(b"\n"), len(names))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=names,
                skip_rows=dialect.skipped_lines,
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
    line_numbers = np.arange(len(table)) + dialect.skipped_lines + 1
    if has_quotes and (content.count(b'"') % 2 or _line_count(content) != line_numbers[-1:].sum()):
        # Cells span lines, or a quote is never closed, which Arrow would let pass.
        line_numbers = np.array([line for line, _ in _parse_rows(content, path, dialect)])
    if len(line_numbers) != len(table):
        return None
    return Sheet.of_columns(path, dialect.header, table.columns, line_numbers).without_empty_rows()


def _line_count(content: bytes) -> int:
    return content.count(b"\n") + (not content.endswith(b"\n"))


def _parse_rows(content: bytes, path: Path, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells."""
    lines = islice(_lines(content), dialect.skipped_lines, None)
    quoting: Any = csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=dialect.separator, quoting=quoting, strict=True)
    try:
        yield from ((dialect.skipped_lines + reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise UserError(
            f"Line {dialect.skipped_lines + reader.line_num} of {path}: {error}."
        ) from error


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _detect_dialect(content: bytes, path: Path, layout: Layout) -> Dialect:
    """Find the separator, the quoting and the header, which is the row with most known names."""
    top_lines = [line[:MAX_TEXT_LENGTH] for line in islice(_lines(content), MAX_HEADER_LINE)]
    require("".join(top_lines).strip(), f"{path} is empty.")
    known_names = layout.known_names
    splits = [_split_line(line, known_names) for line in top_lines]
    for index, line in enumerate(top_lines):
        if match := SENTIMENT140_ROW.match(line[:80]):
            return Dialect(match[1], True, index, SENTIMENT140_COLUMNS)
        if count_known_names(splits[index][0], known_names):
            break
    header_row = find_header_row([cells for cells, _ in splits], known_names)
    cells, separator = splits[header_row]
    is_recognised = count_known_names(cells, known_names) > 0
    if not is_recognised and (consistent := _consistent_separator(top_lines[header_row:])):
        separator = consistent
    elif len(cells) < 2:
        separator = NO_SEPARATOR
    is_unquoted = separator == "\t" and b'"' in content and _has_bare_quotes(content, header_row)
    dialect = Dialect(separator, not is_unquoted, header_row, [])
    parsed = _parse_rows(content, path, dialect)
    rows = [next(parsed)]
    with suppress(UserError):  # It is raised again when the rows are read.
        rows.extend(islice(parsed, MAX_HEADER_LINE))
    above = next(csv.reader(top_lines[:header_row][-1:], delimiter=separator), [])
    header = read_header(path, above, [cells for _, cells in rows], layout)
    skipped_lines = rows[header.row_count - 1][0] if header.row_count else header_row
    dialect = Dialect(separator, not is_unquoted, skipped_lines, header.names, (), header.notices)
    data = [cells for _, cells in rows[header.row_count :] if "".join(cells).strip()]
    first_line = next(islice(_lines(content), skipped_lines, None), "")
    # Between commas, a cell too many is more often a decimal comma or a text without quotes.
    may_name_rows = separator != "," or first_line.startswith('"')
    return _fit_header(dialect, data, path, layout, may_name_rows)


def _fit_header(
    dialect: Dialect, rows: list[list[str]], path: Path, layout: Layout, may_name_rows: bool
) -> Dialect:
    """Allow for rows that all lack their last cells, or all start with a name, as R's do."""
    names, widths = dialect.header, set(map(len, rows))
    if len(rows) < 2 or len(widths) > 1:
        return dialect
    width = widths.pop()
    # If a column that had values in training seems unwritten, cells have more likely shifted.
    needed = {column.name for column in layout.expected if column.span or column.categories}
    unwritten = tuple(filter(None, map(normalize_name, names[width:])))
    if 1 < width < len(names) and needed.isdisjoint(unwritten):
        notice = f"No row of {path} has cells for {', '.join(unwritten)}: read as empty."
        notices = (*dialect.notices, notice) if unwritten else dialect.notices
        return replace(dialect, header=names[:width], unwritten=unwritten, notices=notices)
    # A few cells beyond the header are rather notes, and a fraction is no row's name.
    has_extra_cell = width == len(names) + 1 and (
        2 * sum(bool(row[-1].strip()) for row in rows) > len(rows)
    )
    row_names = {row[0] for row in rows}
    fraction_count = sum(bool(FRACTION.fullmatch(name)) for name in row_names)
    are_names = len(row_names) == len(rows) and 2 * fraction_count < len(rows)
    if not (has_extra_cell and may_name_rows and are_names):
        return dialect
    notice = (
        f"The rows of {path} have one cell more than its header, so the first is read as R's name "
        "of the row. If it is the last column that lacks a name, add one."
    )
    return replace(dialect, header=["", *names], notices=(*dialect.notices, notice))


def _is_space_separated(content: bytes) -> bool:
    """Return whether spaces, and nothing else, split the first lines evenly, as in UCI's files."""
    lines = [line for line in islice(_lines(content), MAX_HEADER_LINE) if line.strip()]
    widths = [len(QUOTED.sub("_", line).split()) for line in lines]
    # R gives the names of its rows no cell in the header.
    is_even = len(set(widths[1:])) == 1 and widths[0] > 1 and widths[1] - widths[0] in (0, 1)
    return is_even and not _consistent_separator(lines)


def _consistent_separator(lines: list[str]) -> str | None:
    """Return the separator that gives all lines the same number of cells, and the most."""
    best, max_width = None, 1
    for separator in SEPARATORS:
        widths = set(map(len, csv.reader(filter(str.strip, lines), delimiter=separator)))
        if len(widths) == 1 and max(widths) > max_width:
            best, max_width = separator, max(widths)
    return best


def _has_bare_quotes(content: bytes, skipped_lines: int) -> bool:
    """Return whether a TSV's quotes are plain text: each line is a row, and they do not pair."""
    widths, is_paired = set(), True
    for line in filter(str.strip, islice(_lines(content), skipped_lines, None)):
        widths.add(line.count("\t"))
        if is_paired and '"' in line:
            cells = line.rstrip("\r\n").split("\t")
            is_paired = all(QUOTED.fullmatch(cell) for cell in cells if cell.startswith('"'))
    return len(widths) == 1 and not is_paired


def _split_line(line: str, known_names: set[str]) -> tuple[list[str], str]:
    """Return the cells and the separator that give the most known names, or else most cells."""
    splits = [
        (next(csv.reader([line], delimiter=separator), []), separator) for separator in SEPARATORS
    ]
    return max(splits, key=lambda split: (count_known_names(split[0], known_names), len(split[0])))
