"""Which columns of a table are numbers, which are categories, and which are neither."""

import re
from collections.abc import Sequence

import numpy as np

from fedbeat.data.inputs.tabular import MOST_CATEGORIES, Column, Records
from fedbeat.data.readers.layout import Layout, key
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import encode
from fedbeat.errors import UserError, require

ID_NAME = re.compile(r"(.*[\W_])?(uuid|index|idx)|.*id")
NUMERAL = re.compile(r"[+-]?[0-9.,]+")
# With fewer rows, distinct values say little about a column.
ROWS_TO_JUDGE = 30
# A column with more distinct numbers than this is numeric, and any text in it is a mistake.
FEW_NUMBERS = 10


def read_features(
    table: Table, layout: Layout, candidates: Sequence[str]
) -> tuple[Records, list[str], list[str]]:
    """The features among the candidates, those that look like ids, and notices."""
    expected = {column.name: column for column in layout.expected}
    categorical = set(map(key, layout.categorical or ()))
    table.require(list(expected), "the model was trained on")
    table.require([] if expected else layout.features or (), "--data.features names")
    table.require([] if expected else list(categorical), "--data.categorical names")
    chosen = list(expected or dict.fromkeys(map(key, layout.features or ())))
    features, ids, notices = [], [], []
    for name in chosen or candidates:
        if table.is_nested(name) and not chosen:
            notices.append(f"The column '{name}' holds lists or bytes, and is no feature.")
            continue
        if name in expected:
            is_number: bool | None = expected[name].categories is None
        else:
            is_number = False if name in categorical else None
        column, values = _read(table, name, layout.decimal, is_number)
        if not chosen and name not in categorical and _is_id(column, values):
            ids.append(name)
            notices.append(
                f"The column '{name}' looks like an id, and is no feature. To use it, name it "
                "with --data.text_column, or list it in --data.features."
            )
            continue
        features.append((column, values))
        if not expected and (gaps := np.flatnonzero(np.isnan(values))).size:
            first = table.where(gaps[0])
            notices.append(f"The column '{name}' has gaps: {len(gaps):,}, the first in {first}.")
        words = [each for each in column.categories or () if not NUMERAL.fullmatch(each)]
        if is_number is None and 0 < len(words) < column.width / 2:
            notices.append(
                f"The column '{name}' has '{words[0]}' among numbers: all are categories."
            )
        if not expected and column.width > MOST_CATEGORIES:
            notices.append(f"The column '{name}' keeps its {MOST_CATEGORIES:,} commonest values.")
    require(
        features,
        f"{table.sheets[0].path} has no column to learn from. It has: {', '.join(table.names)}. "
        "Name one with --data.text_column or --data.image_column, or list --data.features.",
    )
    columns, cells = zip(*features, strict=True)
    return Records(columns, np.stack(cells, 1, dtype=np.float32)), ids, notices


def is_named_id(table: Table, name: str) -> bool:
    """Whether a column has an id's name, and no value twice. A model may still use it."""
    if not ID_NAME.fullmatch(name) or table.is_nested(name):
        return False
    cells = table.texts(name)
    return len(set(cells)) == len(cells) and not any("." in each or "," in each for each in cells)


def _read(
    table: Table, name: str, decimal: str | None, is_number: bool | None
) -> tuple[Column, np.ndarray]:
    if is_number is not False:
        values, odd = table.numbers(name, decimal)
        known = values[~np.isnan(values)]
        mostly = len(known) > odd.sum() and len(np.unique(known)) > FEW_NUMBERS
        if is_number or mostly or not odd.any():
            for row in np.flatnonzero(odd | (np.abs(values) > np.finfo(np.float32).max))[:1]:
                raise UserError(
                    f"The column '{name}' holds numbers, but {table.where(row)} has "
                    f"'{table.texts(name)[row]}'. Correct or empty that cell, or list the column "
                    "in --data.categorical or --data.ignore."
                )
            return Column(name), values
    codes, names = encode(table.texts(name))
    categories = [each for each in names if each]
    position = {each: code for code, each in enumerate(categories)}
    return Column(name, categories), np.array([position.get(n, np.nan) for n in names])[codes]


def _is_id(column: Column, values: np.ndarray) -> bool:
    """Text that hardly repeats, whole numbers that count the rows, or such under an id's name."""
    known = values[~np.isnan(values)]
    distinct = len(np.unique(known))
    if np.any(known % 1) or distinct < 2:
        return False
    if ID_NAME.fullmatch(column.name) and distinct > 0.9 * len(known):
        return True
    if len(known) < ROWS_TO_JUDGE:
        return False
    if column.categories is not None:
        return distinct > 0.9 * len(known)
    counts_rows = np.mean(np.diff(known) == 1) > 0.9
    return bool(counts_rows or (distinct == len(known) and np.ptp(known) < 1.2 * distinct))
