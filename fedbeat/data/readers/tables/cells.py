"""One column of one file, in the forms that the column types look at."""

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

SAMPLE, CHUNKS_SAMPLED = 300, 8


class Reading(NamedTuple):
    """A column's cells as numbers.

    Args:
        values: Float64, and NaN where there is none.
        odd: Which cells are neither a value nor a gap.
        detail: See `Column`.
    """

    values: np.ndarray
    odd: np.ndarray
    detail: str | None = None


@dataclass(frozen=True)
class Cells:
    """`known` is the column as a model was trained on it, if this is test data or new rows."""

    sheet: Sheet
    name: str
    layout: Layout
    known: Column | None = None

    @cached_property
    def written(self) -> pa.ChunkedArray:
        return self.sheet.written(self.name)

    @cached_property
    def sample(self) -> pa.Array:
        """Cells from all over the column, tidied, without gaps. They decide its type."""
        chunks = self.written.chunks[:: self.written.num_chunks // CHUNKS_SAMPLED + 1]
        step = max(1, sum(map(len, chunks)) // SAMPLE)
        parts = [each.take(np.arange(0, len(each), step)) for each in chunks]
        some = self._without_gaps(self._tidied(pa.concat_arrays(parts)))
        return some if len(some) else self._without_gaps(self.distinct)[:SAMPLE]

    @cached_property
    def distinct(self) -> pa.Array:
        """Each different cell once, tidied, so that a conversion does no work twice."""
        return self._tidied(self._encoded[0])

    def reading(self, values: np.ndarray, detail: str | None = None) -> Reading:
        """From a value for each of `distinct`."""
        is_gap = self._is_gap(self.distinct).to_numpy(zero_copy_only=False)
        codes = self._encoded[1]
        return Reading(values[codes], (np.isnan(values) & ~is_gap)[codes], detail)

    def quote(self, index: int) -> str:
        """One of `distinct`, and where it first stands."""
        where = self.sheet.where(int(np.argmax(self._encoded[1] == index)))
        return f"'{self._encoded[0][index]}' in column '{self.name}', {where},"

    def _is_gap(self, cells: pa.Array) -> pa.Array:
        return pc.is_in(cells, pa.array(self.layout.gap_codes, pa.string()))

    def _without_gaps(self, cells: pa.Array) -> pa.Array:
        return cells.filter(pc.invert(self._is_gap(cells)))

    def _tidied(self, cells: pa.Array) -> pa.Array:
        """Accountants write a negative number in brackets, or with the sign behind it."""
        cells = tidied(pc.utf8_normalize(cells, "NFKC"))
        return pc.replace_substring_regex(cells, r"^\((.*\d.*)\)$|^([\d.,]*\d)-$", r"-\1\2")

    @cached_property
    def _encoded(self) -> tuple[pa.Array, np.ndarray]:
        return distinct_of(self.written)


def tidied(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def groups(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """The pattern's named groups. All are "" for a cell that does not match."""
    found = pc.extract_regex(cells, f"^(?:{pattern})$")
    return {f.name: each.fill_null("") for f, each in zip(found.type, found.flatten(), strict=True)}


def floats(cells: pa.Array) -> np.ndarray:
    """Of plain numerals, and NaN for ""."""
    numerals = pc.if_else(pc.equal(cells, ""), None, cells)
    return numerals.cast(pa.float64()).to_numpy(zero_copy_only=False)
