"""Images in Parquet, in the layout of Hugging Face datasets."""

import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fedbeat.data.source import Source, encode
from fedbeat.errors import UserError, require

LABEL_COLUMNS = ("label", "labels", "fine_label")


def read_parquet(shards: Sequence[Path]) -> Source:
    """Read a column of `{bytes, path}` images and a column of labels from one or more files."""
    name = str(shards[0])
    try:
        table = pa.concat_tables(pq.read_table(shard) for shard in shards)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {name} as Parquet: {error}") from error
    require(table.num_rows, f"{name} has no rows.")
    images = [each.name for each in table.schema if _holds_images(each.type)]
    require(
        len(images) == 1,
        f"{name} needs one column of images, a struct with `bytes`. Its columns: "
        f"{', '.join(table.column_names)}.",
    )
    written = {each.name.lower(): each.name for each in table.schema if not each.type.num_fields}
    label = next((each for each in LABEL_COLUMNS if each in written), None)
    for needed in written.keys() & {label, "client"}:
        gaps = np.flatnonzero(table[written[needed]].is_null())
        require(len(gaps) == 0, f"{name} has no {needed} in rows {gaps[:5].tolist()}.")
    fields = {lower: table[column].to_numpy() for lower, column in written.items()}
    x = _decode(table[images[0]], name)
    if label is None:
        return Source(name, x, None, (), fields)
    labels, classes = encode(fields.pop(label))
    known = _class_names(table.schema, written[label])
    return Source(name, x, labels, tuple(known.get(each, each) for each in classes), fields)


def _holds_images(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _class_names(schema: pa.Schema, column: str) -> dict[str, str]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names", [])
    return {str(number): name for number, name in enumerate(names)}


def _decode(column: pa.ChunkedArray, name: str) -> np.ndarray:
    pixels = []
    for row, cell in enumerate(column):
        try:
            with Image.open(io.BytesIO(cell["bytes"].as_py() or b"")) as image:
                grey = image.mode in ("1", "L", "LA")
                pixels.append(np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB"))))
        except (OSError, Image.DecompressionBombError) as error:
            raise UserError(f"Row {row} of {name} holds no readable image: {error}") from error
        size, first = pixels[-1].shape[:2], pixels[0].shape[:2]
        require(size == first, f"Images in {name} differ in size: row 0 {first}, row {row} {size}.")
    shape = max(each.shape for each in pixels)  # Grey images among coloured ones become coloured.
    return np.stack([np.broadcast_to(each, shape) for each in pixels])
