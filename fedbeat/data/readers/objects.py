"""Inputs as a Python program holds them."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fedbeat.data.inputs.images import Pictures
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.npz import checked_inputs
from fedbeat.data.readers.tables.records import sheet_of_records
from fedbeat.data.readers.tables.roles import source_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source
from fedbeat.errors import require

NAME = "the input"


def read_objects(given: Any, root: str | None, layout: Layout) -> Source:
    """An array, a DataFrame, a list of texts, images or dicts, or whatever `read` takes."""
    if hasattr(given, "to_dict") and hasattr(given, "columns"):
        given = given.astype(object).where(given.notna(), None).to_dict("records")
    elif isinstance(given, torch.Tensor):
        given = given.numpy(force=True)
    elif hasattr(given, "to_list"):
        given = given.to_list()
    elif isinstance(given, Mapping | Image.Image):
        given = [given]
    if not isinstance(given, list | tuple | np.ndarray):
        return read(given, root, layout)
    require(len(given), "There is no input.")
    if isinstance(given[0], Mapping):
        sheet = sheet_of_records(Path(NAME), dict(enumerate(given, 1)), layout, keep_empty=True)
        return source_of(NAME, Table([sheet]), layout)
    if any(isinstance(each, str) for each in given):
        return Source(
            NAME, np.array([e if isinstance(e, str) else "" for e in given], object), None, ()
        )
    if isinstance(given[0], Image.Image | Path):
        items = [each if isinstance(each, Path) else _encoded(each) for each in given]
        return Source(NAME, Pictures(items, lambda row: f"row {row} of {NAME}"), None, ())
    require(
        len(set(map(np.shape, given))) == 1, "Arrays must be of one shape. Pillow images need not."
    )
    x = np.asarray(given)
    require(
        not (x.ndim == 3 and x.shape[2] in (1, 3, 4) and x.shape[1] > 4),
        f"The input of shape {x.shape} looks like one image. Give a batch: x[None].",
    )
    return Source(NAME, checked_inputs(x, NAME), None, ())


def _encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    upright = ImageOps.exif_transpose(image)
    upright.save(file, "TIFF" if image.mode == "CMYK" else "PNG", compress_level=0)
    return file.getvalue()
