"""From a name, a path or a dataset to the reader that suits it."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.inputs.images import SUFFIXES
from fedbeat.data.readers.datasets import has_test_loader, read_dataset
from fedbeat.data.readers.folders import files_under, is_hidden, read_images
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.named import NAMES, read_named
from fedbeat.data.readers.npz import read_npz
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.roles import source_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import MAX_TEXT_LENGTH, Source, listed
from fedbeat.errors import UserError, require

FORMATS = ".csv, .tsv, .jsonl, .xlsx, .parquet or .npz"
DATA_FILE = re.compile(r".*\.((csv|tsv|jsonl|ndjson)(\.gz)?|xls[xm]|parquet|npz)", re.IGNORECASE)
# A file or folder that is one part of a set, such as `train` or `test-00000-of-00001.parquet`.
PART = {
    True: re.compile(r"train(ing)?([-_]?\d.*|\..*)?", re.IGNORECASE),
    False: re.compile(r"test(ing)?([-_]?\d.*|\..*)?", re.IGNORECASE),
}


def read(
    place: object, root: str | Path | None = None, layout: Layout | None = None, train: bool = True
) -> Source:
    """Read a named set, a file, a folder or a dataset. `train` picks the part of a set."""
    if not isinstance(place, str | os.PathLike):
        source = read_dataset(place, train)
    elif _known_name(place) in NAMES:
        source = read_named(_known_name(place), root, train)
    else:
        source = _read_path(Path(place).expanduser(), layout or Layout(), train)
    return _checked_texts(source) if source.is_text else source


def is_at_hand(place: object) -> bool:
    if not isinstance(place, str | os.PathLike):
        return True
    return _known_name(place) in NAMES or Path(place).expanduser().exists()


def has_test_part(place: object) -> bool:
    if not isinstance(place, str | os.PathLike):
        return has_test_loader(place)
    path = Path(place).expanduser()
    has_both = all(_part(path, train) for train in (True, False))
    return _known_name(place) in NAMES or (has_both and _is_in_parts(path))


def _known_name(place: str | os.PathLike[str]) -> str:
    """A folder or file of a set's name is meant before the set, as long as it holds data."""
    path = Path(place)
    if path.is_dir() and any(_is_input(each) for each in path.rglob("*")):
        return ""
    return str(place).lower().replace("-", "_").replace("cifar_", "cifar")


def _is_input(path: Path) -> bool:
    return bool(path.suffix.lower() in SUFFIXES or DATA_FILE.fullmatch(path.name))


def _read_path(path: Path, layout: Layout, train: bool) -> Source:
    require(
        not str(path).startswith("<"),
        f"This run's data, {path}, was a Python object or lies at its sites. Give the data itself.",
    )
    require(
        path.exists(),
        f"There is no file or folder {path}, and it is none of the named sets: {', '.join(NAMES)}.",
    )
    if path.is_dir():
        return _read_folder(path, layout, train)
    if path.suffix.lower() in SUFFIXES:
        return read_images(path.parent, [path], labelled=False)
    require(DATA_FILE.fullmatch(path.name), f"Cannot read {path}: expected {FORMATS}.")
    return _read_files(str(path), [path], layout)


def _read_folder(folder: Path, layout: Layout, train: bool) -> Source:
    """Its training or test part if it has those, else its images, else a file for each client."""
    part = _part(folder, train) if _is_in_parts(folder) and not layout.is_new_input else []
    if len(part) == 1 and part[0].is_dir():
        others = set(folder.iterdir()) - {*part, *_part(folder, not train)}
        return _noting_strays(_read_folder(part[0], layout, train), others if train else set())
    everything = files_under(folder)
    visible = [each for each in everything if not is_hidden(each.relative_to(folder))]
    if part:
        source, used = _read_files(str(folder), part, layout), [*part, *_part(folder, not train)]
    elif used := [each for each in visible if each.suffix.lower() in SUFFIXES]:
        source = read_images(folder, used, labelled=not layout.is_new_input)
    else:
        used = [each for each in visible if DATA_FILE.fullmatch(each.name)]
        require(used, f"The folder {folder} holds no images, and no {FORMATS}.")
        source = _read_files(str(folder), used, layout, owners=folder)
    strays = set(everything) - set(used)
    return _noting_strays(source, strays if train or not part else set())


