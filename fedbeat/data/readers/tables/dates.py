"""Dates as days since 1970, and times of day as hours."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.tables.cells import (
    Cells,
    ParsedColumn,
    extract_groups,
    matches,
    to_floats,
)
from fedbeat.errors import UserError

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone>[+-]\d\d):?(?P<zone_minute>\d\d)?)?"
)
# In the first spelling, day and month may stand in either order.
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


def read_dates(cells: Cells) -> ParsedColumn:
    days, order = np.full(len(cells.distinct), np.nan), None
    for pattern in _PATTERNS:
        unparsed = np.flatnonzero(np.isnan(days))
        indices = unparsed[matches(cells.distinct.take(unparsed), pattern)]
        if len(indices):
            parts = extract_groups(cells.distinct.take(indices), pattern)
            day, month = (
                np.nan_to_num(to_floats(parts["day"]), nan=1),
                _parse_months(parts["month"]),
            )
            if pattern is _PATTERNS[0]:
                order = _infer_order(cells, day, month, indices)
                day, month = (month, day) if order == "month_first" else (day, month)
            hours = np.where(matches(parts["time"], ""), 0, _parse_hours(parts["time"]))
            days[indices] = _days_since_1970(to_floats(parts["year"]), month, day) + hours / 24
    return cells.to_rows(days, order)


def read_times(cells: Cells) -> ParsedColumn:
    return cells.to_rows(_parse_hours(cells.distinct))


def _infer_order(
    cells: Cells, first: np.ndarray, second: np.ndarray, indices: np.ndarray
) -> str | None:
    """Return whether day or month is first: by the cells, else the option, else as in training."""
    if (first > 12).any() or (second > 12).any():
        return "day_first" if (first > 12).sum() >= (second > 12).sum() else "month_first"
    order = cells.layout.date_order or (
        cells.trained_column.detail if cells.trained_column else None
    )
    if order is None and (first != second).any():
        raise UserError(
            f"{cells.describe_cell(indices[np.argmax(first != second)])} may have the day or the "
            "month first. Say which with --data.date_order day_first, or month_first."
        )
    return order


def _parse_months(cells: pa.Array) -> np.ndarray:
    if matches(cells, r"\d+").all():
        return to_floats(cells)
    names = pc.utf8_slice_codeunits(cells, 0, 3)
    return pc.index_in(names, pa.array(MONTHS, cells.type)).to_numpy() + 1.0


def _days_since_1970(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return days since 1970, and NaN for a date that does not exist.

    Two digits are a year from 1969 to 2068, as in POSIX.
    """
    year = np.where(year < 100, (year - 69) % 100 + 1969, year)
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
