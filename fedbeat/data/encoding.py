"""Features from a frozen encoder, computed once for each sample and kept on disk."""

import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from fedbeat.data.inputs import PADDING, Arrays, Inputs
from fedbeat.data.readers.named import DEFAULT_ROOT
from fedbeat.data.samples import Samples
from fedbeat.encoders import frozen_encoder, located
from fedbeat.errors import UserError

BATCH = 32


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


def encoded(raw: Inputs, rows: Tensor, encoder: Encoder, root: str | Path | None) -> Features:
    """The features of some rows. Those of all other rows are zero."""
    folder = Path(root or DEFAULT_ROOT).expanduser() / "features"
    samples = Samples(raw, rows)
    samples = samples if (order := samples.by_length()) is None else samples[order]
    console = Console(stderr=True)
    starts = track(
        range(0, len(samples), BATCH),
        "Encoding",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    values = np.zeros((0, 0), np.float32)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / f"{encoder.digest}.sqlite", timeout=600)) as store:
            store.execute("PRAGMA synchronous = NORMAL")
            store.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            for start in starts:
                batch = samples.rows[start : start + BATCH]
                found = _features(raw.take(batch), encoder, store)
                values = values if values.size else np.zeros((len(raw), found.shape[1]), np.float32)
                values[batch.numpy()] = found
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"Cannot keep features in {folder}: {error}. Delete it, or set --data.root."
        ) from error
    return Features(torch.from_numpy(values), raw)


def _features(batch: Tensor, encoder: Encoder, store: sqlite3.Connection) -> np.ndarray:
    contents = (each if encoder.shape else each[each != PADDING] for each in batch)
    about = repr((encoder.size, list(encoder.shape))).encode()
    keys = [hashlib.sha256(about + each.numpy().tobytes()).digest() for each in contents]
    lookup = f"SELECT key, value FROM features WHERE key IN ({','.join('?' * len(keys))})"
    known = dict(store.execute(lookup, keys))
    if new := [index for index, key in enumerate(keys) if key not in known]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.no_grad():
            computed = encoder.module.to(device)(encoder.prepare(batch[new].to(device))).cpu()
        rows = [(keys[i], each.numpy().tobytes()) for i, each in zip(new, computed, strict=True)]
        with store:  # Another process may have come first. Its values then hold for both.
            store.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
        known = dict(store.execute(lookup, keys))
    return np.stack([np.frombuffer(known[key], np.float32) for key in keys])


@cache
def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
