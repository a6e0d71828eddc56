"""How a ledger recognises data: by its path, its ids, its groups or its rows' contents."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np
import safetensors.numpy
from scipy.stats import binom

from fedbeat.data.auxiliary_sets import read_part
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.options import FederatedData
from fedbeat.data.readers.layout import normalize_name
from fedbeat.data.readers.tables.groups import PERSON_ID
from fedbeat.data.readers.tables.non_features import ID
from fedbeat.data.row_hashes import content_hashes, hash_cells
from fedbeat.data.rules import ReadingRules
from fedbeat.data.source import Source
from fedbeat.seeding import derive_seed

# Two data sets count as the same if this share of the smaller one is in both.
MIN_OVERLAP = 0.1
# Rows that agree in the shared columns count only if chance explains them less often than this.
MAX_P_VALUE = 1e-4
# A ledger keeps the cells of at most so many rows of a data set.
STORED_ROWS = 50_000


@dataclass(frozen=True)
class DataIdentity:
    """The hashes by which a data set is recognised.

    Args:
        path: Where it was read, as an absolute path.
        rows: The distinct hashes of whole inputs, as uint64.
        ids: By column, the distinct hashes of ids or groups, as uint64. They are salted with the
            site's name, since every site has a patient 1.
        cells: By feature column, a hash of each row's cell, uint16 [N].
        cell_share: The share of the rows that `cells` holds.
        group_column: The column whose groups a run protects, or "" if it protects rows.
        largest_group: The most rows that one such group has.
    """

    path: str
    rows: np.ndarray
    ids: Mapping[str, np.ndarray] = field(default_factory=dict)
    cells: Mapping[str, np.ndarray] = field(default_factory=dict)
    cell_share: float = 1.0
    group_column: str = ""
    largest_group: int = 1

    def matches(self, stored: "DataIdentity") -> bool:
        """Return whether these marks, which hold all rows, are of the same data as stored ones."""
        id_pairs = ((ours, theirs) for ours in self.ids.values() for theirs in stored.ids.values())
        return (
            _are_nested(self.path, stored.path)
            or _overlap(self.rows, stored.rows) >= MIN_OVERLAP
            or any(_overlap(*pair) >= MIN_OVERLAP for pair in id_pairs)
            or self._matches_in_shared_columns(stored)
        )

    def match_mixed(self, path: str, hashes: np.ndarray) -> str | None:
        """Compare with an entry of release 0.2, which holds the hashes of rows and ids in one set.

        Returns:
            None for other data. Otherwise the entry's group column, as far as its hashes show it.
        """
        # Up to half of the entry's hashes are of the other kind.
        overlaps = (_overlap(ours, hashes) for ours in (self.rows, *self.ids.values()))
        if not _are_nested(self.path, path) and max(overlaps) < MIN_OVERLAP / 2:
            return None
        common = {name: np.isin(ours, hashes).sum() for name, ours in self.ids.items()}
        is_grouped = self.group_column and 0 < common[self.group_column] == max(common.values())
        return self.group_column if is_grouped else ""

    def pack_hashes(self) -> bytes:
        """Return the hashes in the form that a ledger keeps, with the cells of a sample of rows."""
        arrays = {"rows": self.rows} | {f"ids/{name}": hashes for name, hashes in self.ids.items()}
        share = 1.0
        if self.cells:
            count = len(next(iter(self.cells.values())))
            sample = np.random.default_rng(0).permutation(count)[:STORED_ROWS]
            arrays |= {f"cells/{name}": hashes[sample] for name, hashes in self.cells.items()}
            share = len(sample) / count
        return safetensors.numpy.save(arrays | {"cell_share": np.array([share])})

    @classmethod
    def unpack_hashes(cls, path: str, content: bytes) -> "DataIdentity":
        arrays = safetensors.numpy.load(content)
        ids, cells = (
            {
                name.removeprefix(prefix): hashes
                for name, hashes in arrays.items()
                if name.startswith(prefix)
            }
            for prefix in ("ids/", "cells/")
        )
        return cls(path, arrays["rows"], ids, cells, float(arrays["cell_share"][0]))

    def _matches_in_shared_columns(self, stored: "DataIdentity") -> bool:
        """Return whether more rows agree in the columns that both have than chance explains.

        Strangers agree in age and sex too. If the two were drawn from one population, each row
        of a combination of values would fall on either side at random. A copy has one on each.
        """
        if not (shared := sorted(self.cells.keys() & stored.cells.keys())):
            return False
        ours, theirs = (_hash_rows(marks.cells, shared) for marks in (self, stored))
        codes = np.unique(np.concatenate([ours, theirs]), return_inverse=True)[1]
        counts = np.bincount(codes)
        our_counts = np.bincount(codes[: len(ours)], minlength=len(counts))
        their_counts = counts - our_counts
        if np.array_equal(our_counts, their_counts) and len(np.unique(counts)) > 5:
            return True  # Coarse columns cannot tell rows apart, but their counts are the same.
        in_both = np.count_nonzero(our_counts * their_counts)
        fewer = min(
            np.count_nonzero(their_counts), np.count_nonzero(our_counts) * stored.cell_share
        )
        if in_both < MIN_OVERLAP * fewer:
            return False
        our_share, repeats = len(ours) / len(codes), counts[counts > 1]
        chance_of_both = 1 - our_share**repeats - (1 - our_share) ** repeats
        return bool(binom.sf(in_both - 1, len(repeats), chance_of_both.mean()) < MAX_P_VALUE)


def identify_data(site: str, data: FederatedData, source: Source) -> DataIdentity:
    """Return the marks of a site's data. Images must be decoded."""
    group_column = normalize_name(data.group_column or "")
    ids = {name: cells for name, cells in source.keys.items() if name != "file"}
    names = map(normalize_name, data.ignore or ())
    ignored = [name for name in names if ID.fullmatch(name) or PERSON_ID.fullmatch(name)]
    if ignored and source.is_table:
        ids |= _read_columns(site, data, ignored)
    if person := group_column or source.found_group:
        ids[person] = source.column(person)
    id_hashes = {name: _hash_ids(cells) for name, cells in ids.items()}
    groups = id_hashes.get(group_column, np.empty(0))
    salt = np.uint64(derive_seed(site))
    return DataIdentity(
        path=str(Path(str(data.source)).expanduser().resolve()),
        rows=np.unique(content_hashes(source)),
        ids={name: np.unique(hashes ^ salt) for name, hashes in id_hashes.items()},
        cells=_hash_features(source),
        group_column=group_column,
        largest_group=int(np.unique(groups, return_counts=True)[1].max(initial=1)),
    )


