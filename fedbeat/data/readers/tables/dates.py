"""Dates as days since 1970, and times of day as hours."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.inputs.tabular import BOTH_ORDERS
from fedbeat.data.readers.tables.cells import (
    Cells,
    ParsedColumn,
    extract_groups,
    matches,
    schema_line,
    to_floats,
)
from fedbeat.data.readers.tables.missing_codes import advise_on_codes
from fedbeat.errors import UserError

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone>[+-]\d\d):?(?P<zone_minute>\d\d)?)?"
)
# In the first spelling, day and month may stand in either order. Between points, only if declared.
_SPELLINGS = (
    rf"(?P<day>\d\d?)[/-](?P<month>\d\d?)[/-]{_YEAR}",
    r"(?P<year>\d{4})[./-](?P<month>\d\d?)[./-](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>0\d|1[012])(?P<day>)",
    rf"{_DAY}[ -]?(?P<month>{_MONTH}),?[ -]?{_YEAR}",
    rf"(?P<month>{_MONTH}) (?:{_DAY},? )?(?P<year>\d{{4}})",
    rf"(?P<month>{_MONTH})-{_YEAR}(?P<day>)",
    r"(?P<month>0\d|1[012])/(?P<year>(?:19|20)\d\d)(?P<day>)",
)
_PATTERNS = [rf"{_WEEKDAY}{date}(?:(?:t|,? +)(?P<time>\d\d?:.*))?" for date in _SPELLINGS]
# As C's `ctime` and Twitter write it, with the year last.
_PATTERNS += [rf"{_WEEKDAY}(?P<month>{_MONTH}) +{_DAY} (?P<time>\d\d?:.*) (?P<year>\d{{4}})"]
DATE = "|".join(_PATTERNS)
# These are dates only in a column that is known to hold dates: 20240304, and Excel's serial dates,
# which count days from the end of 1899. Those before 1908 could be years.
_COMPACT = r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)(?P<time>)"
SERIAL_DATE = r"(?:[3-9]\d{3}|[1-9]\d{4})(?:[.,]\d+)?"
SERIAL_OF_1970 = 25_569
_LAST_TWO_DIGIT_YEAR = {"excel": 2029, "posix": 2068}


def read_dates(cells: Cells) -> ParsedColumn:
    if (days := _read_quickly(cells)) is not None:
        return ParsedColumn(days, np.zeros(len(days), bool), cells.declared.format)
    days = _parse_numerals(cells.distinct, SERIAL_DATE) - SERIAL_OF_1970
    is_serial = ~np.isnan(days)
    order, guessed_years = cells.declared.format, list[float]()
    for pattern in (*_PATTERNS, _COMPACT):
        unparsed = np.flatnonzero(np.isnan(days))
        indices = unparsed[matches(cells.distinct.take(unparsed), pattern)]
        if not len(indices):
            continue
        parts = extract_groups(cells.distinct.take(indices), pattern)
        day, month = np.nan_to_num(to_floats(parts["day"]), nan=1), _parse_months(parts["month"])
        if pattern is _PATTERNS[0]:
            order = order or _infer_order(cells, day, month, indices)
            day, month = (month, day) if order == "month_first" else (day, month)
        elif pattern in _PATTERNS[2:4] and cells.declared.format == "month_first":
            day, month = month, day
        year = to_floats(parts["year"])
        is_short = year < 100
        year = np.where(is_short, _full_years(cells, year), year)
        guessed_years += [year[is_short].min(), year[is_short].max()] if is_short.any() else []
        hours = np.where(matches(parts["time"], ""), 0, _parse_hours(parts["time"]))
        days[indices] = _days_since_1970(year, month, day) + hours / 24
    parsed = cells.to_rows(days, order)
    findings = [*parsed.findings, *_century_findings(cells, guessed_years)]
    if is_serial.any() and not np.isnan(days[~is_serial]).all():  # It may be a code, such as 9999.
        row = int(is_serial[cells.codes].argmax())
        cell, date = cells.strings[row].as_py(), np.datetime64(int(parsed.values[row] // 1), "D")
        findings.append(
            f"has numbers among dates, read as Excel's serial dates: {cell} in "
            f"{cells.sheet.where(row)} is {date}. {advise_on_codes(cells.name, [cell])}"
        )
    return parsed._replace(findings=tuple(findings))


def read_times(cells: Cells) -> ParsedColumn:
    """Parse times of day. Excel stores one as a fraction of a day."""
    hours = _parse_hours(cells.distinct)
    fractions = _parse_numerals(cells.distinct, r"0|0?[.,]\d+")
    return cells.to_rows(np.where(np.isnan(hours), 24 * fractions, hours))


def may_be_serial_dates(low: float, high: float) -> bool:
    """Return whether numbers with this range could be Excel's dates, the last in 1927 to 2119."""
    return low >= 0 and 10_000 <= high <= 80_000


