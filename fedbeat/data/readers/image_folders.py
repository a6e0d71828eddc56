"""Folders of images: `class/image`, `client/class/image`, or without labels."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import mode

import numpy as np

from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.source import Source
from fedbeat.errors import require


def list_files(folder: Path) -> list[Path]:
    """Return all files under a folder, sorted. Links are followed, but never in a circle."""
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        current = Path(parent)
        ancestors = {path.resolve() for path in (current, *current.parents)}
        folders[:] = [name for name in folders if (current / name).resolve() not in ancestors]
        files += [current / name for name in names]
    return sorted(files)


def is_hidden(path: Path) -> bool:
    """Return whether a relative path is the leftover of a file manager or an office program."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)


def read_images(
    folder: Path, files: Sequence[Path], labelled: bool, label_paths: Sequence[Path] | None = None
) -> Source:
    """Read images whose folders name their classes and clients.

    The depth at which most images lie decides what the folders mean. `label_paths` holds each
    image's relative path without the folder of its part, such as `train`.
    """
    paths = [file.relative_to(folder) for file in files]
    pictures = ImageFiles(files, lambda row: str(files[row]))
    keys = {"file": np.array([path.as_posix() for path in paths], object)}
    if label_paths is not None:
        paths = list(label_paths)
        # In class/images/1.png, the last folder says nothing.
        if len({path.parent.name for path in paths}) == 1 < len({path.parent for path in paths}):
            paths = [path.parent.parent / path.name for path in paths]
    depth = mode(len(path.parts) - 1 for path in paths) if labelled else 0
    require(
        depth <= 2,
        f"Most images in {folder} lie {depth} folders deep. Expected class/image or "
        "client/class/image.",
    )

    def folder_names(index: int) -> np.ndarray:
        return np.array(
            [path.parts[index] if len(path.parts) > depth else "" for path in paths], object
        )

    fields = {"client": folder_names(0)} if depth == 2 else {}
    source = Source(str(folder), pictures, None, (), fields, keys, locate=pictures.where)
    if depth == 0:
        return source
    nested_rows = [row for row, path in enumerate(paths) if len(path.parts) > depth + 1]
    source = source.with_notice(
        "In a subfolder of a class, and labelled as that class", nested_rows
    )
    return source.with_labels(folder_names(depth - 1))
