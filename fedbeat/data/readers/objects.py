"""Inputs that a Python program passes to `predict`."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.npz import validate_inputs
from fedbeat.data.readers.tables.frames import is_frame
from fedbeat.data.readers.tables.json_records import records_to_sheet
from fedbeat.data.readers.tables.to_source import table_to_source
from fedbeat.data.source import Source
from fedbeat.data.study.translation import to_study_table
from fedbeat.errors import require

NAME = "the input"


def read_objects(inputs: Any, root: str | None, layout: Layout) -> Source:
    """Read an array, a DataFrame, a list of texts, images or dicts, or whatever `read` takes."""
    if is_frame(inputs):
        return read(inputs, root, layout)
    if isinstance(inputs, torch.Tensor):
        inputs = inputs.numpy(force=True)
    elif hasattr(inputs, "to_list"):
        inputs = inputs.to_list()
    elif isinstance(inputs, Mapping | Image.Image):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple | np.ndarray):
        return read(inputs, root, layout)
    require(len(inputs), "There is no input.")
    if isinstance(inputs[0], Mapping):
        sheet = records_to_sheet(Path(NAME), dict(enumerate(inputs, 1)), layout, keep_empty=True)
        return table_to_source(NAME, to_study_table([sheet], layout), layout)
    if any(isinstance(item, str) for item in inputs):
        texts = [item if isinstance(item, str) else "" for item in inputs]
        return Source(NAME, np.array(texts, object), None, ())
    if isinstance(inputs[0], Image.Image | Path):
        items = [item if isinstance(item, Path) else _encode_image(item) for item in inputs]
        return Source(NAME, ImageFiles(items, lambda row: f"row {row} of {NAME}"), None, ())
    require(
        len(set(map(np.shape, inputs))) == 1,
        "All arrays must have one shape. Only Pillow images may differ in size.",
    )
    x = np.asarray(inputs)
    require(
        not (x.ndim == 3 and x.shape[2] in (1, 3, 4) and x.shape[1] > 4),
        f"The input of shape {x.shape} looks like one image. Give a batch: x[None].",
    )
    return Source(NAME, validate_inputs(x, NAME), None, ())


def _encode_image(image: Image.Image) -> bytes:
    file = io.BytesIO()
    upright = ImageOps.exif_transpose(image)
    upright.save(file, "TIFF" if image.mode == "CMYK" else "PNG", compress_level=0)
    return file.getvalue()
