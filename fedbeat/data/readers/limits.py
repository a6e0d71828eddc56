"""Limits on what a file may expand to, so that a small file cannot take all memory."""

import zipfile
from pathlib import Path

from fedbeat.errors import require

MAX_COLUMNS = 100_000
ALWAYS_ALLOWED_BYTES, MAX_EXPANSION = 2**29, 20
BYTES_PER_CELL = 8


def max_expanded_bytes(path: Path) -> int:
    return max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size)


def check_expanded_size(path: Path, expanded_bytes: int) -> None:
    require(
        not path.is_file() or expanded_bytes <= max_expanded_bytes(path),
        f"{path} expands to more than {ALWAYS_ALLOWED_BYTES >> 20} MiB, and to more than "
        f"{MAX_EXPANSION} times its own size. If that is right, save it uncompressed, or in "
        "several files.",
    )


def check_column_count(path: Path, columns: int) -> None:
    require(
        columns <= MAX_COLUMNS,
        f"{path} has {columns:,} columns, and a table may have {MAX_COLUMNS:,}. Save wide vectors "
        "as an .npz.",
    )


def check_table_size(path: Path, rows: int, columns: int) -> None:
    check_column_count(path, columns)
    check_expanded_size(path, rows * columns * BYTES_PER_CELL)


def check_archive_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_expanded_size(path, sum(member.file_size for member in archive.infolist()))
