"""A fingerprint for each row of a source, by which a verdict finds that row again.

Users keep fingerprints in their files, so a change to any hash here loses their reviews.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, combinations, islice
from operator import xor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.inputs.batches import LazyInputs
from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.readers.layout import GAP_CODES, Layout
from fedbeat.data.readers.tables.cells import Cells, extract_groups, matches, to_floats
from fedbeat.data.readers.tables.column_types import TYPES
from fedbeat.data.readers.tables.formats import read_sheet
from fedbeat.data.readers.tables.frames import read_frame
from fedbeat.data.readers.tables.nesting import flatten_columns
from fedbeat.data.readers.tables.non_features import ID
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import Source, name_of, natural_order
from fedbeat.data.study.translation import rename_columns
from fedbeat.errors import UserError

# The letter in front keeps a spreadsheet from reading a number, a date or a formula.
_FINGERPRINT = re.compile(
    r"r([\da-f]{8})-([\da-f]{16})-([\da-f]{8})([\da-f]{4})([\da-f]{4})(?:-(\d+)-(\d+)-(\d+))?"
)
_NUMBERED_ID = r"(?P<prefix>\D{0,12})(?P<number>\d{1,15})(?:\.0)?"
# Enough for any 20 columns that were added to a table of 20, three to 180, or two to 1,400.
MAX_COLUMN_SETS = 2**20
# Excel keeps 15 digits. A longer number is a code, and is hashed as text.
MIN_NUMBER_AS_TEXT = 1e15
SECONDS_PER_UNIT = {"date": 86_400, "time": 3600}


class Fingerprint(NamedTuple):
    """Hashes of what a row holds. Rows with equal content are called twins.

    Args:
        columns: The hash of the names of the columns that `content` covers.
        content: The hash of the row's cells or its image, without its id, client and label.
        id, client, label: The hashes of what the source gives, or 0 for what it lacks.
        rank: The row's position among its twins, ordered by id, client, label and row.
        twins: The number of rows with this content, the row itself included.
        copies: The number of twins that also have the row's client and label.
    """

    columns: int
    content: int
    id: int
    client: int
    label: int
    rank: int = 0
    twins: int = 1
    copies: int = 1

    def __str__(self) -> str:
        text = "r{:08x}-{:016x}-{:08x}{:04x}{:04x}".format(*self)
        return text if self.twins == 1 else f"{text}-{self.rank}-{self.twins}-{self.copies}"

    @classmethod
    def parse(cls, cell: str) -> "Fingerprint | None":
        """Read what `str` wrote, or return None if the cell holds something else."""
        if not (match := _FINGERPRINT.fullmatch(cell.strip().lower())):
            return None
        hashes, counts = match.groups()[:5], filter(None, match.groups()[5:])
        return cls(*(int(digits, 16) for digits in hashes), *map(int, counts))


@dataclass(frozen=True)
class Fingerprinter:
    """Computes fingerprints on demand. For that it reads a table again, with all columns.

    Args:
        source: The data as it was read, with all its classes and with its images still encoded.
    """

    source: Source
    layout: Layout

    @cached_property
    def current(self) -> list[Fingerprint]:
        """Each row's fingerprint, over the columns that the source has today."""
        return self._compute(self._content_columns)

    def compute_over(self, columns_hash: int) -> list[Fingerprint] | None:
        """Return each row's fingerprint over an earlier set of columns, unless one is gone.

        The hash of a set is the XOR of its names' hashes. The search starts from today's set, and
        leaves out or puts in one column, then two, and so on.
        """
        difference = columns_hash ^ _hash_names(self._content_columns)
        if not difference:
            return self.current
        name_by_hash = {_hash_names([name]): name for name in self._columns}
        sizes = range(1, len(name_by_hash) + 1)
        subsets = chain.from_iterable(combinations(name_by_hash, size) for size in sizes)
        for subset in islice(subsets, MAX_COLUMN_SETS):
            if reduce(xor, subset) == difference:
                return self._compute(
                    self._content_columns ^ {name_by_hash[name_hash] for name_hash in subset}
                )
        return None

    @cached_property
    def has_running_ids(self) -> bool:
        """Whether the ids count rows from 0 or 1, so that another export may give them anew."""
        return _find_count_start(self._ids(self._content_columns), self._clients) in (0, 1)

    def written_cells(self, name: str) -> list[str]:
        """Return a table's cells in one column, before any mapping has changed them."""
        return self._table.strings(name).to_pylist()

    def _compute(self, columns: frozenset[str]) -> list[Fingerprint]:
        ids = [name_of(cell).lstrip("0") or cell for cell in self._ids(columns)]
        labels = np.array([hash_label(name) for name in (*self.source.classes, "")])[self.source.y]
        clients = [_hash_text(name, 2) for name in self._clients]
        contents = self._hash_contents(sorted(columns))
        row_hashes = list(zip(contents, clients, labels.tolist(), strict=True))
        twins, copies = Counter(contents), Counter(row_hashes)
        ranks, next_rank = {}, Counter[int]()
        twin_rows = (row for row, content in enumerate(contents) if twins[content] > 1)
        for row in sorted(twin_rows, key=lambda row: (natural_order(ids[row]), row_hashes[row])):
            ranks[row] = next_rank[contents[row]]
            next_rank[contents[row]] += 1
        columns_hash, fingerprints = _hash_names(columns), []
        for row, (content, client, label) in enumerate(row_hashes):
            counts = ranks.get(row, 0), twins[content], copies[content, client, label]
            id_hash = _hash_text(ids[row], 4)
            fingerprints.append(Fingerprint(columns_hash, content, id_hash, client, label, *counts))
        return fingerprints

    def _hash_contents(self, columns: Sequence[str]) -> list[int]:
        """Return a hash of each row's cells in these columns, and of an input that is no cell."""
        hashes = np.zeros((len(self.source), len(columns) + 1), "<u8")
        if not self.source.paths or isinstance(self.source.x, ImageFiles):
            hashes[:, 0] = np.fromiter(map(self._hash_input, range(len(hashes))), np.uint64)
        features = self.source.records.columns if self.source.records else ()
        dates = {column.name for column in features if column.type == "date"}
        for index, name in enumerate(columns, 1):
            cells = (
                _hash_cells(sheet, name, self.layout, name in dates) for sheet in self._table.sheets
            )
            hashes[:, index] = np.concatenate(list(cells))
        return [_hash_bytes(row.tobytes()) for row in hashes]

    def _hash_input(self, row: int) -> int:
        """Return the hash of a row's image, text or vector."""
        inputs = self.source.x
        if isinstance(inputs, ImageFiles):
            item = inputs.items[row]
            with suppress(OSError):  # The row of an unreadable image is skipped anyway.
                return _hash_bytes(item if isinstance(item, bytes) else item.read_bytes())
            return 0
        assert isinstance(inputs, np.ndarray | LazyInputs)
        sample = inputs.fetch(row) if isinstance(inputs, LazyInputs) else inputs[row]
        return _hash_text(sample) if isinstance(sample, str) else _hash_bytes(sample.tobytes())

    def _ids(self, content_columns: frozenset[str]) -> list[str]:
        """Return each row's id, or "". An image's is its file name, since its folder is a label."""
        keys = self.source.keys
        if self.source.paths:
            other_columns = (name for name in self._columns if name not in content_columns)
            if name := next(chain(self._id_columns, other_columns), None):
                return self._table.strings(name).to_pylist()
        if "id" in keys:
            return [name_of(cell) for cell in np.asarray(keys["id"])]
        if "file" in keys and isinstance(self.source.x, ImageFiles):
            return [Path(file).stem for file in np.asarray(keys["file"])]
        return [""] * len(self.source)

    @cached_property
    def _clients(self) -> list[str]:
        return [name_of(name) for name in self.source.fields.get("client", [""] * len(self.source))]

    @cached_property
    def _table(self) -> Table:
        if self.source.frame is None:
            sheets = [read_sheet(path, self.layout) for path in self.source.paths]
        else:
            sheets = [read_frame(self.source.frame)]
        # Cells are hashed as they were written, so a review outlasts a mapping's new scale.
        sheets = rename_columns(sheets, self.layout, self.source.file_clients)
        return Table([flatten_columns(sheet, except_for=self._role_columns) for sheet in sheets])

    @cached_property
    def _role_columns(self) -> set[str]:
        """The columns of the outcome, the client and the images."""
        has_images = isinstance(self.source.x, ImageFiles)
        roles = ["is the label", "is the time", "is the event", "is the client"]
        roles += ["is the input"] if has_images else []
        return {name for name, role in self.source.roles.items() if role in roles}

    @cached_property
    def _columns(self) -> list[str]:
        """The columns that a fingerprint may cover, sorted by name."""
        names = self._table.names if self.source.paths else []
        return sorted(
            name
            for name in names
            if name not in self._role_columns and not self._table.is_nested(name)
        )

    @cached_property
    def _id_columns(self) -> list[str]:
        """The column of ids, if there is one, and then any others that only number the rows."""
        text_columns = self.layout.names("text")
        numbering = [
            name
            for name in self._columns
            if name not in text_columns and self._is_row_counter(name)
        ]
        numbering.sort(key=lambda name: not ID.fullmatch(name))
        named = [name for name in self.layout.names("id") if name in self._columns]
        distinct_ids = (
            name for name in self._columns if ID.fullmatch(name) and self._is_distinct(name)
        )
        return [*named, *numbering] or list(islice(distinct_ids, 1))

    @cached_property
    def _content_columns(self) -> frozenset[str]:
        without_ids = frozenset(self._columns).difference(self._id_columns)
        return (
            without_ids
            if without_ids or isinstance(self.source.x, ImageFiles)
            else frozenset(self._columns)
        )

    def _is_row_counter(self, name: str) -> bool:
        cells = self._table.strings(name)
        if len(cells.unique()) * len(set(self._clients)) < len(cells):
            return False
        return _find_count_start(cells, self._clients) is not None

    def _is_distinct(self, name: str) -> bool:
        """Return whether a column has no value twice, and no number with a fraction."""
        cells = self._table.strings(name)
        return len(cells.unique()) == len(cells) and not matches(cells, r".*\d[.,]\d*[1-9]").any()


