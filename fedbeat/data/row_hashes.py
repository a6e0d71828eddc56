"""Hashes of rows, which keep related rows on one side of every split.

A row's key is a hash of its group, else of its id, else of its content. The key and the seed decide
the row's side. So sites agree without talking, and a row keeps its side when others are added.
"""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.inputs.batches import LazyInputs
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import CELL_END
from fedbeat.data.source import Source, count_distinct
from fedbeat.notices import Minor
from fedbeat.seeding import derive_seed

log = logging.getLogger(__name__)

# Content that is this common is no copy, but a table's few combinations, or an empty text.
COMMON_SHARE, COMMON_COUNT = 0.02, 10
BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class RowKeys:
    """Gives each row a key, which rows of one group, one id or one content share.

    Args:
        keeps_groups_apart: Whether to ignore ids and chance likenesses that would chain many
            groups into one, which could then only be held out whole.
        item_column: The column whose rows with one value are votes on one item.
    """

    source: Source
    group_column: str | None
    seed: int
    keeps_groups_apart: bool
    item_column: str | None = None

    def draws(self, purpose: str) -> np.ndarray:
        """Return a number in [0, 1) for each row, [N]. Rows with the same key get the same."""
        return (_mix_bits(self.keys ^ np.uint64(derive_seed(self.seed, purpose))) >> 11) / 2.0**53

    def log_repeats(self) -> None:
        is_labelled = self.source.y >= 0
        for attribute, hashes in self._links.items():
            distinct = count_distinct(hashes[is_labelled])
            if attribute == self.source.found_group:
                log.warning(
                    "The column '%s' identifies a person: %s in %s rows. Each one's rows are held "
                    "out together, and it is no feature. --data.find_groups false turns this off.",
                    attribute, f"{distinct:,}", f"{np.count_nonzero(is_labelled):,}",
                )  # fmt: skip
            elif repeats := np.count_nonzero(is_labelled) - distinct:
                log.warning(
                    Minor(
                        "Rows of %s that repeat an earlier row's %s: %s. Such rows are held out "
                        "together or not at all."
                    ),
                    self.source.name,
                    attribute,
                    f"{repeats:,}",
                )

    @cached_property
    def keys(self) -> np.ndarray:
        return _connected_keys(*self._links.values())

    @cached_property
    def contents(self) -> np.ndarray:
        """A hash of each row's input. Rows without any input are no copies of each other."""
        hashes = content_hashes(self.source)
        if self.keeps_groups_apart and len(rows := self.source.empty_rows):
            hashes = hashes.copy()
            hashes[rows] = _mix_bits(np.arange(1, len(rows) + 1, dtype=np.uint64))
        return hashes

    @cached_property
    def _links(self) -> dict[str, np.ndarray]:
        """Hashes, [N], of each attribute that ties rows together. The first gives the key."""
        source, group = self.source, self.group_column
        contents = self._separate_common(self.contents)
        links = {group: hash_cells(source.column(group), contents)} if group else {}
        if item := self.item_column:
            links[item] = hash_cells(source.column(item), contents)
        if group and self.keeps_groups_apart:
            return links | {"content": _break_long_chains(contents, links[group])}
        if source.id_column and source.id_column in source.keys:
            links["id"] = hash_cells(source.keys[source.id_column], contents)
        return links | {"content": contents}

    def _separate_common(self, hashes: np.ndarray) -> np.ndarray:
        """Give distinct hashes to rows whose content is too common for them to be copies."""
        distinct, counts = np.unique(hashes, return_counts=True)
        hashes = hashes.copy()
        for common in distinct[is_common(counts)]:
            rows = np.flatnonzero(hashes == common)
            hashes[rows] = _mix_bits(common + np.arange(len(rows), dtype=np.uint64))
        return hashes


def is_common(counts: np.ndarray) -> np.ndarray:
    """Return for each count of rows with equal content whether they are too many to be copies."""
    return counts > max(COMMON_COUNT, COMMON_SHARE * counts.sum())


