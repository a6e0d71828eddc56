"""Sums of nested dicts whose keys differ between sites, such as counts by category.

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

# A key is cut into pieces of one size. Each starts with the key's hash and its own position.
PIECE, HASH, POSITION = 64, 12, 4
CONTENT = PIECE - HASH - POSITION
# A piece goes into one cell of each part of the table, with a count and a checksum.
PARTS, WIDTH = 3, 2 + PIECE // 4

Leaves = Mapping[str, np.ndarray]


def leaves_of(content: Mapping[str, Any], path: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Numbers and arrays, each under a key that holds its path and its shape."""
    leaves: dict[str, np.ndarray] = {}
    for name, each in content.items():
        if isinstance(each, Mapping):
            leaves |= leaves_of(each, [*path, name])
        elif each is not None:
            array = np.asarray(each, np.float64)
            leaves[json.dumps([*path, name, array.shape], separators=(",", ":"))] = array
    return leaves


def values_of(leaves: Leaves, keys: Iterable[str]) -> Tensor:
    """One vector, with zeros for the keys that are other sites' alone."""
    parts = [leaves[key].ravel() if key in leaves else np.zeros(_size(key)) for key in keys]
    return torch.from_numpy(np.concatenate([np.empty(0), *parts]))


def nested(keys: Iterable[str], values: Tensor) -> dict[str, Any]:
    """The inverse of the two above, in plain numbers and lists. Whole numbers are ints."""
    content: dict[str, Any] = {}
    rest = values.numpy()
    for key in keys:
        (*path, name, shape), place = json.loads(key), content
        own, rest = rest[: _size(key)].reshape(shape), rest[_size(key) :]
        for each in path:
            place = place.setdefault(each, {})
        is_whole = (own == own.round()).all() and (abs(own) < 2**53).all()
        place[name] = (own.astype(np.int64) if is_whole else own).tolist()
    return content


def name_of(key: str) -> str:
    """Return the name at the top level under which a leaf's key lies."""
    return json.loads(key)[0]


def pieces_of(keys: Iterable[str]) -> Iterator[bytes]:
    for text in map(str.encode, keys):
        name = hashlib.blake2b(text, digest_size=HASH).digest()
        for start in range(0, len(text), CONTENT):
            content = text[start : start + CONTENT].ljust(CONTENT)
            yield name + start.to_bytes(POSITION, "big") + content


def table_of(pieces: Collection[bytes], cells: int) -> Tensor:
    """[parts, cells, width]."""
    table = np.zeros((PARTS, cells, WIDTH), np.int64)
    places, rows = _entries(pieces, cells)
    np.add.at(table, (np.arange(PARTS), places), rows[:, None])
    return torch.from_numpy(table)


def keys_in(total: Tensor) -> list[str] | None:
    """The keys in a sum of tables, or None if it is too full to tell.

    A cell with one kind of piece gives that piece. Taking it out of its other cells frees more.
    """
    table, found = total.numpy().copy(), defaultdict(list)
    while table.any():
        cells = table[(table[..., 0] > 0) & ~(table % table[..., :1].clip(1)).any(-1)]
        pieces = [row.tobytes() for row in (cells[:, 2:] // cells[:, :1]).astype("<u4")]
        places, rows = _entries(pieces, table.shape[1])
        is_pure = (rows * cells[:, :1] == cells).all(1)
        pure = list({pieces[at]: at for at in np.flatnonzero(is_pure)}.values())
        if not pure:
            return None
        np.subtract.at(table, (np.arange(PARTS), places[pure]), cells[pure, None])
        for at in pure:
            found[pieces[at][:HASH]].append(pieces[at])
    texts = (b"".join(each[-CONTENT:] for each in sorted(own)) for own in found.values())
    return sorted(text.decode().rstrip() for text in texts)


def _entries(pieces: Collection[bytes], cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's cell in every part, [N, parts], and what it adds there, [N, width]."""
    salt = cells.to_bytes(8, "big")
    digests = b"".join(hashlib.blake2b(each, digest_size=16, salt=salt).digest() for each in pieces)
    hashes = np.frombuffer(digests, "<u4").reshape(-1, 1 + PARTS).astype(np.int64)
    words = np.frombuffer(b"".join(pieces), "<u4").reshape(-1, PIECE // 4)
    return hashes[:, 1:] % cells, np.column_stack([np.ones_like(hashes[:, 0]), hashes[:, 0], words])


def _size(key: str) -> int:
    return math.prod(json.loads(key)[-1])