def _read_quickly(cells: Cells) -> np.ndarray | None:
    """Parse ISO dates with Arrow alone, or return None if the column needs more care."""
    if not matches(cells.sample, r"\d{4}-\d\d-\d\d(?:[t ]\d\d:\d\d(?::\d\d)?)?").all():
        return None
    try:
        moments = pc.if_else(pc.equal(cells.strings, ""), None, cells.strings).cast(
            pa.timestamp("s")
        )
    except pa.ArrowInvalid:
        return None
    days, seconds = np.divmod(moments.cast(pa.int64()).fill_null(0).to_numpy(), 86_400)
    # Summed as in `_parse_hours`, so that both round alike.
    hours = seconds // 3600 + seconds // 60 % 60 / 60 + seconds % 60 / 3600
    return np.where(moments.is_null().to_numpy(), np.nan, days + hours / 24)


def _parse_numerals(cells: pa.Array, pattern: str) -> np.ndarray:
    """Parse the cells that match, with either decimal mark. All others become NaN."""
    numerals = pc.if_else(matches(cells, pattern), cells, "")
    return to_floats(pc.replace_substring(numerals, ",", "."))


def _infer_order(
    cells: Cells, first: np.ndarray, second: np.ndarray, indices: np.ndarray
) -> str | None:
    """Return whether day or month is first: by the cells, else the option, else as in training."""
    if (first > 12).any() or (second > 12).any():
        return "day_first" if (first > 12).sum() >= (second > 12).sum() else "month_first"
    order = cells.layout.date_order or (cells.known.detail if cells.known else None)
    if order in (None, BOTH_ORDERS) and (first != second).any():
        raise UserError(
            f"{cells.describe_cell(indices[np.argmax(first != second)])} may have the day or the "
            f"month first{', and training saw both' if order else ''}. Say which with "
            "--data.date_order day_first, or month_first, or in the schema or mapping: "
            f"{schema_line(cells.name, 'format: day_first')}."
        )
    return order


def _full_years(cells: Cells, two_digits: np.ndarray) -> np.ndarray:
    """Give years their usual century, unless only the one before or after is in the known range."""
    last_year = _LAST_TWO_DIGIT_YEAR[cells.layout.two_digit_years]
    usual = last_year - (last_year - two_digits) % 100
    if cells.layout.two_digit_years == "posix" or not cells.known_range:
        return usual
    is_serial = cells.known and cells.known.type == "number"
    low, high = ((1900 if is_serial else 1970) + days / 365.25 for days in cells.known_range)
    candidates = np.stack([usual, usual + 100, usual - 100])
    is_in_range = (candidates > low - 2) & (candidates < high + 1)
    return np.choose(is_in_range.argmax(0), candidates)


def _century_findings(cells: Cells, years: list[float]) -> list[str]:
    """Say how years of two digits were read, if any lies in the future or before 1969."""
    if not years or cells.declared.range:
        return []
    if min(years) >= 1969 and max(years) <= time.gmtime().tm_year:
        return []
    line = schema_line(cells.name, "type: date, range: [1970-01-01, 2069-12-31]")
    return [
        f"has years of two digits in {cells.sheet.path}, read as {min(years):.0f} to "
        f"{max(years):.0f}. If that is wrong, write four digits, or give their range in the "
        f"schema, as in {line}"
    ]


def _parse_months(cells: pa.Array) -> np.ndarray:
    if matches(cells, r"\d+").all():
        return to_floats(cells)
    names = pc.utf8_slice_codeunits(cells, 0, 3)
    return pc.index_in(names, pa.array(MONTHS, cells.type)).to_numpy() + 1.0


def _days_since_1970(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return days since 1970, and NaN for a date that does not exist."""
    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    start, end = (bound.astype("datetime64[D]").astype(float) for bound in (months, months + 1))
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(exists, start + day - 1, np.nan)


def _parse_hours(cells: pa.Array) -> np.ndarray:
    """Return hours since midnight, in UTC where a cell names its offset."""
    parts = extract_groups(cells, TIME)
    hour = to_floats(parts["hour"])
    minute, second, zone, zone_minute = (
        np.nan_to_num(to_floats(pc.utf8_ltrim(parts[name], "+")))
        for name in ("minute", "second", "zone", "zone_minute")
    )
    hour = np.where(matches(parts["half"], ""), hour, hour % 12 + 12 * matches(parts["half"], "pm"))
    return hour + minute / 60 + second / 3600 - zone - np.copysign(zone_minute, zone) / 60
