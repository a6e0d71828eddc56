"""Word vectors in GloVe's text format: a word and its numbers on each line."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from fedbeat.errors import UserError, require

WordId = Callable[[str], int | None]

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_glove(path: Path, width: int, word_id: WordId) -> tuple[Tensor, Tensor]:
    """Return the token ids that the file has a word for, [K], and their vectors, [K, width].

    GloVe lists words, not stems, so each of its words is put through the tokeniser. Where several
    become one token, the first wins, which is the most frequent.
    """
    require(path.is_file(), f"There is no GloVe file {path}. Give it with --data.text.glove.")
    return _read(path, path.stat().st_mtime_ns, width, word_id)


@lru_cache(maxsize=2)  # `modified` serves only as part of the cache's key.
def _read(path: Path, modified: int, width: int, word_id: WordId) -> tuple[Tensor, Tensor]:
    vectors: dict[int, list[float]] = {}
    try:
        with io.TextIOWrapper(_open(path, width), encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                word, *values = line.replace("\t", " ").rstrip(" \n").split(" ")
                is_word2vec_header = number == 1 and len(values) == 1 and word.isdecimal()
                if not values or is_word2vec_header:
                    continue
                # A few published words hold spaces, so only the first line must match exactly.
                if len(values) < width or (len(values) > width and not vectors):
                    raise UserError(
                        f"Line {number} of {path} has {len(values)} numbers, but the network's "
                        f"embedding_size is {width}. Make the two agree."
                    )
                token = word_id(word) if len(values) == width else None
                if token is not None and token not in vectors:
                    vectors[token] = [float(value) for value in values]
    except UserError:
        raise
    except (OSError, EOFError, ValueError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path} as word vectors: {error}") from error
    require(vectors, f"{path} has a vector for no word of the vocabulary.")
    return torch.tensor(list(vectors)), torch.tensor(list(vectors.values()))


def _open(path: Path, width: int) -> IO[bytes]:
    if path.suffix != ".zip":
        return _OPENERS.get(path.suffix, open)(path, "rb")
    with zipfile.ZipFile(path) as archive:  # The published archives hold one file per width.
        names = archive.namelist()
        return archive.open(next((name for name in names if f".{width}d" in name), names[0]))
