"""How large a file may turn out to be, so that a small one cannot take all memory."""

import zipfile
from pathlib import Path

from fedbeat.errors import require

MOST_COLUMNS = 100_000
ALWAYS_ALLOWED, MOST_GROWTH = 2**29, 20
BYTES_PER_CELL = 8


def allowance(path: Path) -> int:
    """The bytes that a file may expand to."""
    return max(ALWAYS_ALLOWED, MOST_GROWTH * path.stat().st_size)


def require_modest(path: Path, size: int) -> None:
    require(
        not path.is_file() or size <= allowance(path),
        f"{path} expands to more than {ALWAYS_ALLOWED >> 20} MiB, and to more than {MOST_GROWTH} "
        "times its own size. If that is right, save it uncompressed, or in several files.",
    )


def require_modest_table(path: Path, rows: int, columns: int) -> None:
    require(
        columns <= MOST_COLUMNS,
        f"{path} has {columns:,} columns, and a table may have {MOST_COLUMNS:,}. Save wide vectors "
        "as an .npz.",
    )
    require_modest(path, rows * columns * BYTES_PER_CELL)


def require_modest_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        require_modest(path, sum(each.file_size for each in archive.infolist()))
