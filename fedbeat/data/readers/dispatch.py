"""The entry to the readers: it chooses one for a name, a path or a dataset."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbeat.data.inputs.images import SUFFIXES
from fedbeat.data.readers.datasets import has_test_loader, read_dataset
from fedbeat.data.readers.files import DATA_FILE, FORMATS, is_data_file, read_files
from fedbeat.data.readers.folders import DataFolder
from fedbeat.data.readers.image_folders import read_images
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.named import MERGED, NAMES, read_named
from fedbeat.data.readers.parts import Part
from fedbeat.data.readers.tables import frames
from fedbeat.data.readers.tables.to_source import table_to_source
from fedbeat.data.source import MAX_TEXT_LENGTH, Source
from fedbeat.data.study.translation import to_study_table
from fedbeat.errors import UserError, require

OTHER_PARTS: tuple[Part, ...] = ("test", "validation")


def read(
    origin: object,
    root: str | Path | None = None,
    layout: Layout | None = None,
    part: Part = "train",
) -> Source:
    """Read a part of a named set, a file, a folder, a DataFrame or a dataset.

    A file is read whole. A folder that lacks the part gives its training files, and a named set
    gives its test part for any part but `train`. `root` is the folder that holds the named sets.
    """
    if frames.is_frame(origin):
        table = to_study_table([frames.read_frame(origin)], layout or Layout())
        source = replace(table_to_source(frames.NAME, table, layout or Layout()), frame=origin)
    elif not isinstance(origin, str | os.PathLike):
        source = read_dataset(origin, part == "train", layout or Layout())
    elif _builtin_dataset_name(origin) in NAMES:
        source = read_named(_builtin_dataset_name(origin), root, part == "train")
    else:
        source = _read_path(Path(origin).expanduser(), layout or Layout(), part)
    pa.default_memory_pool().release_unused()  # Arrow would keep the memory of the written cells.
    return _check_texts(source) if source.is_text else source


def is_available(origin: object) -> bool:
    """Return whether the data is a Python object, a named set or a path that exists."""
    if not isinstance(origin, str | os.PathLike):
        return True
    return _builtin_dataset_name(origin) in NAMES or Path(origin).expanduser().exists()


def other_parts(origin: object, source: Source) -> list[Part]:
    """Return the parts that the data has beside the training part, the test part first."""
    if not isinstance(origin, str | os.PathLike):
        return ["test"] if has_test_loader(origin) else []
    name = _builtin_dataset_name(origin)
    return ["test"] if name in NAMES and name not in MERGED else list(source.other_parts)


def _builtin_dataset_name(origin: str | os.PathLike[str]) -> str:
    """Return the name as `NAMES` would spell it, or "" if a folder of that name holds data."""
    path = Path(origin)
    if path.is_dir() and any(_is_input(file) for file in path.rglob("*")):
        return ""
    return str(origin).lower().replace("-", "_").replace("cifar_", "cifar")


def _is_input(path: Path) -> bool:
    return bool(path.suffix.lower() in SUFFIXES or DATA_FILE.fullmatch(path.name))


def _read_path(path: Path, layout: Layout, part: Part) -> Source:
    require(
        not str(path).startswith("<"),  # A stored config has a placeholder, such as <Dataset>.
        f"This run's data, {path}, was a Python object or lies at its sites. Give the data itself.",
    )
    require(
        path.exists(),
        f"There is no file or folder {path}, and it is none of the named sets: {', '.join(NAMES)}.",
    )
    if path.is_dir():
        folder = DataFolder(path, layout)
        source = folder.read(part if folder.files_of(part) else "train")
        return replace(source, other_parts=tuple(filter(folder.files_of, OTHER_PARTS)))
    if path.suffix.lower() in SUFFIXES:
        return read_images(path.parent, [path], labelled=False)
    require(is_data_file(path), f"Cannot read {path}: expected {FORMATS}.")
    return read_files(str(path), [path], layout)


def _check_texts(source: Source) -> Source:
    """Refuse texts that are too long or all empty, and add a notice about empty ones."""
    lengths = np.array([len(text.strip()) for text in source.texts])
    if lengths.max() > MAX_TEXT_LENGTH:
        where = source.where(int(lengths.argmax()))
        raise UserError(f"The text in {where} has more than {MAX_TEXT_LENGTH:,} characters.")
    require(lengths.any(), f"Every text in {source.name} is empty.")
    return source.with_notice("Kept, although the text is empty", np.flatnonzero(lengths == 0))
