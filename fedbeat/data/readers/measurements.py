"""Telling whether numeric labels are measurements or the names of classes.

A wrong answer costs each caller something else, so each has its own burden of proof:

- `are_measurements` picks the likelier, for a column that can be read either way.
- `cannot_be_classes` refuses data, and so must be sure.
- `may_be_rare_measurements` keeps a site from sending values as names, and so acts on doubt.

All take the different labels, `values`, and the number of rows that have each, `counts`.
"""

import numpy as np

# A label with up to this many distinct numbers is never taken for a quantity.
MAX_SURE_CLASSES = 20
# A site sends any whole labels as classes if it has at most this many different ones.
MAX_CLASSES_SENT_FREELY = 3
# It also sends any labels as classes if each has at least this many rows.
MIN_ROWS_PER_SENT_CLASS = 10
# With fewer different labels than this, nothing shows them to be measurements.
MIN_MEASUREMENTS = 6
# A tail is thin if its values have less than this share of the mean value's rows.
THIN_TAIL = 0.25
# Classes are numbered from about 0, or from a round number such as 100 or 101.
MAX_FIRST_NUMBER = 4
# Counts form a smooth curve if those of neighbouring values are so correlated.
MIN_SMOOTHNESS = 0.8


def are_measurements(values: np.ndarray, counts: np.ndarray) -> bool:
    """Tell measurements from the numbers of classes, and from codes such as 250.01.

    `values` must ascend.
    """
    is_whole = not np.any(values % 1)
    if len(values) <= MAX_SURE_CLASSES:
        return len(values) >= MIN_MEASUREMENTS and not is_whole and counts.mean() < 1.5
    density = len(values) / (np.ptp(values) + 1)
    is_numbering = is_whole and values[0] in (-1, 0, 1) and density > 0.9
    if not is_numbering and (counts.mean() < 3 or np.median(counts) <= 2):
        return True
    # The steps of a scale are alike from one to the next, unlike those between codes.
    steps = np.diff(values)
    if np.median(np.abs(np.diff(np.log(steps)))) > 0.4:
        return False
    if not is_whole or np.median(steps) > 1:
        return True
    if values[0] > MAX_FIRST_NUMBER and values[0] % 100 > 1:  # Such as ages from 18.
        return True
    tenth = len(values) // 10
    has_thin_start = counts[:tenth].mean() < THIN_TAIL * counts.mean()
    has_thin_end = counts[-tenth:].mean() < THIN_TAIL * counts.mean()
    if not (has_thin_start or has_thin_end):
        return False
    if not is_numbering or density < 1 or (has_thin_start and has_thin_end):
        return True
    # Classes that are numbered by their size have the most rows at one end, and not in a hump.
    has_hump = max(counts[0], counts[-1]) < 0.8 * counts.max()
    return bool(has_hump and np.corrcoef(counts[1:], counts[:-1])[0, 1] > MIN_SMOOTHNESS)


def cannot_be_classes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the labels are many, have few rows each, and are far from consecutive."""
    is_spread = np.any(values % 1) or np.ptp(values) > 10 * len(values)
    return bool(is_spread and len(values) > MAX_SURE_CLASSES and counts.mean() < 3)


def may_be_rare_measurements(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether some label has few rows, and the labels are not plainly codes."""
    if counts.min() >= MIN_ROWS_PER_SENT_CLASS:
        return False
    if np.any(values % 1):
        return True
    is_numbering = abs(values.min()) <= 1 and np.ptp(values) < len(values)
    # A site may lack some classes, so its codes need not be consecutive.
    are_codes = is_numbering or np.abs(values).max() <= MAX_SURE_CLASSES
    return len(values) > MAX_CLASSES_SENT_FREELY and not are_codes
