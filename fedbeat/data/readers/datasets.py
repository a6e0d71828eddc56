"""A user's own `Dataset` or `LightningDataModule`."""

import logging
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import (
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from fedbeat.data.inputs.batches import Arrays, LazyInputs, fits_in_memory
from fedbeat.data.inputs.images import as_pixels
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.npz import validate_inputs
from fedbeat.data.readers.outcomes.arrays import with_array_outcomes
from fedbeat.data.source import Source
from fedbeat.errors import UserError, require
from fedbeat.seeding import seeded

log = logging.getLogger(__name__)

# The keys under which a dict may hold an item's input, its label and its client.
ITEM_KEYS = (("x", "image", "img", "text"), ("y", "label"), ("client",))
UNUSED_HOOKS = (
    "val_dataloader",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


def read_dataset(data: object, train: bool, layout: Layout) -> Source:
    """Read a dataset of `x`, `(x, label)`, `(x, label, client)`, or dicts with such keys.

    A label may also be a number, a pair of a time and an event, or a list of labels.
    """
    dataset = _get_dataset(data, train)
    name = type(dataset).__name__
    require(
        isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset),
        f"{name} must be a name, a path, a DataFrame, a LightningDataModule, or a Dataset that has "
        "a length and at least one item.",
    )

    def get_item(row: int) -> list[Any]:
        with seeded("dataset", row):  # A random transform gives one result, on every worker.
            return _unpack(dataset[row])

    first = get_item(0)[0]
    is_text = isinstance(first, str)
    example = (
        np.array([first], object) if is_text else validate_inputs(_to_array(first)[None], name)
    )

    def convert(sample: Any, row: int) -> Any:
        if is_text:
            return sample
        array = validate_inputs(_to_array(sample)[None], f"item {row} of {name}")
        if array.shape != example.shape:
            raise UserError(f"Items 0 and {row} of {name} differ in shape. Resize them to one.")
        return array[0]

    in_memory = is_text or fits_in_memory(example.nbytes * len(dataset))
    x: Any
    if in_memory:
        x = np.empty((len(dataset), *example.shape[1:]), example.dtype)
    else:
        like = Arrays(torch.from_numpy(example))
        x = LazyInputs(
            lambda row: convert(get_item(row)[0], row), len(dataset), like.kind, like.shape
        )
    labels, clients = [], []
    for row in range(len(dataset)):
        sample, label, client = get_item(row)
        if in_memory:
            x[row] = convert(sample, row)
        labels.append(label.tolist() if hasattr(label, "tolist") else label)
        clients.append(_to_string(client))
    source = Source(name, x, None, (), {"client": np.array(clients)} if any(clients) else {})
    classes = tuple(map(str, getattr(dataset, "classes", ())))
    if all(label is None or label == "" for label in labels):
        return source
    has_pairs = isinstance(first_item := dataset[0], Mapping) and "event" in first_item
    if has_pairs and not layout.target and not {*ITEM_KEYS[1]} & first_item.keys():
        layout = replace(layout, target="survival")
    if labelled := with_array_outcomes(source, _stack_labels(labels, layout), layout, classes):
        return labelled
    labels = list(map(_to_string, labels))
    class_names = {str(index): class_name for index, class_name in enumerate(classes)}
    if set(labels) <= class_names.keys():
        labels = [class_names[label] for label in labels]
    return source.with_labels(np.array(labels))


def has_test_loader(data: object) -> bool:
    return _overrides(data, "test_dataloader")


def _overrides(data: object, hook: str) -> bool:
    """Return whether the data is a LightningDataModule that defines this hook."""
    if not hasattr(data, hook):
        return False
    from lightning import LightningDataModule  # It is slow to import, and files do without it.

    return (
        isinstance(data, LightningDataModule)
        and getattr(type(data), hook) is not getattr(LightningDataModule, hook)
    ) or hook in getattr(data, "__dict__", {})


def _get_dataset(data: object, train: bool) -> Any:
    from lightning import LightningDataModule

    if not isinstance(data, LightningDataModule):
        return data
    data.prepare_data()
    data.setup("fit" if train else "test")
    loader = data.train_dataloader() if train else data.test_dataloader()
    require(
        isinstance(getattr(loader, "dataset", None), Dataset),
        f"{type(data).__name__} must return one DataLoader, whose dataset fedbeat then reads.",
    )
    if train:
        _warn_of_unused_parts(data, loader)
    return loader.dataset


def _warn_of_unused_parts(module: object, loader: Any) -> None:
    unused = [hook for hook in UNUSED_HOOKS if _overrides(module, hook)]
    if loader.collate_fn is not default_collate:
        unused.append("collate_fn")
    if type(loader.sampler) not in (RandomSampler, SequentialSampler):
        unused.append("sampler")
    if unused:
        log.warning(
            "Only the datasets of %s are read: clients make their own batches, and hold out their "
            "own rows. Not used: %s.", type(module).__name__, ", ".join(unused),
        )  # fmt: skip


def _unpack(item: Any) -> list[Any]:
    """Return an item's input, label and client, with None for any that it lacks."""
    if isinstance(item, Mapping):
        if "time" in item and "event" in item:
            item = {"label": [_to_string(item["time"]), _to_string(item["event"])], **item}
        return [next((item[name] for name in names if name in item), None) for names in ITEM_KEYS]
    return [*item, None, None][:3] if isinstance(item, tuple | list) else [item, None, None]


def _to_array(x: Any) -> np.ndarray:
    """Return a sample as an array. An image is [H, W, C], though torchvision gives [C, H, W]."""
    if isinstance(x, Image.Image):
        return as_pixels(x.copy(), (1 if x.mode == "L" else 3, x.height, x.width))
    if isinstance(x, torch.Tensor):
        is_channels_first = x.ndim == 3 and not x.shape[2] <= 4 < x.shape[0]
        return (x.permute(1, 2, 0) if is_channels_first else x).numpy(force=True)
    return np.asarray(x)


def _stack_labels(labels: list[Any], layout: Layout) -> np.ndarray:
    """Return times and events, [N, 2], or else N texts, in which lists are written as such."""
    lengths = {len(label) if isinstance(label, list | tuple | set) else None for label in labels}
    if lengths <= {None, 1} and layout.target != "labels":
        return np.array(list(map(_to_string, labels)), object)
    rows = [
        list(map(_to_string, label if isinstance(label, list | tuple | set) else [label]))
        for label in labels
    ]
    if layout.target == "survival" and lengths == {2}:
        return np.array(rows, object)
    return np.array([row[0] if lengths == {None} else str(row) for row in rows], object)


def _to_string(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if (values := np.asarray(value)).size != 1:
        raise UserError(f"A label or a client is one value, not {value}.")
    return str(values.item())
