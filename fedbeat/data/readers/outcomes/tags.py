"""A column with any number of labels in each row: a list, a list as text, or `a|b`."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from fedbeat.data.readers.checks import NO_LABEL
from fedbeat.data.readers.tables.table import Table
from fedbeat.data.source import distinct_of, name_of
from fedbeat.errors import UserError
from fedbeat.targets.labels import SEPARATOR

BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|c?\((.*)\)", re.DOTALL)
# An item of a list as Python, NumPy, JSON, R or PostgreSQL write it.
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
_ITEM = re.compile(rf"\s*(?:np\.\w+\()?(?:{_QUOTED})\)?|([^,]+)")
# An object whose one entry is the list, as Label Studio's {"choices": ["a", "b"]}.
_CHOICES = re.compile(r"""^\{\s*["']\w+["']\s*:\s*(\[[^\]]*\])\s*\}$""")
_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_NUMBERS = re.compile(r"[\d\s.,-]*")
_OTHER_SEPARATORS = re.compile("[,;]")


def split_tags(cell: str) -> list[str]:
    """Return the labels in a cell such as `a|b` or `['a', 'b']`, in their order."""
    cell = _CHOICES.sub(r"\1", cell.strip())
    if not is_list(cell):
        return [name for part in cell.split(SEPARATOR) if (name := name_of(part))]
    inner = cell.removeprefix("c")[1:-1]
    if _NUMBERS.fullmatch(inner):
        items = [number.removesuffix(".") for number in inner.replace(",", " ").split()]
    else:
        items = [
            _unescape(single or double) or bare for single, double, bare in _ITEM.findall(inner)
        ]
    return [name for item in items if (name := name_of(item))]


def is_list(cell: str) -> bool:
    """Return whether a cell is written as a list. `(other)` and `[a]|[b]` are none."""
    if not BRACKETED.fullmatch(cell):
        return False
    is_quoted = cell.removeprefix("c")[1:].lstrip().startswith(("'", '"'))
    is_tuple = cell == "()" or "," in cell
    return is_quoted or (SEPARATOR not in cell and (cell[-1] != ")" or is_tuple))


def join_tags(tags: Iterable[str]) -> str:
    """Return a row's labels as its outcome's text."""
    return SEPARATOR.join(sorted(set(tags))) or SEPARATOR


def read_tags(
    table: Table, name: str, known: Sequence[str] = (), reads_cells_alone: bool = False
) -> tuple[np.ndarray, list[list[str] | None]]:
    """Return each row's position among the distinct cells, [N], and the labels in each of those.

    A cell such as `n/a` gives None. Commas and semicolons separate `known` labels and, where none
    are known, all labels of a file that has no other way to write several.
    """
    positions, cells, tag_lists = _split_cells(table, name)
    class_names = table.sheets[0].class_names.get(name, ())
    if reads_cells_alone:  # Of two labels, [0, 1] may as well name both.
        tag_lists = [
            _marked(tags) if len(tags) == len(known) > 2 and are_indicators([tags]) else tags
            for tags in tag_lists
        ]
    elif are_indicators(tag_lists):
        tag_lists = list(map(_marked, tag_lists))
    by_number = {str(number): label for number, label in enumerate(class_names)}
    tag_lists = [[by_number.get(tag, tag) for tag in tags] for tags in tag_lists]
    for index, tags in enumerate(tag_lists):
        for tag in filter(lambda tag: SEPARATOR in tag, tags):
            where = table.where(int(np.argmax(positions == index)))
            raise UserError(f"The label '{tag}' in {where} has a {SEPARATOR}. Rename it.")
    is_plain = not any(SEPARATOR in cell or is_list(cell) for cell in cells)
    if known or is_plain:
        names = set(known)
        tag_lists = [
            [part for tag in tags for part in _split_further(tag, names)] for tags in tag_lists
        ]
    return positions, [
        None if NO_LABEL.fullmatch(cell) and cell not in known else tags
        for cell, tags in zip(cells, tag_lists, strict=True)
    ]


def _split_cells(table: Table, name: str) -> tuple[np.ndarray, list[str], list[list[str]]]:
    """Return each row's position among the distinct cells, those cells, and their items."""
    chunks = []
    for sheet in table.sheets:
        column = sheet.columns[name]
        cells = _lists_as_text(column) if column.type.num_fields else sheet.strings(name)
        chunks += cells.cast(pa.large_string()).chunks
    distinct, positions = distinct_of(pa.chunked_array(chunks))
    texts = [cell.strip() for cell in distinct.to_pylist()]
    for index, text in enumerate(texts):
        if _OBJECT.match(text) and not _CHOICES.match(text):
            where = table.where(int(np.argmax(positions == index)))
            raise UserError(f"The label in {where} is an object. Each row needs a list of names.")
    return positions, texts, [split_tags(text) for text in texts]


def _lists_as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Write stored lists as Python would, so that one parser reads all."""
    values = (
        [item for item in value if item is not None] if isinstance(value, list) else value
        for value in column.to_pylist()
    )
    return pa.chunked_array([[str(value or []) for value in values]], pa.large_string())


def _unescape(item: str) -> str:
    if "\\" not in item:
        return item
    return item.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")


def are_indicators(tag_lists: Sequence[Sequence[str]]) -> bool:
    """Return whether every row has a 0 or a 1 for each label, as in [0, 1, 1]."""
    lengths = {len(tags) for tags in tag_lists} - {0}
    marks = {tag.lower() for tags in tag_lists for tag in tags}
    return len(lengths) == 1 and lengths != {1} and marks <= {"0", "1", "true", "false"}


def _marked(marks: Sequence[str]) -> list[str]:
    """Return the numbers of the labels that indicators such as [0, 1, 1] mark."""
    return [str(index) for index, mark in enumerate(marks) if mark.lower() in ("1", "true")]


def _split_further(tag: str, known: set[str]) -> list[str]:
    parts = [name for part in _OTHER_SEPARATORS.split(tag) if (name := name_of(part))]
    return parts if not known or (tag not in known and known & set(parts)) else [tag]
