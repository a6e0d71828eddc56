"""What a folder meant in edition 1, for the runs that began with it."""

import re
from pathlib import Path

from fedbeat.data.inputs.images import SUFFIXES
from fedbeat.data.readers.files import DATA_FILE, FORMATS, noting_strays, read_files, without_format
from fedbeat.data.readers.folders import files_under, is_hidden, read_images
from fedbeat.data.readers.layout import Layout
from fedbeat.data.source import Source
from fedbeat.errors import require

# A file or folder that is one part of a set, such as `train` or `test-00000-of-00001.parquet`.
PART = {
    True: re.compile(r"train(ing)?([-_]?\d.*|\..*)?", re.IGNORECASE),
    False: re.compile(r"test(ing)?([-_]?\d.*|\..*)?", re.IGNORECASE),
}


def has_test_part(folder: Path) -> bool:
    return all(_part(folder, train) for train in (True, False)) and _is_in_parts(folder)


def read_folder(folder: Path, layout: Layout, train: bool) -> Source:
    """Its training or test part if it has those, else its images, else a file for each client."""
    part = _part(folder, train) if _is_in_parts(folder) and not layout.is_new_input else []
    if len(part) == 1 and part[0].is_dir():
        others = set(folder.iterdir()) - {*part, *_part(folder, not train)}
        return noting_strays(read_folder(part[0], layout, train), others if train else set())
    everything = files_under(folder)
    visible = [each for each in everything if not is_hidden(each.relative_to(folder))]
    if part:
        source, used = read_files(str(folder), part, layout), [*part, *_part(folder, not train)]
    elif used := [each for each in visible if each.suffix.lower() in SUFFIXES]:
        source = read_images(folder, used, labelled=not layout.is_new_input)
    else:
        used = [each for each in visible if DATA_FILE.fullmatch(each.name)]
        require(used, f"The folder {folder} holds no images, and no {FORMATS}.")
        owners = [without_format(each.relative_to(folder)) for each in used]
        source = read_files(str(folder), used, layout, owners)
    strays = set(everything) - set(used)
    return noting_strays(source, strays if train or not part else set())


def _is_in_parts(folder: Path) -> bool:
    """True if `train` and `test` are parts. A `train` that holds images directly is a class."""
    found = _part(folder, True) or _part(folder, False)
    depths = [
        e.parent == each for each in found for e in each.rglob("*") if e.suffix.lower() in SUFFIXES
    ]
    return bool(found) and 2 * sum(depths) <= len(depths)


def _part(folder: Path, train: bool) -> list[Path]:
    named = [each for each in sorted(folder.glob("*")) if PART[train].fullmatch(each.name)]
    return [each for each in named if each.is_dir() or DATA_FILE.fullmatch(each.name)]
