"""Folders of images: `class/image`, `client/class/image`, or without labels."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbeat.data.inputs.images import Pictures
from fedbeat.data.source import Source
from fedbeat.errors import require


def files_under(folder: Path) -> list[Path]:
    """Every file, sorted by path. Links are followed, but never in a circle."""
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {each.resolve() for each in (here, *here.parents)}
        folders[:] = [name for name in folders if (here / name).resolve() not in above]
        files += [here / name for name in names]
    return sorted(files)


def is_hidden(path: Path) -> bool:
    """Whether a relative path is the leftover of a file manager or an office program."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)


def read_images(
    folder: Path, files: Sequence[Path], labelled: bool, within: Sequence[Path] | None = None
) -> Source:
    """The depth at which most images lie says what the folders mean.

    `within` gives each image's path without the folder of its part, such as `train`.
    """
    paths = [file.relative_to(folder) for file in files]
    pictures = Pictures(files, lambda row: str(files[row]))
    keys = {"file": np.array([path.as_posix() for path in paths], object)}
    if within is not None:
        paths = list(within)
        # In class/images/1.png, the last folder says nothing.
        if len({each.parent.name for each in paths}) == 1 < len({each.parent for each in paths}):
            paths = [each.parent.parent / each.name for each in paths]
    depth = Counter(len(path.parts) - 1 for path in paths).most_common(1)[0][0] * labelled
    require(
        depth <= 2,
        f"Most images in {folder} lie {depth} folders deep. Expected class/image or "
        "client/class/image.",
    )

    def level(index: int) -> np.ndarray:
        return np.array([p.parts[index] if len(p.parts) > depth else "" for p in paths], object)

    fields = {"client": level(0)} if depth == 2 else {}
    source = Source(str(folder), pictures, None, (), fields, keys, locate=pictures.where)
    if depth == 0:
        return source
    deeper = [row for row, path in enumerate(paths) if len(path.parts) > depth + 1]
    source = source.noting("In a subfolder of a class, and labelled as that class", deeper)
    return source.with_labels(level(depth - 1))
