"""One column of one file, and the operations on its cells that the parsers share."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.inputs.tabular import Column
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import distinct_of

SAMPLE_SIZE, SAMPLED_CHUNKS = 300, 8


class ParsedColumn(NamedTuple):
    """A column's cells as numbers.

    Args:
        values: Float64 [rows], with NaN where a cell has no value.
        is_invalid: Bool [rows], true where a cell is neither a value nor a gap.
        detail: The unit of an amount, or the order of a date's day and month.
    """

    values: np.ndarray
    is_invalid: np.ndarray
    detail: str | None = None


@dataclass(frozen=True)
class Cells:
    """A column of a sheet. Test data and new rows have the model's `trained_column` too."""

    sheet: Sheet
    name: str
    layout: Layout
    trained_column: Column | None = None

    @cached_property
    def strings(self) -> pa.ChunkedArray:
        return self.sheet.strings(self.name)

    @cached_property
    def sample(self) -> pa.Array:
        """Normalised cells from all over the column, without gaps. They decide its type."""
        chunks = self.strings.chunks[:: self.strings.num_chunks // SAMPLED_CHUNKS + 1]
        step = max(1, sum(map(len, chunks)) // SAMPLE_SIZE)
        pieces = [chunk.take(np.arange(0, len(chunk), step)) for chunk in chunks]
        sample = self._drop_gaps(self._normalize(pa.concat_arrays(pieces)))
        return sample if len(sample) else self._drop_gaps(self.distinct)[:SAMPLE_SIZE]

    @cached_property
    def distinct(self) -> pa.Array:
        """The distinct cells, normalised. Parsers work on these, and so do no work twice."""
        return self._normalize(self._dictionary[0])

    def to_rows(self, values: np.ndarray, detail: str | None = None) -> ParsedColumn:
        """Expand `values`, one for each distinct cell, to one value for each row."""
        is_gap = self._is_gap(self.distinct).to_numpy(zero_copy_only=False)
        codes = self._dictionary[1]
        return ParsedColumn(values[codes], (np.isnan(values) & ~is_gap)[codes], detail)

    def describe_cell(self, index: int) -> str:
        """Return, for a message, the distinct cell at this index and where it first stands."""
        where = self.sheet.where(int(np.argmax(self._dictionary[1] == index)))
        return f"'{self._dictionary[0][index]}' in column '{self.name}', {where},"

    def _is_gap(self, cells: pa.Array) -> pa.Array:
        return pc.is_in(cells, pa.array(self.layout.gap_codes, pa.string()))

    def _drop_gaps(self, cells: pa.Array) -> pa.Array:
        return cells.filter(pc.invert(self._is_gap(cells)))

    def _normalize(self, cells: pa.Array) -> pa.Array:
        """Also turn the negative numbers of accountants, `(5)` and `5-`, into `-5`."""
        cells = normalize_cells(pc.utf8_normalize(cells, "NFKC"))
        return pc.replace_substring_regex(cells, r"^\((.*\d.*)\)$|^([\d.,]*\d)-$", r"-\1\2")

    @cached_property
    def _dictionary(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells as they were written, and each row's index among them."""
        return distinct_of(self.strings)


def normalize_cells(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def extract_groups(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return the pattern's named groups. All are "" for a cell that does not match."""
    groups = pc.extract_regex(cells, f"^(?:{pattern})$")
    pairs = zip(groups.type.names, groups.flatten(), strict=True)
    return {name: group.fill_null("") for name, group in pairs}


def to_floats(cells: pa.Array) -> np.ndarray:
    """Parse plain numerals as float64, and "" as NaN."""
    numerals = pc.if_else(pc.equal(cells, ""), None, cells)
    return numerals.cast(pa.float64()).to_numpy(zero_copy_only=False)
