"""Secure sums of nested dicts whose keys differ between sites, such as counts by category.

The keys are found first, through an invertible Bloom lookup table (Goodrich and Mitzenmacher,
2011). The sum of the sites' tables tells which keys there are and how many sites have each, but not
which sites. The values are then summed in the order of those keys.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A key is cut into chunks of one size. Each starts with the key's hash and its offset in the key.
CHUNK_BYTES, HASH_BYTES, OFFSET_BYTES = 64, 12, 4
TEXT_BYTES = CHUNK_BYTES - HASH_BYTES - OFFSET_BYTES
# A chunk is added to one cell of each subtable. A cell holds a count, a checksum and 32-bit words.
SUBTABLES = 3
CELL_WIDTH = 2 + CHUNK_BYTES // 4

# The arrays of a nested dict, each under a key that is the JSON of its path and its shape.
Leaves = Mapping[str, np.ndarray]


def flatten(content: Mapping[str, Any], path: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Return the leaves of a nested dict of numbers and arrays. A value of None is left out."""
    leaves: dict[str, np.ndarray] = {}
    for name, value in content.items():
        if isinstance(value, Mapping):
            leaves |= flatten(value, [*path, name])
        elif value is not None:
            array = np.asarray(value, np.float64)
            leaves[json.dumps([*path, name, array.shape], separators=(",", ":"))] = array
    return leaves


def to_vector(leaves: Leaves, keys: Iterable[str]) -> Tensor:
    """Return the values of the keys end to end, with zeros for keys that this site lacks."""
    parts = [leaves[key].ravel() if key in leaves else np.zeros(_leaf_size(key)) for key in keys]
    return torch.from_numpy(np.concatenate([np.empty(0), *parts]))


def from_vector(keys: Iterable[str], vector: Tensor) -> dict[str, Any]:
    """Undo `to_vector` and `flatten`, into plain numbers and lists. Whole numbers become ints."""
    content: dict[str, Any] = {}
    remaining = vector.numpy()
    for key in keys:
        *path, name, shape = json.loads(key)
        size = math.prod(shape)
        array, remaining = remaining[:size].reshape(shape), remaining[size:]
        if (array == array.round()).all() and (abs(array) < 2**53).all():
            array = array.astype(np.int64)
        parent = content
        for step in path:
            parent = parent.setdefault(step, {})
        parent[name] = array.tolist()
    return content


def top_level_name(key: str) -> str:
    """Return the first name in a leaf's path."""
    return json.loads(key)[0]


def split_into_chunks(keys: Iterable[str]) -> Iterator[bytes]:
    for text in map(str.encode, keys):
        key_hash = hashlib.blake2b(text, digest_size=HASH_BYTES).digest()
        for offset in range(0, len(text), TEXT_BYTES):
            padded = text[offset : offset + TEXT_BYTES].ljust(TEXT_BYTES)
            yield key_hash + offset.to_bytes(OFFSET_BYTES, "big") + padded


def build_table(chunks: Collection[bytes], num_cells: int) -> Tensor:
    """Return the lookup table that holds these chunks, [SUBTABLES, num_cells, CELL_WIDTH]."""
    table = np.zeros((SUBTABLES, num_cells, CELL_WIDTH), np.int64)
    positions, entries = _hash_chunks(chunks, num_cells)
    np.add.at(table, (np.arange(SUBTABLES), positions), entries[:, None])
    return torch.from_numpy(table)


def count_chunks(total: Tensor) -> int:
    """Return how many chunks were added to a sum of tables, however full it is."""
    return int(total[0, :, 0].sum())


def recover_keys(total: Tensor) -> dict[str, int] | None:
    """Return how many of the summed tables hold each key, by sorted key, or None if too full.

    A pure cell, which holds only copies of one chunk, gives that chunk. Subtracting the chunk from
    its other cells makes more cells pure.
    """
    table = total.numpy().copy()
    chunks_by_key = defaultdict(list)
    holders = {}
    while table.any():
        # A pure cell is a multiple of its count. The checksum then tells whether it really is pure.
        is_multiple = ~(table % table[..., :1].clip(1)).any(-1)
        cells = table[(table[..., 0] > 0) & is_multiple]
        counts = cells[:, :1]
        chunks = [words.tobytes() for words in (cells[:, 2:] // counts).astype("<u4")]
        positions, entries = _hash_chunks(chunks, table.shape[1])
        is_pure = (entries * counts == cells).all(1)
        # A chunk may be pure in several subtables, and must be subtracted only once.
        pure = list({chunks[index]: index for index in np.flatnonzero(is_pure)}.values())
        if not pure:
            return None
        np.subtract.at(table, (np.arange(SUBTABLES), positions[pure]), cells[pure, None])
        for index in pure:
            key_hash = chunks[index][:HASH_BYTES]
            chunks_by_key[key_hash].append(chunks[index])
            holders[key_hash] = int(counts[index, 0])
    keys = {_join_chunks(chunks): holders[key_hash] for key_hash, chunks in chunks_by_key.items()}
    return dict(sorted(keys.items()))


def _join_chunks(chunks: Iterable[bytes]) -> str:
    """Return the key that was cut into these chunks, which sort by their offsets."""
    return b"".join(chunk[-TEXT_BYTES:] for chunk in sorted(chunks)).decode().rstrip()


def _hash_chunks(chunks: Collection[bytes], num_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each chunk's cells, [chunks, SUBTABLES], and its entry, [chunks, CELL_WIDTH]."""
    salt = num_cells.to_bytes(8, "big")
    digests = [hashlib.blake2b(chunk, digest_size=16, salt=salt).digest() for chunk in chunks]
    hashes = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 1 + SUBTABLES).astype(np.int64)
    checksums, positions = hashes[:, 0], hashes[:, 1:] % num_cells
    words = np.frombuffer(b"".join(chunks), "<u4").reshape(-1, CHUNK_BYTES // 4)
    return positions, np.column_stack([np.ones_like(checksums), checksums, words])


def _leaf_size(key: str) -> int:
    return math.prod(json.loads(key)[-1])
