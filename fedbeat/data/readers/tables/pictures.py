"""A column that holds images, their paths, or their ids."""

import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from fedbeat.data.inputs.images import FORMATS, SUFFIXES, UNREADABLE, Pictures
from fedbeat.data.readers.folders import files_under, is_hidden
from fedbeat.data.readers.parts import part_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.errors import require

CELLS_TRIED = 20


class ImageFinder:
    """Finds the file that a cell means: its path from the table, or its name with no folder."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._index: Callable[[Path], dict[str, list[Path]]] = cache(_index)

    def holds_images(self, name: str, by_id: bool = False) -> bool:
        """With `by_id`, cells need no extension, as long as there are such images."""
        sheet = self._table.sheets[0]
        column = sheet.columns[name]
        if self._table.is_nested(name):
            fields = [column.type.field(index).name for index in range(column.type.num_fields)]
            return (
                "bytes" in fields
                if fields
                else any(map(_is_image, column[:CELLS_TRIED].to_pylist()))
            )
        cells = [str(cell).strip() for cell in column[:CELLS_TRIED].to_pylist() if cell]
        found = [
            cell.lower().endswith(SUFFIXES)
            or (by_id and _key(cell) in self._index(sheet.path.parent))
            for cell in cells
        ]
        return 2 * sum(found) > len(cells)

    def pictures(self, name: str) -> Pictures:
        items = [
            item
            for sheet in self._table.sheets
            for item in map(partial(self._item, sheet.path), sheet.columns[name].to_pylist())
        ]
        in_table = self._table.where

        def where(row: int) -> str:
            item = items[row]
            return f"{item} ({in_table(row)})" if isinstance(item, Path) else in_table(row)

        return Pictures(items, where)

    def _item(self, table: Path, cell: Any) -> Path | bytes:
        if isinstance(cell, dict):
            cell = cell["bytes"] or cell.get("path")
        if not isinstance(cell, str | int) or cell == "":
            return cell if isinstance(cell, bytes) else b""
        path = table.parent / str(cell).strip().replace("\\", "/")
        found = [] if path.is_file() else self._index(table.parent).get(_key(cell), [])
        if len(found) > 1:  # Kaggle's sets may number their training and test images alike.
            part = part_of(table.name) or "train"
            folders = {file: file.relative_to(table.parent).parts[:-1] for file in found}
            found = [file for file in found if part in map(part_of, folders[file])] or found
        require(
            len(found) < 2,
            f"'{cell}' in {table} may be {' or '.join(map(str, found[:2]))}. Write its path there.",
        )
        return found[0] if found else path


def _is_image(content: bytes | None) -> bool:
    with suppress(*UNREADABLE, Image.DecompressionBombError):
        return bool(Image.open(io.BytesIO(content or b""), formats=FORMATS))
    return False


def _index(folder: Path) -> dict[str, list[Path]]:
    """The images under a folder, by each way in which a cell may name one."""
    index = defaultdict(list)
    for file in files_under(folder):
        if file.suffix.lower() in SUFFIXES and not is_hidden(path := file.relative_to(folder)):
            for name in {_key(each) for each in (file.name, file.stem, path.with_suffix(""))}:
                index[name].append(file)
    return index


def _key(cell: object) -> str:
    """Spreadsheets take the zeros off an id."""
    return str(cell).strip().replace("\\", "/").lower().lstrip("0")