def _noting_strays(source: Source, paths: set[Path]) -> Source:
    notice = f"Skipped, not part of the data: {listed(map(str, sorted(paths)), len(paths))}."
    return replace(source, notices=(notice, *source.notices)) if paths else source


def _is_in_parts(folder: Path) -> bool:
    """A folder `train` with most of its images right in it is a class: the vehicle."""
    found = _part(folder, True) or _part(folder, False)
    depths = [
        e.parent == each for each in found for e in each.rglob("*") if e.suffix.lower() in SUFFIXES
    ]
    return bool(found) and 2 * sum(depths) <= len(depths)


def _part(folder: Path, train: bool) -> list[Path]:
    named = [each for each in sorted(folder.glob("*")) if PART[train].fullmatch(each.name)]
    return [each for each in named if each.is_dir() or DATA_FILE.fullmatch(each.name)]


def _read_files(
    name: str, paths: Sequence[Path], layout: Layout, owners: Path | None = None
) -> Source:
    """With `owners`, the folder that they lie in, each file is a client unless a column says so."""
    archives = [path for path in paths if path.suffix.lower() == ".npz"]
    if archives:
        require(len(archives) == len(paths), f"{name} mixes .npz files with tables.")
        parts = [read_npz(path, labelled=not layout.is_new_input) for path in paths]
        source, sizes = parts[0] if len(parts) == 1 else _joined(name, parts), map(len, parts)
    else:
        table = Table([read_sheet(path, layout) for path in paths])
        source, sizes = source_of(name, table, layout), map(len, table.sheets)
    if owners is None or len(paths) == 1 or "client" in source.fields:
        return source
    files = [path.relative_to(owners).as_posix() for path in paths]
    clients = [re.sub(r"\.\w+(\.gz)?$", "", file) for file in files]
    require(len(set(clients)) == len(clients), f"Two files in {name} differ only in their format.")
    owner = np.repeat(np.arange(len(paths)), list(sizes))
    fields = {**source.fields, "client": np.array(clients, object)[owner]}
    return replace(
        source, fields=fields, keys={"file": np.array(files, object)[owner], **source.keys}
    )


def _joined(name: str, parts: Sequence[Source]) -> Source:
    first, arrays = parts[0], [np.asarray(part.x) for part in parts]
    for part, x in zip(parts, arrays, strict=True):
        require(
            (x.shape[1:], x.dtype, part.labels is None, set(part.fields))
            == (arrays[0].shape[1:], arrays[0].dtype, first.labels is None, set(first.fields)),
            f"{part.name} and {first.name} differ in their arrays, or in x's shape or type.",
        )
    fields = {n: np.concatenate([part.fields[n] for part in parts]) for n in first.fields}
    source = Source(
        name, np.concatenate(arrays), None, (), fields, {n: fields[n] for n in first.keys}
    )
    if first.labels is None:
        return source
    return source.with_labels(np.concatenate([np.array([*p.classes, ""])[p.y] for p in parts]))


def _checked_texts(source: Source) -> Source:
    lengths = np.array([len(text.strip()) for text in source.texts])
    if lengths.max() > MAX_TEXT_LENGTH:
        where = source.where(int(lengths.argmax()))
        raise UserError(f"The text in {where} has more than {MAX_TEXT_LENGTH:,} characters.")
    require(lengths.any(), f"Every text in {source.name} is empty.")
    return source.noting("Kept, although the text is empty", np.flatnonzero(lengths == 0))
