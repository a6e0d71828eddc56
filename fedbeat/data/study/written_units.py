"""Files whose cells name another unit than the other files' do, or than the schema does."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.sheet import Sheet, is_text
from fedbeat.data.study.conversions import known_conversion, typical_of_range
from fedbeat.data.study.mapping import ColumnMapping
from fedbeat.data.study.mismatches import Mismatch
from fedbeat.data.study.recoding import parse_numbers
from fedbeat.errors import UserError

SAMPLED_ROWS = 200
# A space or a slash tells a measurement from a name such as 12a.
WITH_UNIT = re.compile(r"\s*-?[\d.,]+( [^\W\d]|\s?°|\w+/|\s?[a-z]{2})")


class UnitInCells(NamedTuple):
    unit: str
    median: float


def other_written_units(
    sheets: Sequence[Sheet], name: str, layout: Layout
) -> Iterator[tuple[int, Mismatch]]:
    """Yield the position of each sheet with another unit, and a mismatch that names no client."""
    declared = layout.declared.get(name)
    if len(sheets) < 2 and not (declared and declared.unit):
        return
    found = {i: seen for i, sheet in enumerate(sheets) if (seen := _find_unit(sheet, name, layout))}
    if not found:
        return
    usual = Counter(written.unit for written in found.values()).most_common(1)[0][0]
    usual = _normalize(declared.unit) if declared and declared.unit else usual
    targets = [written.median for written in found.values() if written.unit == usual]
    targets += [typical_of_range(*declared.range)] if declared and declared.range else []
    for position, (unit, median) in found.items():
        if unit == usual:
            continue
        finding, remedy = f"has '{name}' in {unit}, not in {usual}.", None
        if targets and min(median, targets[0]) > 0:
            known = known_conversion(name, median, targets[0])
            scale, shift = known[:2] if known else (float(f"{targets[0] / median:.3g}"), 0.0)
            remedy = ColumnMapping(scale=scale, shift=shift)
        if remedy is None or not remedy.is_linear:
            finding, remedy = f"{finding} Its mapping needs a `scale` for that column.", None
        yield position, Mismatch("", name, finding, remedy)


def _find_unit(sheet: Sheet, name: str, layout: Layout) -> UnitInCells | None:
    """Return the unit of a column's first cells, if they are measurements that have one."""
    column = sheet.columns.get(name)
    if column is None or not is_text(column):
        return None
    if not any(WITH_UNIT.match(cell or "") for cell in column[:10].to_pylist()):
        return None
    sample = replace(sheet, columns={name: column[:SAMPLED_ROWS]})
    with suppress(UserError):
        parsed = parse_numbers(sample, name, layout)
        values = parsed.values[~np.isnan(parsed.values)]
        if parsed.detail and not parsed.is_invalid.any() and len(np.unique(values)) > 5:
            return UnitInCells(_normalize(parsed.detail), float(np.median(values)))
    return None


def _normalize(unit: str) -> str:
    return normalize("NFKC", unit).strip().lower().rstrip("s.")