def hash_label(name: str) -> int:
    """Return what a fingerprint holds for a row of this class."""
    return _hash_text(name, 2)


def _find_count_start(ids: Sequence[str] | pa.ChunkedArray, clients: Sequence[str]) -> int | None:
    """Return where ids such as 1, 2, 3 or P1, P2, P3 start, if they count rows without a gap.

    They may stand in any order, and may start anew at each client.
    """
    parts = extract_groups(pc.utf8_trim_whitespace(pa.array(ids, pa.large_string())), _NUMBERED_ID)
    numbers = to_floats(parts["number"])
    if np.isnan(numbers).any():
        return None
    by_client = defaultdict(list)
    for client, number in zip(clients, numbers.tolist(), strict=True):
        by_client[client].append(number)
    for sequences in ([numbers], list(by_client.values())):
        if all((np.diff(np.sort(sequence)) == 1).all() for sequence in sequences):
            return int(max(map(min, sequences)))
    return None


def _hash_cells(sheet: Sheet, name: str, layout: Layout, has_dates: bool) -> np.ndarray:
    """Return a uint64 for each cell, which does not depend on how its value is written.

    So 1.50 is 1,5, and 31.12.2024 is 2024-12-31. Every kind of gap is 0. The rules are fixed
    here, so that neither a schema nor a change of the defaults changes a hash. In a column that
    `has_dates`, Excel's serial 45657 is that date too.
    """
    layout = replace(layout, error_values="", reads_limits=False, two_digit_years="posix")
    layout = replace(layout, declared={}, rescales_percentages=False)
    cells = Cells(sheet, name, layout, known=Column(name))
    values, is_text = np.full(len(sheet), np.nan), np.ones(len(sheet), bool)
    kinds = list(dict.fromkeys(["date", *TYPES] if has_dates else TYPES))
    for kind in kinds:
        column_type = TYPES[kind]
        if not is_text.any():
            break
        if kind in (kinds[0], "number") or matches(cells.distinct, column_type.pattern).any():
            with suppress(UserError):  # Cells that are ambiguous count as text.
                parsed = column_type.read(cells)
                if kind == "amount" and parsed.is_invalid.any():
                    continue  # Its units differ, and so must be kept.
                seconds = SECONDS_PER_UNIT.get(kind)
                numbers = np.round(parsed.values * seconds) if seconds else parsed.values
                is_number = is_text & ~parsed.is_invalid & ~(np.abs(numbers) >= MIN_NUMBER_AS_TEXT)
                values[is_number], is_text[is_number] = numbers[is_number], False
    # Formats keep different numbers of digits, and all keep those of a float32.
    values = np.where(values % 1, values.astype(np.float32), values) + 0.0  # And -0 is 0.
    hashes = np.where(np.isnan(values), 0, values.view(np.uint64) + np.uint64(1))
    if is_text.any():
        texts = [" ".join(text.split()) for text in cells.distinct.to_pylist()]
        text_hashes = np.array(
            [0 if text in GAP_CODES else _hash_text(text) for text in texts], "u8"
        )
        hashes[is_text] = text_hashes[cells.codes[is_text]]
    return hashes


def _hash_names(names: Iterable[str]) -> int:
    return reduce(xor, (_hash_text(name, 4) for name in names), 0)


def _hash_text(text: str, size: int = 8) -> int:
    """Return a hash of `size` bytes, which is 0 for the empty text and for no other."""
    return (_hash_bytes(text.encode(), size) or 1) if text else 0


def _hash_bytes(content: bytes, size: int = 8) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=size).digest())
