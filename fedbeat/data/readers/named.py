"""Public image sets by name: scikit-learn's digits, and those that torchvision fetches."""

import gzip
import inspect
from pathlib import Path
from typing import Any

import numpy as np

from fedbeat.data.source import Source
from fedbeat.errors import UserError

DEFAULT_ROOT = Path("~/.cache/fedbeat")
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


# By name, torchvision's class and its `split`. Torchvision is slow to import, so that is put off.
TORCHVISION = {
    "cifar10": ("CIFAR10", None),
    "cifar100": ("CIFAR100", None),
    "svhn": ("SVHN", None),
    "mnist": ("MNIST", None),
    "fashion_mnist": ("FashionMNIST", None),
    "emnist": ("EMNIST", "balanced"),
    **{
        f"emnist_{split}": ("EMNIST", split)
        for split in ("byclass", "bymerge", "balanced", "letters", "digits", "mnist")
    },
}
# These have their test part among the training rows, for protocols that cut their own.
MERGED = {f"{name}_merged": name for name in ("cifar10", "cifar100", "mnist", "fashion_mnist")}
NAMES = ("digits", *TORCHVISION, *MERGED)
DIGIT_NAMES = tuple("0123456789")


def read_named(name: str, root: str | Path | None, train: bool) -> Source:
    """Read a set's training or test part from `root`. A missing set is downloaded first."""
    if name == "digits":
        return _read_digits(train)
    if name in MERGED:
        parts = [read_named(MERGED[name], root, is_train) for is_train in (True, False)]
        images, labels = [np.asarray(part.x) for part in parts], [part.y for part in parts]
        return Source(name, np.concatenate(images), np.concatenate(labels), parts[0].classes)
    return _read_images(name, root, train)


def _read_images(name: str, root: str | Path | None, train: bool) -> Source:
    from torchvision import datasets

    folder = Path(root or DEFAULT_ROOT).expanduser()
    if name == "fashion_mnist" and root is None and DEBIAN_FASHION_MNIST.is_dir():
        folder = DEBIAN_FASHION_MNIST
    classes = tuple(datasets.FashionMNIST.classes) if name == "fashion_mnist" else DIGIT_NAMES
    part = "train" if train else "t10k"
    images = folder / f"{part}-images-idx3-ubyte.gz"
    try:
        if name in ("mnist", "fashion_mnist") and images.exists():
            labels = _read_idx(folder / f"{part}-labels-idx1-ubyte.gz").astype(np.int64)
            return Source(name, _read_idx(images)[..., None], labels, classes)
        class_name, split = TORCHVISION[name]
        dataset_class = getattr(datasets, class_name)
        options = _choose_part(dataset_class, split, train)
        dataset = dataset_class(root=folder, download=True, **options)
    except (OSError, EOFError, RuntimeError) as error:
        raise UserError(
            f"Cannot read {name} from {folder} or download it: {str(error).strip()}\n"
            "Point --data.root at a folder that holds its files as torchvision lays them out."
        ) from error
    return _from_torchvision(name, dataset, classes)


def _choose_part(dataset_class: type, split: str | None, train: bool) -> dict[str, Any]:
    """Return the arguments for the training or the test part. SVHN calls the parts splits."""
    if split is None and "split" in inspect.signature(dataset_class).parameters:
        return {"split": "train" if train else "test"}
    return {"train": train, **({"split": split} if split else {})}


def _from_torchvision(name: str, dataset: Any, classes: tuple[str, ...]) -> Source:
    x = np.asarray(dataset.data)
    labels = np.asarray(dataset.labels if name == "svhn" else dataset.targets).astype(np.int64)
    if name == "svhn":
        x = x.transpose(0, 2, 3, 1)  # SVHN is stored with its channels first.
    elif name.startswith("cifar"):
        classes = tuple(dataset.classes)
    elif name.startswith("emnist"):
        x, classes = x.transpose(0, 2, 1), tuple(dataset.classes)  # EMNIST is stored mirrored.
    if name == "emnist_letters":
        labels, classes = labels - 1, classes[1:]  # Its labels count from one.
    return Source(name, np.ascontiguousarray(x if x.ndim == 4 else x[..., None]), labels, classes)


def _read_idx(path: Path) -> np.ndarray:
    """Read an idx file: a magic number that ends in the rank, big-endian sizes, then the bytes."""
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">i4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape).copy()


def _read_digits(train: bool) -> Source:
    """Read a part of the 1,797 digits of 8×8 pixels. Every fifth digit is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    rows = (np.arange(len(digits.target)) % 5 > 0) == train
    x = np.round(digits.images[rows, :, :, None] * (255 / 16)).astype(np.uint8)
    return Source("digits", x, digits.target[rows].astype(np.int64), DIGIT_NAMES)
