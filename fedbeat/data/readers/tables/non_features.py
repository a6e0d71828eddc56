"""Columns that a model should not learn from: ids, free text and lists."""

import re
from statistics import fmean

import numpy as np
import pyarrow.compute as pc

from fedbeat.data.inputs.tabular import Column
from fedbeat.data.readers.parts import part_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import count_distinct

# Names are in lower case here, so PatientID ends as these words do.
_WORDS_IN_ID = (
    "aid|acid|lipid|valid|grid|fluid|liquid|solid|humid|rapid|covid|hybrid|bid|kid|mid|lid"
)
ID = re.compile(rf"(.*[\W_])?(uu|gu)?id|(?!.*({_WORDS_IN_ID}|[rn]oid|void)$).*id")
GROUP_ID = re.compile(r"(.*[\W_]|patient|user|subject|customer|person|member|case|session)?id")
INDEX = re.compile(r"(.*[\W_])?(index|idx)")
# With fewer rows, distinct values say little about a column.
ROWS_TO_JUDGE = 30
FIRST_ROWS = 1000
TO_USE = "To use it, list it in --data.features"
IS_ID = f"looks like an id. {TO_USE}"


def reason_against(column: Column, values: np.ndarray) -> str | None:
    """The rest of a sentence about the column, if it is no feature."""
    name, categories = column.name, column.categories or ()
    if categories:
        some = categories[:: len(categories) // 100 + 1]
        if all(each.startswith(("[", "{")) for each in some):
            return "holds lists that are not numbers of one length"
        if len(categories) in (2, 3) and {*map(part_of, categories)} >= {"train", "test"}:
            return "names parts. All rows are trained on: save the test rows apart, for --data.test"
        is_varied = len(categories) > max(ROWS_TO_JUDGE, len(values) / 4)
        if is_varied and fmean(len(each.split()) for each in some) >= 3:
            return f"looks like free text. To learn from it, give --data.text_column {name}"
    is_in_a_list = name.endswith("]")
    if is_in_a_list or column.type not in ("category", "number") or _is_plainly_no_id(name, values):
        return None
    known = values[~np.isnan(values)]
    distinct = count_distinct(known)
    if np.any(known != np.floor(known)) or distinct < 2:
        return None
    if _has_id_name(name) and distinct > 0.9 * len(known):
        return IS_ID
    if GROUP_ID.fullmatch(name):
        return (
            "looks like an id that repeats. If its rows belong together, as a patient's do, give "
            f"--data.group_column {name}, so that none is held out while another is trained on"
        )
    if len(known) < ROWS_TO_JUDGE:
        return None
    if categories:
        return IS_ID if distinct > 0.9 * len(known) else None
    counts_rows = np.mean(np.diff(known) == 1) > 0.9
    is_shuffled = distinct == len(known) and np.ptp(known) < 1.2 * distinct
    return IS_ID if counts_rows or is_shuffled else None


def is_named_id(table: Table, name: str) -> bool:
    """Whether a column has an id's name, and no value twice. A model may still use it."""
    if not _has_id_name(name) or table.is_nested(name):
        return False
    cells = table.written(name)
    has_marks = pc.any(pc.match_substring_regex(cells, "[.,]")).as_py()
    return not has_marks and len(cells.unique()) == len(cells)


def _is_plainly_no_id(name: str, values: np.ndarray) -> bool:
    """The first rows of a long column settle most cases, and save sorting it."""
    first = values[:FIRST_ROWS][~np.isnan(values[:FIRST_ROWS])]
    if len(values) < 10 * FIRST_ROWS or len(first) < ROWS_TO_JUDGE or ID.fullmatch(name):
        return False
    repeats = len(set(first)) < len(first) / 2 and np.mean(np.diff(first) == 1) < 0.5
    return bool(repeats or np.any(first % 1))


def _has_id_name(name: str) -> bool:
    return bool(ID.fullmatch(name) or INDEX.fullmatch(name))
