"""Columns that a model should not learn from: ids, free text and lists."""

import re
from statistics import fmean

import numpy as np
import pyarrow.compute as pc

from fedbeat.data.inputs.tabular import Column
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.parts import part_of
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import count_distinct, encode

# Words that end in "id" and name no id. In lower case, nothing else tells them from PatientID.
_WORDS_IN_ID = (
    "aid|acid|lipid|valid|grid|fluid|liquid|solid|humid|rapid|covid|hybrid|bid|kid|mid|lid"
)
ID = re.compile(rf"(.*[\W_])?(uu|gu)?id|(?!.*({_WORDS_IN_ID}|[rn]oid|void)$).*id")
GROUP_ID = re.compile(r"(.*[\W_]|patient|user|subject|customer|person|member|case|session)?id")
INDEX = re.compile(r"(.*[\W_])?(index|idx)")
# With fewer rows, distinct values say little about a column.
MIN_ROWS_TO_JUDGE = 30
QUICK_CHECK_ROWS = 1000
HOW_TO_USE = "To use it, list it in --data.features"
ID_REASON = f"looks like an id. {HOW_TO_USE}"


def reason_to_exclude(
    column: Column, values: np.ndarray, table: Table, layout: Layout
) -> str | None:
    """Return why a column is no feature, as the rest of a sentence about it, or else None."""
    name, categories = column.name, column.categories or ()
    if categories:
        sample = categories[:: len(categories) // 100 + 1]
        if all(category.startswith(("[", "{")) for category in sample):
            return "holds lists that are not numbers of one length"
        if len(categories) in (2, 3) and {*map(part_of, categories)} >= {"train", "test"}:
            return "names parts. All rows are trained on: save the test rows apart, for --data.test"
        is_varied = len(categories) > max(MIN_ROWS_TO_JUDGE, len(values) / 4)
        if is_varied and fmean(len(category.split()) for category in sample) >= 3:
            return f"looks like free text. To learn from it, give --data.text_column {name}"
    is_in_a_list = name.endswith("]")
    if is_in_a_list or column.type not in ("category", "number") or _is_plainly_no_id(name, values):
        return None
    present = values[~np.isnan(values)]
    distinct_count = count_distinct(present)
    if np.any(present != np.floor(present)) or distinct_count < 2:
        return None
    if _has_id_name(name) and distinct_count > 0.9 * len(present):
        return ID_REASON
    if GROUP_ID.fullmatch(name):
        return (
            "looks like an id that repeats. If its rows belong together, as a patient's do, give "
            f"--data.group_column {name}, so that none is held out while another is trained on"
        )
    if len(present) < MIN_ROWS_TO_JUDGE:
        return None
    if categories:
        return ID_REASON if distinct_count > 0.9 * len(present) else None
    counts_rows = np.mean(np.diff(present) == 1) > 0.9
    if counts_rows:  # An age or a month may rise by one too, but it repeats within a client.
        client_column = next((name for name in layout.names("client") if name in table.names), None)
        clients = encode_clients(table, client_column)[~np.isnan(values)]
        counts_rows = 2 * count_distinct(present * (clients.max() + 1) + clients) >= len(present)
    is_shuffled = distinct_count == len(present) and np.ptp(present) < 1.2 * distinct_count
    return ID_REASON if counts_rows or is_shuffled else None


def is_named_id(table: Table, name: str) -> bool:
    """Return whether a column has an id's name and no value twice. It may still be a feature."""
    if not _has_id_name(name) or table.is_nested(name):
        return False
    cells = table.strings(name)
    has_marks = pc.any(pc.match_substring_regex(cells, "[.,]")).as_py()
    return not has_marks and len(cells.unique()) == len(cells)


def encode_clients(table: Table, client_column: str | None) -> np.ndarray:
    """Number each row's client, [rows]. Without a column of clients, each file is one."""
    if client_column:
        return encode(table.strings(client_column))[0]
    return np.repeat(np.arange(len(table.sheets)), [len(sheet) for sheet in table.sheets])


def _is_plainly_no_id(name: str, values: np.ndarray) -> bool:
    """Return whether a long column's first rows rule out an id, which saves sorting it."""
    first_values = values[:QUICK_CHECK_ROWS][~np.isnan(values[:QUICK_CHECK_ROWS])]
    if (
        len(values) < 10 * QUICK_CHECK_ROWS
        or len(first_values) < MIN_ROWS_TO_JUDGE
        or ID.fullmatch(name)
    ):
        return False
    repeats = (
        len(set(first_values)) < len(first_values) / 2 and np.mean(np.diff(first_values) == 1) < 0.5
    )
    return bool(repeats or np.any(first_values % 1))


def _has_id_name(name: str) -> bool:
    return bool(ID.fullmatch(name) or INDEX.fullmatch(name))
