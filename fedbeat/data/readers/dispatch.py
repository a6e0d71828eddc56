"""From a name, a path or a dataset to the reader that suits it."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.inputs.images import SUFFIXES
from fedbeat.data.readers.contents import Contents
from fedbeat.data.readers.datasets import has_test_loader, read_dataset
from fedbeat.data.readers.files import DATA_FILE, FORMATS, LOOSE_FILE, read_files
from fedbeat.data.readers.folders import read_images
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.named import NAMES, read_named
from fedbeat.data.readers.parts import Part
from fedbeat.data.source import MAX_TEXT_LENGTH, Source
from fedbeat.errors import UserError, require

OTHER_PARTS: tuple[Part, ...] = ("test", "validation")


def read(
    place: object,
    root: str | Path | None = None,
    layout: Layout | None = None,
    part: Part = "train",
) -> Source:
    """Read a named set, a file, a folder or a dataset. One that lacks the part is read whole."""
    if not isinstance(place, str | os.PathLike):
        source = read_dataset(place, part == "train")
    elif _known_name(place) in NAMES:
        source = read_named(_known_name(place), root, part == "train")
    else:
        source = _read_path(Path(place).expanduser(), layout or Layout(), part)
    return _checked_texts(source) if source.is_text else source


def is_at_hand(place: object) -> bool:
    if not isinstance(place, str | os.PathLike):
        return True
    return _known_name(place) in NAMES or Path(place).expanduser().exists()


def other_parts(place: object, source: Source) -> list[Part]:
    """The parts that a source has beside the one for training, the test part first."""
    if not isinstance(place, str | os.PathLike):
        return ["test"] if has_test_loader(place) else []
    return ["test"] if _known_name(place) in NAMES else list(source.other_parts)


def _known_name(place: str | os.PathLike[str]) -> str:
    """A folder or file of a set's name is meant before the set, as long as it holds data."""
    path = Path(place)
    if path.is_dir() and any(_is_input(each) for each in path.rglob("*")):
        return ""
    return str(place).lower().replace("-", "_").replace("cifar_", "cifar")


def _is_input(path: Path) -> bool:
    return bool(path.suffix.lower() in SUFFIXES or DATA_FILE.fullmatch(path.name))


def _read_path(path: Path, layout: Layout, part: Part) -> Source:
    require(
        not str(path).startswith("<"),
        f"This run's data, {path}, was a Python object or lies at its sites. Give the data itself.",
    )
    require(
        path.exists(),
        f"There is no file or folder {path}, and it is none of the named sets: {', '.join(NAMES)}.",
    )
    if path.is_dir():
        contents = Contents(path, layout)
        source = contents.read(part if contents.files_of(part) else "train")
        return replace(source, other_parts=tuple(filter(contents.files_of, OTHER_PARTS)))
    if path.suffix.lower() in SUFFIXES:
        return read_images(path.parent, [path], labelled=False)
    require(
        DATA_FILE.fullmatch(path.name) or LOOSE_FILE.fullmatch(path.name),
        f"Cannot read {path}: expected {FORMATS}.",
    )
    return read_files(str(path), [path], layout)


def _checked_texts(source: Source) -> Source:
    lengths = np.array([len(text.strip()) for text in source.texts])
    if lengths.max() > MAX_TEXT_LENGTH:
        where = source.where(int(lengths.argmax()))
        raise UserError(f"The text in {where} has more than {MAX_TEXT_LENGTH:,} characters.")
    require(lengths.any(), f"Every text in {source.name} is empty.")
    return source.noting("Kept, although the text is empty", np.flatnonzero(lengths == 0))
