"""One column of one file, and the operations on its cells that the parsers share."""

import json
import re
from collections.abc import Sequence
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
from fedbeat.data.study.declared import DeclaredColumn

SAMPLE_SIZE, SAMPLED_CHUNKS = 300, 8
# How a laboratory marks a value beyond its limit of detection, as in <0.5.
_LIMIT_SIGN = "(?:[<>]=?|[≤≥]) ?"


class ParsedColumn(NamedTuple):
    """A column's cells as numbers.

    Args:
        values: Float64 [rows], with NaN where a cell has no value.
        is_invalid: Bool [rows], true where a cell is neither a value nor a gap.
        detail: The unit of an amount, or the order of a date's day and month.
        findings: What the user should know, each as the rest of a sentence about the column.
        has_limits: Whether any cell is a limit, such as <0.5.
    """

    values: np.ndarray
    is_invalid: np.ndarray
    detail: str | None = None
    findings: tuple[str, ...] = ()
    has_limits: bool = False


@dataclass(frozen=True)
class Cells:
    """A column of a sheet. `known` is what training, the schema or an option says of its type."""

    sheet: Sheet
    name: str
    layout: Layout
    known: Column | None = None

    @property
    def declared(self) -> DeclaredColumn:
        return self.layout.declared.get(self.name) or DeclaredColumn()

    @property
    def known_range(self) -> Sequence[float] | None:
        """The least and the greatest usual value, by the schema or else by training."""
        return self.declared.range or (self.known.span if self.known else None)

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

    @property
    def codes(self) -> np.ndarray:
        """Each row's index among the distinct cells."""
        return self._dictionary[1]

    def to_rows(self, values: np.ndarray, detail: str | None = None) -> ParsedColumn:
        """Expand `values`, one for each distinct cell, to one value for each row."""
        is_gap = self._is_gap(self.distinct).to_numpy(zero_copy_only=False)
        written, codes = self._dictionary
        is_limit = matches(written, rf"\s*{_LIMIT_SIGN}.*") & ~np.isnan(values)
        kinds = {
            "limits of detection, which count as the limit itself": is_limit,
            "errors of formulas, which count as gaps": is_error_value(written, self.layout),
        }
        findings = tuple(
            f"has {kind}: {is_chosen[codes].sum():,}, such as '{written[is_chosen.argmax()]}' in "
            f"{self.sheet.where(int(is_chosen[codes].argmax()))}"
            for kind, is_chosen in kinds.items()
            if is_chosen.any()
        )
        is_invalid = (np.isnan(values) & ~is_gap)[codes]
        return ParsedColumn(values[codes], is_invalid, detail, findings, bool(is_limit.any()))

    def describe_cell(self, index: int) -> str:
        """Return, for a message, the distinct cell at this index and where it first stands."""
        where = self.sheet.where(int(np.argmax(self.codes == index)))
        return f"'{self._dictionary[0][index]}' in column '{self.name}', {where},"

    def _is_gap(self, cells: pa.Array) -> pa.Array:
        is_code = pc.is_in(cells, pa.array(self.layout.gap_codes, pa.string()))
        return pc.or_(is_code, is_error_value(cells, self.layout))

    def _drop_gaps(self, cells: pa.Array) -> pa.Array:
        return cells.filter(pc.invert(self._is_gap(cells)))

    def _normalize(self, cells: pa.Array) -> pa.Array:
        """Also turn accountants' `(5)` and `5-` into `-5`, and `<5` into `5`."""
        cells = normalize_cells(pc.utf8_normalize(cells, "NFKC"))
        if self.layout.reads_limits:
            cells = pc.replace_substring_regex(cells, rf"^{_LIMIT_SIGN}(-?[.,]?\d)", r"\1")
        return pc.replace_substring_regex(cells, r"^\((.*\d.*)\)$|^([\d.,]*\d)-$", r"-\1\2")

    @cached_property
    def _dictionary(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells as they were written, and each row's index among them."""
        return distinct_of(self.strings)


def normalize_cells(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")


def is_error_value(cells: pa.Array, layout: Layout) -> np.ndarray:
    """Return for each cell whether it marks a formula that failed, as #DIV/0! does."""
    if not layout.error_values:
        return np.zeros(len(cells), bool)
    return matches(cells, rf"(?i)\s*(?:{layout.error_values})\s*")


def schema_line(name: str, settings: str) -> str:
    """Return, for a message, a column's line under `columns:` in a schema or a mapping."""
    key = name if re.fullmatch(r"\w[\w .]*", name) else json.dumps(name, ensure_ascii=False)
    return f"`{key}: {{{settings}}}`"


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
