"""A column that holds images, their paths, or their ids."""

import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from fedbeat.data.inputs.images import FORMATS, SUFFIXES, UNREADABLE, ImageFiles
from fedbeat.data.readers.image_folders import is_hidden, list_files
from fedbeat.data.readers.parts import part_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.errors import require

SAMPLE_SIZE = 20


class ImageFinder:
    """Finds the image that a cell names, by its path from the table or by its file name alone."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._index: Callable[[Path], dict[str, list[Path]]] = cache(_index_images)

    def holds_images(self, name: str, by_id: bool = False) -> bool:
        """Return whether a column holds images. With `by_id`, names need no extension."""
        sheet = self._table.sheets[0]
        column = sheet.columns[name]
        if self._table.is_nested(name):
            fields = [column.type.field(index).name for index in range(column.type.num_fields)]
            if fields:
                return "bytes" in fields
            return any(map(_is_image, column[:SAMPLE_SIZE].to_pylist()))
        cells = [str(cell).strip() for cell in column[:SAMPLE_SIZE].to_pylist() if cell]
        is_image = [
            cell.lower().endswith(SUFFIXES)
            or (by_id and _lookup_key(cell) in self._index(sheet.path.parent))
            for cell in cells
        ]
        return 2 * sum(is_image) > len(cells)

    def read_column(self, name: str) -> ImageFiles:
        items = [
            self._resolve(sheet.path, cell)
            for sheet in self._table.sheets
            for cell in sheet.columns[name].to_pylist()
        ]
        in_table = self._table.where

        def where(row: int) -> str:
            item = items[row]
            return f"{item} ({in_table(row)})" if isinstance(item, Path) else in_table(row)

        return ImageFiles(items, where)

    def _resolve(self, table: Path, cell: Any) -> Path | bytes:
        """Return the image's content if the cell holds it, or else the image's path."""
        if isinstance(cell, dict):
            cell = cell["bytes"] or cell.get("path")
        if not isinstance(cell, str | int) or cell == "":
            return cell if isinstance(cell, bytes) else b""
        path = table.parent / str(cell).strip().replace("\\", "/")
        candidates = [] if path.is_file() else self._index(table.parent).get(_lookup_key(cell), [])
        if len(candidates) > 1:  # Kaggle's sets may number their training and test images alike.
            part = part_of(table.name) or "train"
            folders = {file: file.relative_to(table.parent).parts[:-1] for file in candidates}
            candidates = [
                file for file in candidates if part in map(part_of, folders[file])
            ] or candidates
        require(
            len(candidates) < 2,
            f"'{cell}' in {table} may be {' or '.join(map(str, candidates[:2]))}. "
            "Write its path there.",
        )
        return candidates[0] if candidates else path


def _is_image(content: bytes | None) -> bool:
    with suppress(*UNREADABLE, Image.DecompressionBombError):
        return bool(Image.open(io.BytesIO(content or b""), formats=FORMATS))
    return False


def _index_images(folder: Path) -> dict[str, list[Path]]:
    """Return the images under a folder, by each way in which a cell may name one."""
    index = defaultdict(list)
    for file in list_files(folder):
        path = file.relative_to(folder)
        if path.suffix.lower() in SUFFIXES and not is_hidden(path):
            for name in set(map(_lookup_key, (path.name, path.stem, path.with_suffix("")))):
                index[name].append(file)
    return index


def _lookup_key(cell: object) -> str:
    """Normalise an image's name. Spreadsheets take the leading zeros off an id."""
    return str(cell).strip().replace("\\", "/").lower().lstrip("0")
