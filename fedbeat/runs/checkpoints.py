"""Checkpoint files: tensors and plain values, stamped with the format's version."""

import pickle
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from fedbeat.errors import UserError
from fedbeat.files import atomic_write
from fedbeat.runs.migration import migrate_checkpoint
from fedbeat.runs.run import FORMAT_VERSION, require_known_format

STAMPS = {"format_version": FORMAT_VERSION, "pytorch-lightning_version": version("lightning")}
# A table of classes by classes is packed if it has so many, and at most this share of its entries
# differ from their row's least. Otherwise each client's T would take classes² numbers.
MIN_PACKED_CLASSES, MAX_PACKED_DENSITY = 256, 0.1
PACKED = "(least of each row)"


def save(path: Path, content: Mapping[str, Any], *, private: bool = False) -> None:
    """Write a checkpoint atomically, with its tensors on the CPU so that it loads anywhere."""
    content = on_device({**content, **STAMPS}, "cpu")
    stored = {
        name: value if name == "state_dict" else _pack_matrices(value)
        for name, value in content.items()
    }
    with atomic_write(path, private=private) as file:
        try:
            torch.save(stored, file)
        except RuntimeError as error:  # Torch hides a failed write behind an error of its own.
            raise error.__context__ or error from None


def snapshot(content: Any) -> Any:
    """Return a copy on the CPU, which later rounds cannot change."""
    if isinstance(content, torch.Tensor):
        return content.detach().to("cpu", copy=True)
    if isinstance(content, Mapping):
        return {name: snapshot(value) for name, value in content.items()}
    return type(content)(map(snapshot, content)) if type(content) in (list, tuple) else content


def load(path: Path, device: torch.device | None = None) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise  # Another user's private state is not damaged.
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _damage_error(path) from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise _damage_error(path)
    require_known_format(content, path)
    content = migrate_checkpoint(tree_map(_unpack_matrix, content, is_leaf=_is_packed))
    return on_device(content, device) if device and device.type != "cpu" else content


def verify(path: Path) -> None:
    """Compare the file with its checksums, which `torch.load` does not do."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None
    except PermissionError:
        raise
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, RuntimeError):
        intact = False
    if not intact:
        raise _damage_error(path)


def on_device(content: Any, device: torch.device | str) -> Any:
    """Return nested dicts and lists with all of their tensors on this device."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), content)


def _pack_matrices(content: Any) -> Any:
    """Store each large square matrix as its rows' minima and the few entries above them."""

    def pack(matrix: torch.Tensor) -> Any:
        if not (matrix.ndim == 2 and len(matrix) == matrix.shape[1] >= MIN_PACKED_CLASSES):
            return matrix
        row_min = matrix.amin(1, keepdim=True)
        is_unusual = matrix != row_min
        if is_unusual.sum() > MAX_PACKED_DENSITY * matrix.numel():
            return matrix
        positions = is_unusual.nonzero().int()
        return {PACKED: row_min, "places": positions, "values": matrix[is_unusual]}

    return tree_map_only(torch.Tensor, pack, content)


def _is_packed(content: Any) -> bool:
    return isinstance(content, dict) and PACKED in content


def _unpack_matrix(content: Any) -> Any:
    if not _is_packed(content):
        return content
    row_min = content[PACKED]
    return row_min.repeat(1, len(row_min)).index_put_(tuple(content["places"].T), content["values"])


def _damage_error(path: Path) -> UserError:
    return UserError(
        f"The checkpoint {path} is damaged. Restore it from a copy, or delete the folders of its "
        "stage and of the stages after it to train those again."
    )
