"""Dates as days since 1970, and times of day as hours."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.readers.tables.cells import Cells, Reading, floats, groups, matches
from fedbeat.errors import UserError

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone>[+-]\d\d):?(?P<zone_minute>\d\d)?)?"
)
# In the first, day and month may stand in either order.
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
_PATTERNS = [rf"{_WEEKDAY}{each}(?:(?:t|,? +)(?P<time>\d\d?:.*))?" for each in _SPELLINGS]
# As C's `ctime` and Twitter write it, with the year last.
_PATTERNS += [rf"{_WEEKDAY}(?P<month>{_MONTH}) +{_DAY} (?P<time>\d\d?:.*) (?P<year>\d{{4}})"]
DATE = "|".join(_PATTERNS)


def read_dates(cells: Cells) -> Reading:
    days, order = np.full(len(cells.distinct), np.nan), None
    for pattern in _PATTERNS:
        rest = np.flatnonzero(np.isnan(days))
        found = rest[matches(cells.distinct.take(rest), pattern)]
        if len(found):
            parts = groups(cells.distinct.take(found), pattern)
            day, month = np.nan_to_num(floats(parts["day"]), nan=1), _months(parts["month"])
            if pattern is _PATTERNS[0]:
                order = _order(cells, day, month, found)
                day, month = (month, day) if order == "month_first" else (day, month)
            hours = np.where(matches(parts["time"], ""), 0, _hours(parts["time"]))
            days[found] = _days(floats(parts["year"]), month, day) + hours / 24
    return cells.reading(days, order)


def read_times(cells: Cells) -> Reading:
    return cells.reading(_hours(cells.distinct))


def _order(cells: Cells, first: np.ndarray, second: np.ndarray, found: np.ndarray) -> str | None:
    """As the column itself shows it, else as the user said, else as in training."""
    if (first > 12).any() or (second > 12).any():
        return "day_first" if (first > 12).sum() >= (second > 12).sum() else "month_first"
    order = cells.layout.date_order or (cells.known.detail if cells.known else None)
    if order is None and (first != second).any():
        raise UserError(
            f"{cells.quote(found[np.argmax(first != second)])} may have the day or the month "
            "first. Say which with --data.date_order day_first, or month_first."
        )
    return order


def _months(cells: pa.Array) -> np.ndarray:
    if matches(cells, r"\d+").all():
        return floats(cells)
    names = pc.utf8_slice_codeunits(cells, 0, 3)
    return pc.index_in(names, pa.array(MONTHS, cells.type)).to_numpy() + 1.0


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """NaN for a day that does not exist. Two digits are a year from 1969 to 2068, as in POSIX."""
    year = np.where(year < 100, (year - 69) % 100 + 1969, year)
    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    start, end = (each.astype("datetime64[D]").astype(float) for each in (months, months + 1))
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(exists, start + day - 1, np.nan)


def _hours(cells: pa.Array) -> np.ndarray:
    """In UTC, where a cell names its offset."""
    parts = groups(cells, TIME)
    hour = floats(parts["hour"])
    minute, second, zone, zone_minute = (
        np.nan_to_num(floats(pc.utf8_ltrim(parts[name], "+")))
        for name in ("minute", "second", "zone", "zone_minute")
    )
    hour = np.where(matches(parts["half"], ""), hour, hour % 12 + 12 * matches(parts["half"], "pm"))
    return hour + minute / 60 + second / 3600 - zone - np.copysign(zone_minute, zone) / 60
