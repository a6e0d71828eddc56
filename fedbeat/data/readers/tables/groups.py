"""Finding the column that identifies a person, whose rows must stay on one side of every split.

A model that has trained on some of a patient's visits knows the others, so a score on those says
nothing about new patients. The evidence for such a column is its name, or its rows' likeness.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeat.data.inputs.tabular import Records
from fedbeat.data.readers.tables.non_features import GROUP_ID, encode_clients
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import WHOLE_NUMBER, count_distinct, distinct_of

# Names of columns are in lower case here.
_PERSON = (
    "patient|pat|pt|person|subject|subj|participant|respondent|individual|customer|member|user"
    "|student|employee|donor|speaker|author"
)
_CODE = "id|uid|uuid|no|nr|num|nbr|number|code|key|ref|name|#"
_TOPIC = r"(.*[\W_])?subject[\W_]*(name|code)"
PERSON_ID = re.compile(
    rf"(?!{_TOPIC})(.*[\W_])?(({_PERSON})[\W_]*({_CODE})|id[\W_]*({_PERSON}))\.?"
    r"|patient|mrn|ssn|usubjid|(nhs|medical[\W_]?record)[\W_]?(no|number)"
)
# These also name other things, such as a subject at school, so they need many values.
MAYBE_PERSON = re.compile(rf"{_PERSON}|{_TOPIC}|(full[\W_]?)?name")
# To end in "id" is not enough, as measurements such as amyloid and the German Chlorid do too.
OTHER_ID = re.compile(rf"{GROUP_ID.pattern}|(record|study|encounter)id|(.*[\W_])?(uu|gu)id")
MIN_VALUES_OF_AN_ID = 20

# Without such a name, a column needs many codes with few rows each, and columns that agree.
MIN_CODES, MAX_ROWS_PER_CODE, MIN_AGREEING_COLUMNS = 30, 50, 2
MAX_PAIRS = 5000


def group_by_name(table: Table, names: Sequence[str], client_column: str | None) -> str | None:
    """Return the column among `names` whose name says that it identifies a person, if any does.

    A name such as `patient_id` is enough, even if no value repeats: the patient may come back, or
    be at another site. A name such as `subject` or `record_id` needs many values that repeat.
    """
    for name in filter(PERSON_ID.fullmatch, names):
        if _can_group(
            _encode_column(table, name), encode_clients(table, client_column), min_values=3
        ):
            return name
    for name in (*filter(MAYBE_PERSON.fullmatch, names), *filter(OTHER_ID.fullmatch, names)):
        codes, clients = _encode_column(table, name), encode_clients(table, client_column)
        if _can_group(codes, clients, MIN_VALUES_OF_AN_ID) and _repeats_at_a_client(codes, clients):
            return name
    return None


def group_by_agreement(features: Records, names: Sequence[str]) -> str | None:
    """Return the feature among `names` whose codes stand for people, judged by the other features.

    Rows of one person are alike in sex, age and much else, while people with neighbouring codes
    are strangers. A measurement fails the second test: a column that follows from an age of 54,
    such as the year of birth, is nearly the same at 55.
    """
    for name in names:
        column, codes = features.column(name)
        if column.type in ("category", "number") and _looks_like_codes(codes, column.type):
            others = len(features.columns) - 1
            agreeing = sum(_agreements(features, name))
            if agreeing >= min(MIN_AGREEING_COLUMNS, max(others, 1)):
                return name
    return None


def _encode_column(table: Table, name: str) -> np.ndarray:
    """Number the distinct cells of a column, [rows]. An empty cell gets -1."""
    cells = table.strings(name)
    is_numeral = pc.all(pc.ascii_is_decimal(cells)).as_py()
    if (
        is_numeral and pc.max(pc.binary_length(cells)).as_py() < 19
    ):  # Integers sort faster than texts hash.
        return np.unique(cells.cast(pa.int64()).to_numpy(), return_inverse=True)[1]
    written, codes = distinct_of(cells)
    if not pc.all(pc.ascii_is_alnum(written)).as_py():  # Else none is empty, or 7.0 beside 7.
        names = pc.utf8_trim_whitespace(pc.utf8_normalize(written, "NFC"))
        names = pc.replace_substring_regex(names, f"^{WHOLE_NUMBER.pattern}$", r"\1")
        numbers = pc.if_else(pc.equal(names, ""), None, names).dictionary_encode().indices
        codes = numbers.fill_null(-1).to_numpy()[codes]
    return codes.astype(np.int64)


def _can_group(codes: np.ndarray, clients: np.ndarray, min_values: int) -> bool:
    """Return whether whole groups can be held out: several at each client, and none too large."""
    sizes = np.bincount(codes[codes >= 0], minlength=1)
    is_enough = np.count_nonzero(sizes) >= max(min_values, 2 * count_distinct(clients))
    return bool(is_enough and 2 * sizes.max() <= len(codes))


def _repeats_at_a_client(codes: np.ndarray, clients: np.ndarray) -> bool:
    """Return whether an id repeats within a client. Each client may count its ids from 1."""
    pairs = (codes * (clients.max() + 1) + clients)[codes >= 0]
    return count_distinct(pairs) < len(pairs)


def _looks_like_codes(values: np.ndarray, column_type: str) -> bool:
    """Return whether these are many small groups, named by texts or by running numbers."""
    if np.any(values[:MAX_PAIRS] % 1 > 0):
        return False
    present = values[~np.isnan(values)]
    if len(present) < MIN_CODES or np.ptp(present) < len(present) / MAX_ROWS_PER_CODE:
        return False
    distinct, sizes = np.unique(present, return_counts=True)
    is_running = not np.any(distinct % 1) and np.ptp(distinct) < 2 * len(distinct)
    return bool(
        (column_type == "category" or is_running)
        and max(MIN_CODES, len(present) / MAX_ROWS_PER_CODE) <= len(distinct)
        and len(present) - len(distinct) >= MIN_CODES
        and 10 * sizes.max() <= len(present)
    )


def _agreements(features: Records, name: str) -> Iterator[bool]:
    """Yield for each other feature whether it is alike within a code, and not across codes."""
    codes = features.column(name)[1]
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(codes)))
    by_code = rows[np.argsort(codes[rows], kind="stable")][:MAX_PAIRS]
    is_same_code = np.diff(codes[by_code]) == 0
    for column, values in zip(features.columns, features.values.T, strict=True):
        if column.name != name:
            is_category = column.categories is not None
            steps = _distances_to_next(values[by_code], is_category)
            within, across = (
                _mean_distance(steps[is_same_code]),
                _mean_distance(steps[~is_same_code]),
            )
            by_chance = _mean_distance(_distances_to_next(values[rows[:MAX_PAIRS]], is_category))
            yield within < across / 3 and across > 0.7 * by_chance > 0.05


def _distances_to_next(values: np.ndarray, is_category: bool) -> np.ndarray:
    """Return how far each value is from the next, from 0 to 1, or NaN beside a gap, [N - 1]."""
    if is_category:
        return np.abs(np.sign(np.diff(values)))
    ordered = np.sort(values[~np.isnan(values)])
    ranks = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
    return np.abs(np.diff(np.where(np.isnan(values), np.nan, ranks))) / max(len(ordered), 1)


def _mean_distance(distances: np.ndarray) -> float:
    """Return the mean or, with too few pairs to judge by, NaN, which fails every comparison."""
    present = distances[~np.isnan(distances)]
    return float(present.mean()) if 2 * len(present) >= MIN_CODES else np.nan
