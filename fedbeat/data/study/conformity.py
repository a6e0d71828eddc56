"""Holding a file's values against the classes, categories and ranges that a schema declares."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedbeat.data.description.small_counts import MIN_COUNT, count_holders
from fedbeat.data.source import Source, natural_order
from fedbeat.data.study.codes import MAX_RECODED, are_integers, guess_spellings, show_codes
from fedbeat.data.study.conversions import (
    SURE_RATIO,
    are_other_ages,
    is_age,
    known_conversion,
    may_be_other_patients,
    typical_of_range,
)
from fedbeat.data.study.declared import DeclaredColumn, StudySchema
from fedbeat.data.study.mapping import ColumnMapping
from fedbeat.data.study.mismatches import Mismatch
from fedbeat.data.study.totals import MAX_CODES

# With so many of its values out of range, a column may be in another unit.
SHARE_OUTSIDE = 0.9
ACCEPT = ColumnMapping(accept=True)


def differences_from_schema(
    source: Source, study: StudySchema, rows_by_client: Mapping[str, np.ndarray]
) -> Iterator[Mismatch]:
    """Yield what each client's rows hold that the schema does not allow.

    Rare categories and outliers stop nothing, since a drafted schema leaves them out on purpose.
    """
    columns = source.records.columns if source.records else ()
    for client, rows in rows_by_client.items():
        found, numbers = [], {}
        if study.outcome_range and source.target in ("number", "survival"):
            positions = source.y[rows]
            values = source.numbers_and_events[0][positions[positions >= 0]]
            numbers[source.label_name] = values, study.outcome_range
        if study.classes and source.is_table and source.target == "classes":
            counts = _count_names(source.y[rows], source.classes)
            found.append(_check_names(client, source.label_name, counts, study.classes, True))
        for column in columns:
            assert source.records is not None
            declared = study.columns.get(column.name, DeclaredColumn())
            if not (declared.categories or declared.range):
                continue
            values = source.records.column(column.name)[1][rows]
            if declared.categories and column.categories is not None:
                counts = _count_names(values, column.categories)
                found.append(_check_names(client, column.name, counts, declared.categories, False))
            elif declared.range and column.type in ("number", "amount"):
                numbers[column.name] = values[~np.isnan(values)], declared.range
        has_other_ages = any(
            are_other_ages(float(np.median(values)), typical_of_range(*limits))
            for name, (values, limits) in numbers.items()
            if is_age(name) and len(values)
        )
        for name, (values, limits) in numbers.items():
            found.append(_check_range(client, name, values, limits, has_other_ages))
        yield from filter(None, found)


def _count_names(codes: np.ndarray, names: Sequence[str]) -> dict[str, int]:
    counts = count_holders(np.nan_to_num(codes, nan=-1).astype(int), None)
    return {names[code]: count for code, count in counts.items() if code >= 0}


def _check_names(
    client: str, name: str, counts: Mapping[str, int], declared: Sequence[str], is_label: bool
) -> Mismatch | None:
    unknown = sorted(counts.keys() - set(declared), key=natural_order)
    if not unknown:
        return None
    finding = (
        f"The {'label' if is_label else 'column'} '{name}' at client {client} has "
        f"{show_codes(unknown)}, where the schema has {show_codes(declared)}."
    )
    num_unknown, size = sum(counts[code] for code in unknown), sum(counts.values())
    is_common = num_unknown >= MIN_COUNT or num_unknown >= 0.1 * size >= 1
    lacked = [code for code in declared if code not in counts]
    spellings = guess_spellings(unknown, declared if is_label else lacked)
    if is_common and are_integers(counts) and are_integers(declared):
        shift = _shift_between(list(map(int, counts)), list(map(int, declared)))
        shifted = {code: str(int(code) + shift) for code in sorted(counts, key=natural_order)}
        spellings = shifted if shift and set(shifted.values()) <= set(declared) else spellings
    if spellings and (is_label or is_common):
        return Mismatch(client, name, finding, ColumnMapping(values=spellings))
    is_recoded = 2 * num_unknown > size >= MIN_COUNT and 2 <= len(unknown) <= MAX_RECODED
    if is_label or is_recoded:
        fate = "are skipped" if is_label else "count as gaps"
        finding += f" Recode them with `values: {{{unknown[0]}: ...}}`. If accepted, they {fate}."
        return Mismatch(client, name, finding, ACCEPT)
    return None


def _check_range(
    client: str, name: str, values: np.ndarray, limits: Sequence[float], has_other_ages: bool
) -> Mismatch | None:
    low, high = limits
    share_outside = np.mean((values < low) | (values > high)) if len(values) >= MIN_COUNT else 0
    if share_outside < 0.1:
        return None
    finding = (
        f"The column '{name}' at client {client} has {share_outside:.0%} of its values "
        f"outside the schema's range, {low:g} to {high:g}."
    )
    codes = np.unique(values)
    is_coded = len(codes) <= MAX_CODES and not (codes % 1).any()
    if is_coded and (shift := _shift_between(codes.tolist(), limits)):
        finding += " Its codes seem shifted."
        return Mismatch(client, name, finding, ColumnMapping(shift=shift))
    median = float(np.median(values))
    typical = typical_of_range(low, high)
    is_outside = share_outside >= SHARE_OUTSIDE and min(median, typical) > 0
    if is_outside and not may_be_other_patients(name, median, typical, has_other_ages):
        known = known_conversion(name, median, typical)
        is_far = not low / 1.5 < median < 1.5 * high
        if known and is_far and low <= known.scale * median + known.shift <= high:
            remedy = ColumnMapping(scale=known.scale, shift=known.shift)
            return Mismatch(client, name, f"{finding} It seems to be in another unit.", remedy)
        if not 1 / SURE_RATIO < median / typical < SURE_RATIO:
            finding += " It seems to be in another unit, of this estimated scale."
            remedy = ColumnMapping(scale=float(f"{typical / median:.2g}"))
            return Mismatch(client, name, finding, remedy)
    return Mismatch(client, name, finding, stops=False)


def _shift_between(codes: Sequence[float], declared: Sequence[float]) -> int:
    """Return 1 or -1 if both ends of the codes are that far from the declared ones, else 0."""
    shift = min(declared) - min(codes)
    return int(shift) if abs(shift) == 1 and max(declared) - max(codes) == shift else 0
