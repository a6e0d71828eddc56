"""NumPy archives with `x`, `y` and optionally `client`."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.limits import check_archive_size
from fedbeat.data.readers.outcomes.arrays import with_array_outcomes
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return an archive's arrays by their lower-case names."""
    require(zipfile.is_zipfile(path), f"{path} is not an .npz archive. Write it with numpy.savez.")
    try:
        check_archive_size(path)
        with np.load(path, allow_pickle=False) as archive:
            return {name.lower(): archive[name] for name in archive.files}
    except (ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Save numbers or plain strings, not Python objects."
        ) from error


def read_npz(path: Path) -> Source:
    """Return an archive's inputs, with its labels `y` and its other arrays as fields."""
    arrays = read_arrays(path)
    require("x" in arrays, f"{path} needs an array named x. It has: {', '.join(arrays)}.")
    x = validate_inputs(arrays.pop("x"), path)
    columns = {
        name: values.reshape(-1)
        for name, values in arrays.items()
        if values.shape in ((len(x),), (len(x), 1))
    }
    if "y" in arrays and arrays["y"].ndim == 2 and len(arrays["y"]) == len(x):
        columns.setdefault("y", arrays["y"])
    for name in arrays.keys() & {"y", "client"} - columns.keys():
        raise UserError(
            f"{name} in {path} has shape {arrays[name].shape}, but needs one value for each of "
            f"{len(x)} rows."
        )
    if "client" in columns and columns["client"].dtype.kind == "f":
        _require_finite(columns["client"], f"client in {path}")
    keys = {"id": columns["id"]} if "id" in columns else {}
    return Source(str(path), x, None, (), columns, keys)


def add_npz_labels(source: Source, layout: Layout) -> Source:
    """Return a source from `read_npz` with its field `y`, or `time` and `event`, as labels."""
    fields = dict(source.fields)
    y, source = fields.pop("y", None), replace(source, fields=fields)
    if labelled := with_array_outcomes(source, y, layout):
        return labelled
    if y is None or layout.is_new_input:
        return source
    require(
        y.ndim == 1,
        f"y in {source.name} has shape {y.shape}, but needs one value for each of {len(y)} rows. "
        "For a 0 or a 1 for each label, give --data.target labels, and for a time and an event, "
        "--data.target survival.",
    )
    if y.dtype.kind == "f":
        _require_finite(y, f"y in {source.name}")
    return source.with_labels(y)


def validate_inputs(x: np.ndarray, path: Path | str) -> np.ndarray:
    """Return images [N, H, W, C], float32 vectors [N, D] or N strings, and refuse all else."""
    require(x.size > 0, f"x in {path} is empty.")
    if x.dtype.kind == "U" and x.ndim == 1:
        return x.astype(object)
    require(
        x.dtype.kind in "buif" and x.ndim in (2, 3, 4),
        f"x in {path} is {x.dtype} of shape {x.shape}. Expected images [N, H, W, C], "
        "vectors [N, D] or N strings.",
    )
    if x.ndim == 3:
        x = x[..., None]
    require(
        x.ndim == 2 or not x.shape[1] <= 4 < x.shape[3],
        f"x in {path} has shape {x.shape}, which looks channels-first. Save "
        "x.transpose(0, 2, 3, 1).",
    )
    if x.dtype != np.uint8 or x.ndim == 2:
        x = x.astype(np.float32)
        _require_finite(x, f"x in {path}")
    return np.ascontiguousarray(x)


def _require_finite(values: np.ndarray, description: str) -> None:
    bad_rows = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
    require(
        len(bad_rows) == 0,
        f"{description} holds NaN or infinity in {len(bad_rows)} rows, among them "
        f"{bad_rows[:5].tolist()}.",
    )
