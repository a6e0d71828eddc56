"""A user's own `Dataset` or `LightningDataModule`."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from fedbeat.data.inputs.batches import Arrays, Fetched, fits_in_memory
from fedbeat.data.inputs.images import as_pixels
from fedbeat.data.readers.npz import checked_inputs
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require
from fedbeat.seeding import seeded

KEYS = (("x", "image", "img", "text"), ("y", "label"), ("client",))


def read_dataset(given: object, train: bool) -> Source:
    """Items are `x`, `(x, label)`, `(x, label, client)`, or dicts with such keys."""
    dataset = _dataset(given, train)
    name = type(dataset).__name__
    require(
        isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset),
        f"{name} must be a name, a path, or a Dataset that has a length and at least one item.",
    )

    def item(row: int) -> list[Any]:
        with seeded("dataset", row):  # A random transform gives one result, on every worker.
            return _parts(dataset[row])

    first = item(0)[0]
    is_text = isinstance(first, str)
    example = np.array([first]) if is_text else checked_inputs(_array(first)[None], name)

    def checked(x: Any, row: int) -> Any:
        own = x if is_text else checked_inputs(_array(x)[None], f"item {row} of {name}")[0]
        if not is_text and own.shape != example.shape[1:]:
            raise UserError(f"Items 0 and {row} of {name} differ in shape. Resize them to one.")
        return own

    kept = is_text or fits_in_memory(example.nbytes * len(dataset))
    x: Any = np.empty(
        (len(dataset) * kept, *example.shape[1:]), object if is_text else example.dtype
    )
    labels, clients = [], []
    for row in range(len(dataset)):
        own, label, client = item(row)
        if kept:
            x[row] = checked(own, row)
        labels.append(_cell(label))
        clients.append(_cell(client))
    if not kept:
        like = Arrays(torch.from_numpy(example))
        x = Fetched(lambda row: checked(item(row)[0], row), len(dataset), like.kind, like.shape)
    source = Source(name, x, None, (), {"client": np.array(clients)} if any(clients) else {})
    names = {str(n): str(each) for n, each in enumerate(getattr(dataset, "classes", ()))}
    named = np.array(
        [names.get(each, each) for each in labels] if set(labels) <= set(names) else labels
    )
    return source.with_labels(named) if any(labels) else source


def has_test_loader(given: object) -> bool:
    if not hasattr(given, "test_dataloader"):
        return False
    from lightning import LightningDataModule  # It is slow to import, and files do without it.

    return (
        isinstance(given, LightningDataModule)
        and type(given).test_dataloader is not LightningDataModule.test_dataloader
    ) or "test_dataloader" in getattr(given, "__dict__", {})


def _dataset(given: object, train: bool) -> Any:
    from lightning import LightningDataModule

    if not isinstance(given, LightningDataModule):
        return given
    given.prepare_data()
    given.setup("fit" if train else "test")
    loader = given.train_dataloader() if train else given.test_dataloader()
    require(
        isinstance(getattr(loader, "dataset", None), Dataset),
        f"{type(given).__name__} must return one DataLoader, whose dataset fedbeat then reads.",
    )
    return loader.dataset


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return [next((item[name] for name in names if name in item), None) for names in KEYS]
    return [*item, None, None][:3] if isinstance(item, tuple | list) else [item, None, None]


def _array(x: Any) -> np.ndarray:
    """Channels last. A tensor has them first, as torchvision makes it."""
    if isinstance(x, Image.Image):
        return as_pixels(x.copy(), (1 if x.mode == "L" else 3, x.height, x.width))
    if isinstance(x, torch.Tensor):
        is_channels_first = x.ndim == 3 and not x.shape[2] <= 4 < x.shape[0]
        return (x.permute(1, 2, 0) if is_channels_first else x).numpy(force=True)
    return np.asarray(x)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if (values := np.asarray(value)).size != 1:
        raise UserError(f"A label or a client is one value, not {value}.")
    return str(values.item())
