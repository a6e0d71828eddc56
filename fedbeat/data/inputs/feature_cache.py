"""Features from a frozen encoder, computed once for each sample and kept on disk."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.data.inputs.allocator import keep_freed_memory
from fedbeat.data.inputs.batches import PADDING, Arrays, Inputs
from fedbeat.data.inputs.progress import with_progress
from fedbeat.data.inputs.text import Text, Tokenizer
from fedbeat.data.readers.named import DEFAULT_ROOT
from fedbeat.data.samples import Samples
from fedbeat.encoders import ImageEncoder, TextEncoder
from fedbeat.encoders.frozen import DIGEST_VERSION, frozen_encoder, weights_digest
from fedbeat.encoders.hub import resolve_model_name, split_revision
from fedbeat.encoders.sentences import is_sentence_model
from fedbeat.errors import UserError, require
from fedbeat.files import create_private_file
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)

BATCH_SIZE = 32
TABLE = "vectors (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)"


@dataclass(frozen=True)
class Encoder:
    """A run's pretrained model.

    Args:
        name: Its folder, or its name on the Hub with `@commit`.
        shape: An image as it is handed to it, or () for text.
        size: The side that it stretches images to.
        digest: A hash of its weights if it is frozen, and None if it is fine-tuned.
        as_sentence_model: Whether it reads and pools texts as its own files say.
        digest_version: See `weights_digest`.
    """

    name: str
    shape: Sequence[int] = ()
    size: int | None = None
    digest: str | None = None
    as_sentence_model: bool = False
    digest_version: int = DIGEST_VERSION

    @classmethod
    def find(cls, name: str, is_text: bool, earlier: Run | None = None) -> "Encoder":
        """Return the encoder of that name, before `for_inputs` has set it up.

        If the `earlier` run used it, return that run's, with its revision and its pooling.
        """
        if stored := stored_encoder(name, earlier):
            return stored
        name = resolve_model_name(name)
        return cls(name, as_sentence_model=is_text and is_sentence_model(name))

    def for_inputs(self, shape: Sequence[int], size: int | None, frozen: bool) -> "Encoder":
        """Return the encoder for images of that shape, or for texts, with its digest if frozen."""
        encoder = replace(self, shape=list(shape), size=size)
        if frozen and encoder.digest and encoder._matches_digest:
            return encoder
        digest = weights_digest(encoder._load()) if frozen else None
        return replace(encoder, digest=digest, digest_version=DIGEST_VERSION)

    @property
    def native_size(self) -> int:
        """The side of the images that the model was trained on."""
        return cast(int, frozen_encoder(self.name, False, None, False).size)

    @property
    def arguments(self) -> list[str | int | None]:
        """What `FineTuned` takes as `pretrained`."""
        return [self.name, self.size, True] if self.as_sentence_model else [self.name, self.size]

    @property
    def module(self) -> nn.Module:
        require(
            self._matches_digest,
            f"The weights of {self.name} are not those that the run was trained on.",
        )
        return self._load()

    def tokenizer(self, text: Text) -> Tokenizer:
        return Tokenizer(text, pretrained=self.name, as_sentence_model=self.as_sentence_model)

    def prepare(self, raw: Tensor) -> Tensor:
        """Turn a batch as `Inputs.take` gives it into what the module takes."""
        return raw.permute(0, 3, 1, 2) / 255 if self.shape else raw

    def _load(self) -> ImageEncoder | TextEncoder:
        return frozen_encoder(self.name, not self.shape, self.size, self.as_sentence_model)

    @cached_property
    def _matches_digest(self) -> bool:
        """Whether the model's files still match the digest, as far as that can tell."""
        module = self._load()
        if weights_digest(module, self.digest_version) == self.digest:
            return True
        cannot_tell = self.digest_version == 1 and bool(module.computed)
        if cannot_tell:
            log.warning(
                "Cannot tell whether %s still has the weights that the run was trained on: the "
                "checksum that it stored differs between processors. It is used as it is.",
                self.name,
            )
        return cannot_tell


@dataclass(frozen=True)
class Features(Arrays):
    """Vectors, with the images or texts that they stand for."""

    raw: Inputs


def stored_encoder(name: str, run: Run | None) -> Encoder | None:
    """Return the run's encoder, if it is the model of that name."""
    if not (stored := run and run.data["description"]["encoder"]):
        return None
    model, revision = split_revision(name)
    stored_model, stored_revision = split_revision(stored["name"])
    is_same = stored_model == model and revision in (None, stored_revision)
    return Encoder(**stored) if is_same else None


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_features(
    raw: Inputs,
    rows: Tensor,
    encoder: Encoder,
    root: str | Path | None,
    device: torch.device | None = None,
) -> Features:
    """Compute the features of some rows, by default on a GPU. Those of other rows are zero."""
    device = device or default_device()
    folder = Path(root or DEFAULT_ROOT).expanduser() / "features"
    path = folder / f"{encoder.digest}.sqlite"
    samples = Samples(raw, rows)
    if (order := samples.by_length()) is not None:
        samples = samples[order]
    starts = range(0, len(samples), BATCH_SIZE)
    values = np.zeros((0, 0), np.float32)
    try:
        create_private_file(path)
        with closing(sqlite3.connect(path, timeout=600)) as store:
            store.execute("PRAGMA synchronous = NORMAL")
            store.execute(f"CREATE TABLE IF NOT EXISTS {TABLE}")
            for start in with_progress(starts, len(starts), "Encoding"):
                batch = samples.rows[start : start + BATCH_SIZE]
                features = _encode_batch(raw.take(batch), encoder, store, device)
                if not values.size:
                    values = np.zeros((len(raw), features.shape[1]), np.float32)
                values[batch.numpy()] = features
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"Cannot keep features in {folder}: {error}. Delete it, or set --data.root."
        ) from error
    return Features(torch.from_numpy(values), raw)


def _encode_batch(
    batch: Tensor, encoder: Encoder, store: sqlite3.Connection, device: torch.device
) -> np.ndarray:
    """Return a batch's features, [N, D]. Compute and store those that the cache lacks."""
    contents = (sample if encoder.shape else sample[sample != PADDING] for sample in batch)
    prefix = repr((encoder.size, list(encoder.shape))).encode()
    keys = [hashlib.sha256(prefix + sample.numpy().tobytes()).digest() for sample in contents]
    cached = _read_cached(keys, store)
    if missing := [index for index, key in enumerate(keys) if key not in cached]:
        keep_freed_memory()
        with torch.no_grad():
            computed = encoder.module.to(device)(encoder.prepare(batch[missing].to(device))).cpu()
        with store:  # Another process may have come first. Its values then hold for both.
            store.execute("BEGIN IMMEDIATE")
            fresh = {
                keys[i]: row.numpy().tobytes() for i, row in zip(missing, computed, strict=True)
            }
            cached = fresh | _read_cached(keys, store)
            rows = [(key, cached[key], zlib.crc32(cached[key])) for key in fresh]
            store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
    return np.stack([np.frombuffer(cached[key], np.float32) for key in keys])


def _read_cached(keys: Sequence[bytes], store: sqlite3.Connection) -> dict[bytes, bytes]:
    """Return the stored features that match their checksums. Damaged ones are computed again."""
    placeholders = ",".join("?" * len(keys))
    lookup = f"SELECT key, CAST(value AS BLOB), checksum FROM vectors WHERE key IN ({placeholders})"
    rows = store.execute(lookup, keys)
    return {key: value for key, value, checksum in rows if value and zlib.crc32(value) == checksum}