def _read_columns(site: str, data: FederatedData, names: list[str]) -> dict[str, np.ndarray]:
    """Read the source again for columns that the first reading has dropped."""
    layout = ReadingRules.of(data).at_site(site).layout_for(data)
    layout = replace(layout, fields=[*layout.fields, *names])
    fields = read_part(data, data.source, layout).fields
    return {name: fields[name] for name in names if name in fields}


def _hash_ids(cells: np.ndarray) -> np.ndarray:
    """Return a hash of each cell that is not empty."""
    hashes = hash_cells(cells, otherwise=np.zeros(len(cells), np.uint64))
    return hashes[hashes != 0]


def _hash_features(source: Source) -> dict[str, np.ndarray]:
    """Hash each feature's cells. A column of numbers never matches one of categories."""
    if (records := source.records) is None:
        return {}
    hashes = {}
    for column, values in zip(records.columns, records.values.T, strict=True):
        one_column = Records([column], values[:, None])
        kind = "number" if column.categories is None else "category"
        hashes[f"{kind}/{column.name}"] = content_hashes(replace(source, x=one_column)).astype(
            np.uint16
        )
    return hashes


def _hash_rows(cells: Mapping[str, np.ndarray], names: list[str]) -> np.ndarray:
    terms = (cells[name].astype(np.uint64) * np.uint64(derive_seed(name) | 1) for name in names)
    return reduce(np.add, terms)


def _overlap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the share of the smaller set of distinct hashes that is in both."""
    common = len(np.intersect1d(ours, theirs, assume_unique=True))
    return common / max(1, min(len(ours), len(theirs)))


def _are_nested(path: str, other: str) -> bool:
    """Return whether the paths are the same, or one is a folder that holds the other."""
    return Path(path).is_relative_to(other) or Path(other).is_relative_to(path)
