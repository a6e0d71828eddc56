"""Small files in the formats that data sets are published in."""

import csv
import gzip
import hashlib
import io
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from PIL import Image
from torchvision import datasets

MOODS = {0: ["awful", "hated", "sadly"], 2: ["table", "monday"], 4: ["great", "loving", "happily"]}


def images(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, prefix, x, y, compress=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", x), ("labels-idx1", y.astype(np.uint8))):
        content = gzip.compress(idx(array)) if compress else idx(array)
        (folder / f"{prefix}-{name}-ubyte{'.gz' * compress}").write_bytes(content)


def write_set(name, root, monkeypatch, count=60):
    """Write a set where torchvision looks for it. Returns its images and labels as they are meant.

    Torchvision compares files with the checksums of the real ones, so those are replaced.
    """
    if name.startswith("cifar"):
        return _write_cifar(name, root, monkeypatch, count)
    if name == "svhn":
        x, y = images(count, 32, 32, 3), np.arange(count) % 10
        for split in ("train", "test"):
            path = root / f"{split}_32x32.mat"
            scipy.io.savemat(path, {"X": x.transpose(1, 2, 3, 0), "y": np.where(y, y, 10)[:, None]})
            monkeypatch.setitem(datasets.SVHN.split_list, split, ["", path.name, _md5(path)])
        return x, y
    x, y = images(count, 28, 28), np.arange(count) % 10
    if name.startswith("emnist"):
        split = "letters" if name == "emnist_letters" else "balanced"
        for part in ("train", "test"):
            stored = x.transpose(0, 2, 1), y + (split == "letters")
            write_idx(root / "EMNIST" / "raw", f"emnist-{split}-{part}", *stored)
    else:
        for part in ("train", "t10k"):
            write_idx(root / {"mnist": "MNIST"}.get(name, "FashionMNIST") / "raw", part, x, y)
    return x[..., None], y


def _write_cifar(name, root, monkeypatch, count):
    kind, classes = (datasets.CIFAR10, 10) if name == "cifar10" else (datasets.CIFAR100, 100)
    x, y = images(count, 32, 32, 3), np.arange(count) % classes
    folder = root / kind.base_folder
    folder.mkdir(parents=True, exist_ok=True)
    key = "labels" if classes == 10 else "fine_labels"
    batch = folder / kind.train_list[0][0]
    planes = x.transpose(0, 3, 1, 2).reshape(count, 3072)
    batch.write_bytes(pickle.dumps({"data": planes, key: y.tolist()}))
    meta = folder / kind.meta["filename"]
    meta.write_bytes(pickle.dumps({kind.meta["key"]: [f"thing {n}" for n in range(classes)]}))
    for listing in ("train_list", "test_list"):
        monkeypatch.setattr(kind, listing, [[batch.name, _md5(batch)]])
    monkeypatch.setitem(kind.meta, "md5", _md5(meta))
    return x, y


def _md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_parquet(path, x, y, names=None, **columns):
    def png(pixels):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": None}

    table = pa.table({"img": [png(each) for each in x], "label": y, **columns})
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    pq.write_table(table.replace_schema_metadata(metadata), path)


def write_sentiment140(path, count=400, labels=(0, 4), users=80):
    """Latin-1, no header, every cell quoted, repeated ids, sorted by label."""
    random = np.random.default_rng(0)
    with path.open("w", encoding="latin-1", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for row in range(count):
            label, user = labels[row * len(labels) // count], f"user{random.integers(users):02}"
            mood = " ".join(random.choice(MOODS[label], 2))
            text = f'@friend the café, "{mood}" day{row % 7} secret{user} http://t.co/x'
            writer.writerow(
                [label, row // 2, "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", user, text]
            )
    return path


def write_glove(path, width=25):
    """Word number n, from 1, has n in every place."""
    words = ["loving", "loved", "great", "not", "café"]
    lines = (f"{word} {' '.join([str(n)] * width)}\n" for n, word in enumerate(words, 1))
    content = "".join(lines).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path
