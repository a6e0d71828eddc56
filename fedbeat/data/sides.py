"""Which side of a split each row falls on, so that nothing held out is also trained on.

A row's draw is a seeded hash of its key: its group, else its id, else its content. So sites agree
without talking, and a row keeps its side when others are added.
"""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.inputs.batches import Fetched
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import CELL_END
from fedbeat.data.source import Source, count_distinct
from fedbeat.seeding import derive_seed

log = logging.getLogger(__name__)

# Content that is this common is no copy, but a table's few combinations, or an empty text.
COMMON_SHARE, COMMON_COUNT = 0.02, 10


@dataclass(frozen=True)
class Sides:
    """Draws each row's side.

    Args:
        keeps_groups_apart: Whether to ignore ids and chance likenesses that would chain many
            groups into one, which could then only be held out whole.
    """

    source: Source
    group_column: str | None
    seed: int
    keeps_groups_apart: bool

    def draws(self, purpose: str) -> np.ndarray:
        """A number in [0, 1) for each row of the source. Rows that belong together share it."""
        return (_mixed(self.keys ^ np.uint64(derive_seed(self.seed, purpose))) >> 11) / 2.0**53

    def announce(self) -> None:
        rows = self.source.y >= 0
        for what, hashes in self._links.items():
            distinct = count_distinct(hashes[rows])
            if what == self.source.found_group:
                log.warning(
                    "The column '%s' identifies a person: %s in %s rows. Each one's rows are held "
                    "out together, and it is no feature. --data.find_groups false turns this off.",
                    what, f"{distinct:,}", f"{np.count_nonzero(rows):,}",
                )  # fmt: skip
            elif repeats := np.count_nonzero(rows) - distinct:
                log.warning(
                    "Rows of %s that repeat an earlier row's %s: %s. Such rows are held out "
                    "together or not at all.", self.source.name, what, f"{repeats:,}",
                )  # fmt: skip

    @cached_property
    def keys(self) -> np.ndarray:
        return _joined(*self._links.values())

    @cached_property
    def contents(self) -> np.ndarray:
        return content_hashes(self.source)

    @cached_property
    def _links(self) -> dict[str, np.ndarray]:
        """By what rows may share, a hash of it for each row. The first is the key."""
        content = self._without_common(self.contents)
        group, id_column = self.group_column, self.source.id_column
        if group and self.keeps_groups_apart:
            groups = hash_cells(self.source.column(group), content)
            return {group: groups, "content": _without_long_chains(content, groups)}
        cells = {group: self.source.column(group)} if group else {}
        cells |= (
            {"id": self.source.keys[id_column]}
            if id_column and id_column in self.source.keys
            else {}
        )
        return {name: hash_cells(each, content) for name, each in cells.items()} | {
            "content": content
        }

    def _without_common(self, hashes: np.ndarray) -> np.ndarray:
        distinct, counts = np.unique(hashes, return_counts=True)
        hashes = hashes.copy()
        for common in distinct[is_common(counts)]:
            rows = np.flatnonzero(hashes == common)
            hashes[rows] = _mixed(common + np.arange(len(rows), dtype=np.uint64))
        return hashes


def is_common(counts: np.ndarray) -> np.ndarray:
    """Return for each count of rows with equal content whether they are too many to be copies."""
    return counts > max(COMMON_COUNT, COMMON_SHARE * counts.sum())


def _joined(*links: np.ndarray) -> np.ndarray:
    """Give all rows that a chain of equal hashes joins the least of their first hashes, [N]."""
    keys = links[0]
    repeated = (hashes for hashes in links if count_distinct(hashes) < len(hashes))
    groups = [np.unique(hashes, return_inverse=True)[1] for hashes in repeated]
    while groups:
        before = keys
        for codes in groups:
            least = np.full(codes.max() + 1, np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(least, codes, keys)
            keys = least[codes]
        if np.array_equal(keys, before):
            break
    return keys


def _without_long_chains(contents: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return hashes of content that differ by group wherever equal rows would join many groups."""
    _, chains, sizes = np.unique(_joined(groups, contents), return_inverse=True, return_counts=True)
    return np.where(is_common(sizes)[chains], _mixed(_mixed(contents) ^ groups), contents)


def group_hashes(source: Source, column: str) -> np.ndarray:
    """As int64. A row with an empty cell is a group of its own."""
    return hash_cells(source.column(column), np.arange(len(source), dtype=np.uint64)).view(np.int64)


def content_hashes(source: Source) -> np.ndarray:
    """Of each row's input, without its label. Images must be decoded."""
    x = source.x
    if isinstance(x, Records):
        return _of_records(x)
    if source.is_text:
        texts = (text.rpartition(CELL_END)[2] for text in source.texts)
        return _hashes(" ".join(text.casefold().split()).encode() for text in texts)
    assert isinstance(x, np.ndarray | Fetched)
    samples = map(x.fetch, range(len(x))) if isinstance(x, Fetched) else x
    return _hashes(each.tobytes() for each in samples)


def _of_records(records: Records) -> np.ndarray:
    """The same whatever the order of the columns, and whichever other categories a site has."""
    total = np.zeros(len(records), np.uint64)
    for column, values in zip(records.columns, records.values.T, strict=True):
        gaps = np.isnan(values)
        if column.categories:
            names = _hashes(name.encode() for name in column.categories)
            bits = names[np.where(gaps, 0, values).astype(int)]
        else:
            bits = (values + 0.0).view(np.uint64)  # Adding zero turns -0 into 0.
        total += np.where(gaps, 0, _mixed(bits ^ np.uint64(derive_seed(column.name))))
    return total


def hash_cells(cells: np.ndarray | pa.ChunkedArray, otherwise: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each short cell, and `otherwise` for an empty one. 7.0 is 7."""
    column = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else pa.array(cells)
    column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    column = pc.if_else(pc.ends_with(column, ".0"), pc.utf8_slice_codeunits(column, 0, -2), column)
    starts = np.frombuffer(column.buffers()[1], np.int64)[: len(column) + 1]
    content, lengths = np.frombuffer(column.buffers()[2], np.uint8), np.diff(starts)
    hashes, rows = lengths.astype(np.uint64), np.arange(len(column))
    for position in range(lengths.max()):
        rows = rows[lengths[rows] > position]
        hashes[rows] = _mixed(
            hashes[rows] << 8 ^ hashes[rows] >> 56 ^ content[starts[rows] + position]
        )
    return np.where(lengths == 0, otherwise, hashes)


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in contents)
    return np.frombuffer(digests, "<u8")


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every bit of the result depends on every bit given."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
