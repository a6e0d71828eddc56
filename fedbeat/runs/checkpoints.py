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
MANY_CLASSES, UNUSUAL_SHARE = 256, 0.1
PACKED = "(least of each row)"


def save(path: Path, content: Mapping[str, Any], *, private: bool = False) -> None:
    """Tensors go to the CPU, so that the file loads on any machine."""
    content = on_device({**content, **STAMPS}, "cpu")
    stored = {
        name: each if name == "state_dict" else _packed(each) for name, each in content.items()
    }
    with atomic_write(path, private=private) as file:
        try:
            torch.save(stored, file)
        except RuntimeError as error:  # Torch hides a failed write behind an error of its own.
            raise error.__context__ or error from None


def snapshot(content: Any) -> Any:
    """A copy on the CPU, which later rounds cannot change."""
    if isinstance(content, torch.Tensor):
        return content.detach().to("cpu", copy=True)
    if isinstance(content, Mapping):
        return {name: snapshot(each) for name, each in content.items()}
    return type(content)(map(snapshot, content)) if type(content) in (list, tuple) else content


def load(path: Path, device: torch.device | None = None) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise  # Another user's private state is not damaged.
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(path) from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise _damaged(path)
    require_known_format(content, path)
    content = migrate_checkpoint(tree_map(_unpacked, content, is_leaf=_is_packed))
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
        raise _damaged(path)


def on_device(content: Any, device: torch.device | str) -> Any:
    """Return nested dicts and lists with all of their tensors on this device."""
    return tree_map_only(torch.Tensor, lambda each: each.to(device), content)


def _packed(content: Any) -> Any:
    def pack(table: torch.Tensor) -> Any:
        if not (table.ndim == 2 and len(table) == table.shape[1] >= MANY_CLASSES):
            return table
        is_unusual = table != (least := table.amin(1, keepdim=True))
        if is_unusual.sum() > UNUSUAL_SHARE * table.numel():
            return table
        return {PACKED: least, "places": is_unusual.nonzero().int(), "values": table[is_unusual]}

    return tree_map_only(torch.Tensor, pack, content)


def _is_packed(content: Any) -> bool:
    return isinstance(content, dict) and PACKED in content


def _unpacked(content: Any) -> Any:
    if not _is_packed(content):
        return content
    least = content[PACKED]
    return least.repeat(1, len(least)).index_put_(tuple(content["places"].T), content["values"])


def _damaged(path: Path) -> UserError:
    return UserError(
        f"The checkpoint {path} is damaged. Restore it from a copy, or delete the folders of its "
        "stage and of the stages after it to train those again."
    )
