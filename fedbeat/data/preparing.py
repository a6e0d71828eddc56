"""Turning a source into inputs, in the same way for training, testing and predicting."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedbeat.data.description.anomalies import announce_new_values
from fedbeat.data.inputs.batches import Arrays, Inputs
from fedbeat.data.inputs.feature_cache import compute_features
from fedbeat.data.inputs.images import ImageFiles, Resampling, Shape, as_pixels
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.samples import Samples
from fedbeat.data.schema import Schema
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require

log = logging.getLogger(__name__)

# The side of images of mixed or larger sizes, unless an option or an encoder says otherwise.
DEFAULT_SIDE = 64


def image_shape(source: Source, size: int | None, encoder_size: int | None) -> Shape | None:
    """Infer the shape, (C, H, W), to decode images to. None leaves the inputs as they are.

    Images of one small size keep it. An encoder enlarges them itself, which saves memory.
    """
    if isinstance(source.x, ImageFiles):
        shapes = source.x.shapes()
    elif isinstance(source.x, np.ndarray) and source.x.ndim == 4 and size:
        shapes = {(source.x.shape[3], *source.x.shape[1:3])}
    else:
        return None
    channels, *dimensions = max(shapes)
    side = encoder_size or size or DEFAULT_SIDE
    is_uniform = len({shape[1:] for shape in shapes}) == 1
    if is_uniform and max(dimensions) <= side and (encoder_size or not size):
        return channels, *dimensions
    return channels, side, side


def decode_images(
    source: Source, shape: Sequence[int] | None, resampling: Resampling
) -> tuple[Source, list[int]]:
    """Return the source with its images at this shape, and the rows that cannot be read."""
    x = source.x
    if shape is None or len(shape) != 3:
        return source, []
    if isinstance(x, ImageFiles):
        pixels, unreadable = x.decode(tuple(shape), resampling)
        reported = replace(source, x=pixels, locate=x.where).without("unreadable", unreadable)
        return replace(reported, locate=source.locate, is_decoded=True), unreadable
    is_resizable = isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.shape[3:] in ((1,), (3,))
    if not is_resizable or Arrays(torch.from_numpy(x)).shape == tuple(shape):
        return source, []
    images = (
        Image.fromarray(image[..., 0] if image.shape[2] == 1 else image) for image in np.asarray(x)
    )
    return replace(source, x=np.stack([as_pixels(image, tuple(shape)) for image in images])), []


def build_inputs(source: Source, tokenizer: Tokenizer | None) -> Inputs:
    """Return the source's inputs, ready to be batched. Images must be decoded."""
    x = source.x
    if isinstance(x, ImageFiles) or (source.is_text and tokenizer is None):
        kind = "texts" if source.is_text else "images"
        raise UserError(f"{source.name} holds {kind}, but the clients' data does not.")
    if tokenizer is not None and source.is_text:
        return tokenizer(source.texts)
    return Arrays(torch.from_numpy(x)) if isinstance(x, np.ndarray) else x


def prepare_samples(
    source: Source,
    schema: Schema,
    root: str | Path | None,
    rows: np.ndarray | None = None,
    device: torch.device | None = None,
) -> Samples:
    """Convert new data, or some of its rows, to a trained network's inputs, and log notices."""
    encoder, shape = schema.encoder, schema.raw_shape
    source, unreadable = decode_images(source, shape, schema.rules.resampling)
    inputs = build_inputs(log_notices(source), schema.tokenizer)
    announce_new_values(source, schema)
    if isinstance(inputs, Records) and schema.columns:
        inputs = inputs.laid_out_as(schema.columns)
    require_alike(inputs, source.name, {0: "text", 1: "vector", 3: "image"}[len(shape)], shape)
    if isinstance(inputs, Arrays) and schema.columns:
        origins = [column.origin for column in schema.columns for _ in range(column.width)]
        inputs = Arrays((inputs.values - torch.tensor(origins, dtype=torch.float64)).float())
    require(
        (inputs.take(torch.tensor([0])).dtype == torch.uint8) == schema.has_bytes,
        f"The model takes images as {'uint8' if schema.has_bytes else 'floats'}, scaled as in "
        f"training, and {source.name} holds others.",
    )
    selected = np.arange(len(source)) if rows is None else rows
    readable = torch.from_numpy(np.setdiff1d(selected, unreadable).astype(np.int64))
    if encoder and encoder.digest and len(readable):
        inputs = compute_features(inputs, readable, encoder, root, device)
    return Samples(inputs, readable)


def log_notices(source: Source) -> Source:
    """Log the source's notices as warnings, and return the source."""
    for notice in source.notices:
        log.warning(notice)
    return source


def require_alike(inputs: Inputs, name: str, kind: str, shape: Sequence[int]) -> None:
    """Refuse inputs of another kind or shape than the clients' data."""
    require(
        (inputs.kind, inputs.shape) == (kind, tuple(shape)),
        f"{name} holds {inputs.kind}s of shape {inputs.shape}, but the clients' data holds "
        f"{kind}s of shape {tuple(shape)}.",
    )
