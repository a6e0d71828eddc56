"""Features from a frozen encoder, computed once for each sample and kept on disk."""

import hashlib
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.allocator import keep_freed_memory
from fedbeat.data.inputs.batches import PADDING, Arrays, Inputs
from fedbeat.data.inputs.progress import with_progress
from fedbeat.data.readers.named import DEFAULT_ROOT
from fedbeat.data.samples import Samples
from fedbeat.encoders import frozen_encoder, located
from fedbeat.errors import UserError

BATCH = 32
TABLE = "vectors (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)"


@dataclass(frozen=True)
class Encoder:
    """A run's pretrained model.

    Args:
        name: Its name or folder.
        shape: An image as it is handed to it, or () for text.
        size: The side that it stretches images to.
        digest: Of its weights, if it is frozen. None if it is fine-tuned, as part of the network.
    """

    name: str
    shape: Sequence[int]
    size: int | None
    digest: str | None

    @classmethod
    def of(cls, name: str, shape: Sequence[int], size: int | None, frozen: bool) -> "Encoder":
        name = located(name)
        digest = _digest(frozen_encoder(name, not shape, size)) if frozen else None
        return cls(name, list(shape), size, digest)

    @property
    def module(self) -> nn.Module:
        module = frozen_encoder(self.name, not self.shape, self.size)
        if _digest(module) != self.digest:
            raise UserError(
                f"The weights of {self.name} are not those that the run was trained on."
            )
        return module

    def prepare(self, raw: Tensor) -> Tensor:
        """Turn a batch as `Inputs.take` gives it into what the module takes."""
        return raw.permute(0, 3, 1, 2) / 255 if self.shape else raw


@dataclass(frozen=True)
class Features(Arrays):
    """Vectors, with the images or texts that they stand for."""

    raw: Inputs


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def encoded(
    raw: Inputs,
    rows: Tensor,
    encoder: Encoder,
    root: str | Path | None,
    device: torch.device | None = None,
) -> Features:
    """The features of some rows. Those of all other rows are zero. By default a GPU is used."""
    device = device or default_device()
    folder = Path(root or DEFAULT_ROOT).expanduser() / "features"
    samples = Samples(raw, rows)
    samples = samples if (order := samples.by_length()) is None else samples[order]
    starts = range(0, len(samples), BATCH)
    values = np.zeros((0, 0), np.float32)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / f"{encoder.digest}.sqlite", timeout=600)) as store:
            store.execute("PRAGMA synchronous = NORMAL")
            store.execute(f"CREATE TABLE IF NOT EXISTS {TABLE}")
            for start in with_progress(starts, len(starts), "Encoding"):
                batch = samples.rows[start : start + BATCH]
                found = _features(raw.take(batch), encoder, store, device)
                values = values if values.size else np.zeros((len(raw), found.shape[1]), np.float32)
                values[batch.numpy()] = found
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"Cannot keep features in {folder}: {error}. Delete it, or set --data.root."
        ) from error
    return Features(torch.from_numpy(values), raw)


def _features(
    batch: Tensor, encoder: Encoder, store: sqlite3.Connection, device: torch.device
) -> np.ndarray:
    contents = (each if encoder.shape else each[each != PADDING] for each in batch)
    about = repr((encoder.size, list(encoder.shape))).encode()
    keys = [hashlib.sha256(about + each.numpy().tobytes()).digest() for each in contents]
    known = _intact(keys, store)
    if new := [index for index, key in enumerate(keys) if key not in known]:
        keep_freed_memory()
        with torch.no_grad():
            computed = encoder.module.to(device)(encoder.prepare(batch[new].to(device))).cpu()
        with store:  # Another process may have come first. Its values then hold for both.
            store.execute("BEGIN IMMEDIATE")
            fresh = {keys[i]: each.numpy().tobytes() for i, each in zip(new, computed, strict=True)}
            known = fresh | _intact(keys, store)
            rows = [(key, known[key], zlib.crc32(known[key])) for key in fresh]
            store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])


def _intact(keys: Sequence[bytes], store: sqlite3.Connection) -> dict[bytes, bytes]:
    """The stored features that match their checksums. Damaged ones are computed again."""
    marks = ",".join("?" * len(keys))
    lookup = f"SELECT key, CAST(value AS BLOB), checksum FROM vectors WHERE key IN ({marks})"
    rows = store.execute(lookup, keys)
    return {key: value for key, value, checksum in rows if value and zlib.crc32(value) == checksum}


@cache
def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
