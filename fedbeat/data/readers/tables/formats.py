"""From a table's file, whatever its format, to a `Sheet`."""

import zipfile
import zlib
from pathlib import Path

import pyarrow as pa

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.delimited import read_delimited
from fedbeat.data.readers.tables.excel import read_excel
from fedbeat.data.readers.tables.json_records import read_json
from fedbeat.data.readers.tables.parquet import read_parquet
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.readers.tables.statistical import READERS, read_statistical
from fedbeat.errors import UserError

# What a damaged file raises. SyntaxError covers both XML parsers that openpyxl may use.
READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    SyntaxError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)


def read_sheet(path: Path, layout: Layout) -> Sheet:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix == ".parquet":
            return read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return read_excel(path, layout)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return read_json(path, layout)
        if suffix in READERS:
            return read_statistical(path, layout)
        return read_delimited(path, layout)
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {error}") from error
