"""Numbers such as 999 and -9 that seem to stand for a missing value. They are only suggested."""

import re
from collections.abc import Sequence

import numpy as np

from fedbeat.data.readers.tables.cells import schema_line

# The codes of surveys and registries: -1 to -9, 9, 77, 88, 97 to 99, 998, -999, 999.9 and so on.
USUAL_CODE = re.compile(r"-[1-9]|9|-?(9+[6-9]|77+|88+|666+)(\.9+)?")
# Words for a missing value, as in the value label of a code such as 999.
NO_ANSWER = re.compile(
    r"\b(missing|refus\w+|unknown|(don.?t|do not) know|no (answer|response|data)|n/?a|dk"
    r"|inapplicable|not (applicable|asked|answered|known|measured|recorded|stated|done))\b",
    re.IGNORECASE,
)
MAX_CODES_AT_AN_END, MIN_REPEATS = 3, 3
# A value that does not look like a code must be far from at least so many distinct others.
MIN_OTHER_VALUES = 10
MAX_SEARCHED_ROWS = 20_000


def find_missing_codes(values: np.ndarray) -> list[float]:
    """Return the values, among [N], that repeat and lie far below or above all others."""
    searched = values[:: len(values) // MAX_SEARCHED_ROWS + 1]
    distinct, counts = np.unique(searched[~np.isnan(searched)], return_counts=True)
    codes: list[float] = []
    # Codes at one end make those at the other seem near, so the first end is searched again.
    for _ in range(3):
        distinct, counts = distinct[::-1], counts[::-1]
        sizes = range(min(MAX_CODES_AT_AN_END, len(distinct) - 2), 0, -1)
        size = next((size for size in sizes if _starts_with_codes(distinct, counts, size)), 0)
        codes += distinct[:size].tolist()
        distinct, counts = distinct[size:], counts[size:]
    return sorted(codes)


def find_missing_labels(classes: Sequence[str], labels: np.ndarray) -> list[str]:
    """Return the classes that seem to be codes. `labels`, [N], are positions in them, or -1."""
    numerals = [name for name in classes if re.fullmatch(r"-?[0-9]+", name)]
    if len(numerals) == len(classes):
        codes = find_missing_codes(np.array(classes, float)[labels[labels >= 0]])
        numerals = [name for name in numerals if float(name) in codes]
    elif len(classes) - len(numerals) < max(2, len(numerals)):
        return []
    return list(filter(USUAL_CODE.fullmatch, numerals))


def advise_on_codes(name: str, codes: Sequence[str]) -> str:
    """Return the sentence that tells how to declare a column's codes."""
    line = schema_line(name, f"gaps: [{', '.join(codes)}]")
    return f"If that means a missing value, say so in the schema or mapping: {line}"


def _starts_with_codes(distinct: np.ndarray, counts: np.ndarray, size: int) -> bool:
    """Return whether the first `size` of some sorted values, with their counts, are codes."""
    candidates, others = distinct[:size], distinct[size:]
    if counts[:size].max() < MIN_REPEATS:
        return False
    distance, extent = abs(candidates[-1] - others[0]), np.ptp(others)
    if not all(USUAL_CODE.fullmatch(f"{value:.15g}") for value in candidates):
        is_far = distance > extent and len(others) >= MIN_OTHER_VALUES
        return bool(is_far and counts[:size].min() >= MIN_REPEATS)
    if candidates.max() < 0 <= others.min():  # But -1, 0, 1 and -2 to 2 are scales.
        return bool(distance > 1 or others.max() > 2 * size + 2)
    return bool(distance >= max(2 * np.median(np.abs(np.diff(others))), extent / 10))
