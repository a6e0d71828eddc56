"""One table in many files, as Spark, Dask, DuckDB, Arrow and BigQuery write it."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.parts import SPLIT_FOLDER

# What those programs write beside the shards, or in folders of their own.
BOOKKEEPING = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|_temporary|_spark_metadata|\..*\.crc"
)
# Names that only a program gives. In `north-00000-of-00004.csv`, the table is `north`.
SHARD = re.compile(
    r"(part-([mr]-)?\d{5}.*|part[-.]\d+(?=\.parquet)|[0-9a-f]{32}-\d+|\d{6}_\d+"
    r"|(?P<table>.*?)[-_]?(\d{5}-of-\d{5}.*|0{6}\d{6}))\..+"
)
# Names that a person may also give to clients. They are shards where a program has left its traces.
NUMBERED = re.compile(r"((part|data)[-_.]?)?\d+\..+")
MISSING_VALUE = "__HIVE_DEFAULT_PARTITION__"


def is_bookkeeping(path: Path) -> bool:
    """Return whether a relative path is a program's marker, checksum or unfinished file."""
    return any(map(BOOKKEEPING.fullmatch, path.parts))


def table_of_shard(path: Path, bookkeeping_folders: Collection[Path]) -> str | None:
    """Return the table's name in a shard's name, mostly "", or None if the file is no shard.

    All paths are relative to the data's folder.
    """
    if shard := SHARD.fullmatch(path.name):
        return shard["table"] or ""
    is_from_program = any(
        folder in bookkeeping_folders or "=" in folder.name for folder in path.parents
    )
    return "" if is_from_program and NUMBERED.fullmatch(path.name) else None


def partition_cells(path: Path) -> dict[str, str]:
    """Return the cells that folders such as `client=north` give to all rows of a file in them."""
    folders = (name.partition("=") for name in path.parts[:-1] if _is_partition(name))
    return {
        normalize_name(unquote(column)): "" if value == MISSING_VALUE else unquote(value)
        for column, _, value in folders
    }


def _is_partition(folder: str) -> bool:
    """Return whether a folder's name is `column=value`. `split=test` names a part instead."""
    return "=" in folder[1:] and not SPLIT_FOLDER.fullmatch(folder)


def is_empty(shard: Path, has_header: bool) -> bool:
    """Return whether a shard has no rows. Spark writes one for each task, with rows or without."""
    with suppress(OSError, pa.ArrowException):  # Reading the file will say what is wrong with it.
        if shard.suffix == ".parquet":
            return pq.read_metadata(shard).num_rows == 0
        with pa.input_stream(shard) as stream:  # It decompresses by the suffix.
            start = stream.read(2**20)
        header_lines = has_header and ".json" not in shard.name
        return len(start) < 2**20 and len(start.strip().splitlines()) <= header_lines
    return False