def _connected_keys(*links: np.ndarray) -> np.ndarray:
    """Return for each row the least first hash in its connected component, [N].

    Two rows are connected if they have the same hash in any of the `links`.
    """
    keys = links[0]
    repeated = (hashes for hashes in links if count_distinct(hashes) < len(hashes))
    groups = [np.unique(hashes, return_inverse=True)[1] for hashes in repeated]
    while groups:
        previous_keys = keys
        for codes in groups:
            min_keys = np.full(codes.max() + 1, np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(min_keys, codes, keys)
            keys = min_keys[codes]
        if np.array_equal(keys, previous_keys):
            break
    return keys


def _break_long_chains(contents: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return hashes of content that differ by group wherever equal rows would join many groups."""
    _, chains, sizes = np.unique(
        _connected_keys(groups, contents), return_inverse=True, return_counts=True
    )
    return np.where(is_common(sizes)[chains], _mix_bits(_mix_bits(contents) ^ groups), contents)


def group_hashes(source: Source, column: str) -> np.ndarray:
    """Return a hash of each row's group, int64 [N]. A row with an empty cell is its own group."""
    return hash_cells(source.column(column), np.arange(len(source), dtype=np.uint64)).view(np.int64)


def content_hashes(source: Source) -> np.ndarray:
    """Return a hash of each row's input, uint64 [N], without the label. Images must be decoded."""
    x = source.x
    if isinstance(x, Records):
        return _hash_records(x)
    if source.is_text:
        texts = (text.rpartition(CELL_END)[2] for text in source.texts)
        return _hash_bytes(" ".join(text.casefold().split()).encode() for text in texts)
    assert isinstance(x, np.ndarray | LazyInputs)
    samples = map(x.fetch, range(len(x))) if isinstance(x, LazyInputs) else x
    return _hash_bytes(sample.tobytes() for sample in samples)


def _hash_records(records: Records) -> np.ndarray:
    """Hash rows in a way that ignores the order of columns and a site's other categories."""
    total = np.zeros(len(records), np.uint64)
    for column, values in zip(records.columns, records.values.T, strict=True):
        salt = np.uint64(derive_seed(column.name))
        names = _hash_bytes(name.encode() for name in column.categories or ())
        by_code = np.append(_mix_bits(names ^ salt), np.uint64(0))  # A gap adds nothing.
        for block in _blocks(len(records)):
            cells = values[block] + 0.0  # Adding zero turns -0 into 0.
            if column.categories:
                total[block] += by_code[np.fmin(cells, len(names)).astype(int)]
            else:
                total[block] += _mix_bits(cells.view(np.uint64) ^ salt) * ~np.isnan(cells)
    return total


def hash_cells(cells: np.ndarray | pa.ChunkedArray, otherwise: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each short cell, and `otherwise` for an empty one. 7.0 is 7."""
    column = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else pa.array(cells)
    column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    column = pc.if_else(pc.ends_with(column, ".0"), pc.utf8_slice_codeunits(column, 0, -2), column)
    starts = np.frombuffer(column.buffers()[1], np.int64)[: len(column) + 1]
    content, lengths = np.frombuffer(column.buffers()[2], np.uint8), np.diff(starts)
    hashes = lengths.astype(np.uint64)
    for block in _blocks(len(column)):
        rows = np.arange(block.start, block.stop)
        for position in range(lengths[block].max()):
            rows = rows[lengths[rows] > position]
            bits = hashes[rows]
            hashes[rows] = _mix_bits(bits << 8 ^ bits >> 56 ^ content[starts[rows] + position])
    return np.where(lengths == 0, otherwise, hashes)


def _blocks(num_rows: int) -> list[slice]:
    """Cut rows into blocks whose temporary arrays stay in the processor's cache."""
    starts = range(0, num_rows, BLOCK_ROWS)
    return [slice(start, min(start + BLOCK_ROWS, num_rows)) for start in starts]


def _hash_bytes(contents: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(digests, "<u8")


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, after which every bit depends on all of the input's bits."""
    bits = bits ^ (bits >> 30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> 27
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    return bits
