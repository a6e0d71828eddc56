"""Which columns of a table are features, and of which type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from fedbeat.data.inputs.tabular import MOST_CATEGORIES, Column, Records
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.cells import Cells, Reading, matches
from fedbeat.data.readers.tables.column_types import TYPES
from fedbeat.data.readers.tables.non_features import reason_against
from fedbeat.data.readers.tables.numbers import has_leading_zeros
from fedbeat.data.readers.tables.sheet import is_text
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import distinct_of, encode
from fedbeat.errors import UserError, require

NUMERAL = re.compile(r"[+-]?[0-9.,]+")
# A column with more distinct values than this keeps its type, and an odd cell is a mistake.
FEW_VALUES = 10
LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Features:
    """What came of a table's columns. `unused` gives the reason for each that is no feature."""

    records: Records
    unused: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def read_features(
    table: Table, layout: Layout, names: Sequence[str], take: Literal["all", "fitting", "sound"]
) -> Features:
    """`all` of the named columns, those `fitting` as features, or of these only the `sound` ones.

    The last is for columns beside a text, where a faulty one is no reason to stop.
    """
    expected = {column.name: column for column in layout.expected}
    categorical = set(table.named(layout.categorical or ()))
    columns: list[Column] = []
    values = np.empty((len(table), len(names)), order="F")
    unused, notices = {}, list[str]()
    for name in names:
        if table.is_nested(name) and take != "all":
            unused[name] = "holds bytes, or lists that are not numbers of one length"
            continue
        known = expected.get(name) or (Column(name, ()) if name in categorical else None)
        try:
            column, own = _read(table, name, layout, known)
        except UserError as error:
            if take != "sound":
                raise
            unused[name] = f"cannot be read. {str(error).removesuffix('.')}"
            continue
        if take != "all" and not known and (reason := reason_against(column, own)):
            unused[name] = reason
            continue
        values[:, len(columns)] = own
        columns.append(column)
        notices += [] if expected else _notices(table, column, own, is_guessed=not known)
    return Features(Records(columns, values[:, : len(columns)]), unused, notices)


def _read(
    table: Table, name: str, layout: Layout, known: Column | None
) -> tuple[Column, np.ndarray]:
    require(not table.is_nested(name), f"The column '{name}' needs one value in each row.")
    cells = [Cells(sheet, name, layout, known) for sheet in table.sheets]
    if kind := _type_of(cells, known):
        reading = _joined(name, kind, cells)
        values, odd = reading.values, reading.odd
        if known or not odd.any() or _is_mostly_sound(reading, kind, cells):
            for row in np.flatnonzero(odd | (values > LARGEST) | (values < -LARGEST))[:1]:
                unit = f" in {reading.detail}" * (kind == "amount")
                raise UserError(
                    f"The column '{name}' holds {kind}s{unit}, but {table.where(row)} has "
                    f"'{table.texts(name)[row]}'. Correct or empty that cell"
                    + (
                        "."
                        if known
                        else ", or list the column in --data.categorical or --data.ignore."
                    )
                )
            return Column(name, None, kind, reading.detail), values
    distinct, rows = distinct_of(table.written(name))
    codes, names = encode(distinct.to_numpy(zero_copy_only=False))
    categories = [each for each in names if each]
    position = {each: code for code, each in enumerate(categories)}
    return Column(name, categories), np.array([position.get(n, np.nan) for n in names])[codes][rows]


def _type_of(cells: Sequence[Cells], known: Column | None) -> str | None:
    """The first type that most cells look like. None stands for categories."""
    stored = [each.sheet.columns[each.name].type for each in cells]
    is_stored_so = all(pa.types.is_integer(t) or pa.types.is_floating(t) for t in stored)
    kinds = list(TYPES)
    if known:
        if known.categories is not None:
            return None
        # Yes and no may come as 1 and 0, and an amount without its unit, and the other way round.
        kinds = [each for each in kinds if replace(known, type=each).is_like(known)]
        if known.type == "amount":
            return "amount"
    elif any(is_text(c.sheet.columns[c.name]) and has_leading_zeros(c) for c in cells):
        return None
    if is_stored_so and "number" in kinds:
        return "number"
    sample = pa.concat_arrays([each.sample.cast(pa.string()) for each in cells])
    fits = {}
    for kind in kinds:
        fits[kind] = matches(sample, TYPES[kind].pattern).sum()
        if fits[kind] == len(sample):
            break
    best = max(fits, key=fits.__getitem__)
    return best if known or 2 * fits[best] >= len(sample) else None


def _joined(name: str, kind: str, cells: Sequence[Cells]) -> Reading:
    """The files' readings as one. The first file's unit holds for all."""
    readings = [TYPES[kind].read(cells[0])]
    for own in cells[1:]:
        detail = next((each.detail for each in readings if each.detail), None)
        first = Column(name, None, kind, detail) if kind == "amount" else None
        readings.append(TYPES[kind].read(replace(own, known=own.known or first)))
    if len(readings) == 1:
        return readings[0]
    values, odd, details = zip(*readings, strict=True)
    detail = next(filter(None, details), None)
    return Reading(np.concatenate(values), np.concatenate(odd), detail)


def _is_mostly_sound(reading: Reading, kind: str, cells: Sequence[Cells]) -> bool:
    """Amounts in several units count too, but not names such as 12a and 12b."""
    sound = reading.values[~np.isnan(reading.values)]
    is_unit = kind == "amount" and all(matches(c.sample, r".*[^\w.,+-].*").all() for c in cells)
    is_most = len(sound) > reading.odd.sum() or is_unit
    return is_most and len(np.unique(sound)) > FEW_VALUES


def _notices(table: Table, column: Column, values: np.ndarray, is_guessed: bool) -> list[str]:
    findings, categories = [], column.categories or ()
    if (gaps := np.isnan(values)).any():
        findings.append(f"has gaps: {gaps.sum():,}, the first in {table.where(int(gaps.argmax()))}")
    words = [each for each in categories if not NUMERAL.fullmatch(each)]
    if is_guessed and 0 < len(words) < column.width / 2:
        findings.append(f"has '{words[0]}' among numbers: all are categories")
    elif is_guessed and categories and not words:
        findings.append("has leading zeros, as codes do, so its numbers are categories")
    if column.width > MOST_CATEGORIES:
        findings.append(f"keeps its {MOST_CATEGORIES:,} commonest values")
    return [f"The column '{column.name}' {finding}." for finding in findings]
