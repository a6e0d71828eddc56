"""A data set as its reader hands it over."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from fedbeat.data.inputs.batches import LazyInputs
from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import CELL_END
from fedbeat.errors import require
from fedbeat.listing import format_list
from fedbeat.targets.survival import CENSORED
from fedbeat.targets.target import TargetKind

MAX_TEXT_LENGTH = 1_000_000
MANY_NAMES = 1000
NO_HEADER = (
    " If it has no header, give --data.header false, and name its columns by number, as in "
    "--data.label_column 1 --data.text_column 2."
)
FRACTION = re.compile(r"-?\d*[.,]\d+")
WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+|,00?)")


@dataclass(frozen=True)
class Source:
    """Inputs and labels, row for row as in the file.

    Args:
        name: What to call it in messages.
        x: An array holds images [N, H, W, C], float32 vectors [N, D], or N strings as objects.
        labels: Positions in `classes`, int64 [N], and -1 in a row that is left out. None for
            unlabelled data.
        classes: The class names. For another `target`, each distinct outcome as text: "24.45",
            "245" for an event and "245+" for none, or "a|b". Those never leave a site.
        fields: Other columns by lower-case name, such as `client` and `user`.
        keys: The columns by which a user knows a row again: `file`, and the id column.
        notices: What was left out or looks wrong, for the user.
        locate: Says where a row is in the user's files.
        roles: For each column of a table that is no feature, the rest of a sentence about it.
        beside_text: The columns whose cells stand before each text.
        paths: The files of a table.
        file_clients: For each of those files, the client whose mapping applies.
        frame: The DataFrame that stands in for them, if there is one.
        id_column: That one of the keys which names a sample wherever it stands, if any does.
        other_parts: For a folder, the parts that it has beside this one, the test part first.
        is_decoded: Whether its images were files, or their content, and so had sizes of their own.
        found_group: The field that was found to identify a person, if no option named one.
        giveaways: The columns that are left out because they may give the label away.
        tags: Where a row may have several labels, the names of all labels.
        unit: The unit of the outcome's values or times, if their cells name one.
        event_code: For survival, the code that was read as an event.
        spellings: The names of a table's columns as its first file writes them, where they differ.
    """

    name: str
    x: np.ndarray | ImageFiles | Records | LazyInputs
    labels: np.ndarray | None
    classes: tuple[str, ...]
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)
    keys: Mapping[str, np.ndarray | pa.ChunkedArray] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    locate: Callable[[int], str] | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    beside_text: Records | None = None
    paths: tuple[Path, ...] = ()
    id_column: str | None = "id"
    other_parts: tuple[Literal["train", "validation", "test"], ...] = ()
    is_decoded: bool = False
    found_group: str | None = None
    frame: object = None
    file_clients: tuple[str, ...] = ()
    giveaways: tuple[str, ...] = ()
    target: TargetKind = "classes"
    tags: tuple[str, ...] = ()
    unit: str | None = None
    event_code: str | None = None
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def is_text(self) -> bool:
        return isinstance(self.x, np.ndarray) and self.x.dtype == object

    @property
    def is_table(self) -> bool:
        return bool(self.roles) or isinstance(self.x, Records)

    @property
    def label_name(self) -> str:
        """The name of a table's column of labels or of times, and else the usual one."""
        phrases = ("is the label", "is the time")
        return next((name for name, role in self.roles.items() if role in phrases), "label")

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names that sites may share: the classes, or the tags. Other outcomes have none."""
        return self.classes if self.target == "classes" else self.tags

    @cached_property
    def numbers_and_events(self) -> tuple[np.ndarray, np.ndarray]:
        """For each outcome in `classes`, its value or its time, and whether it is not censored."""
        numbers = np.array([float(text.removesuffix(CENSORED)) for text in self.classes])
        return numbers, np.array([not text.endswith(CENSORED) for text in self.classes], bool)

    @property
    def texts(self) -> np.ndarray:
        assert isinstance(self.x, np.ndarray) and self.is_text
        return self.x

    @property
    def records(self) -> Records | None:
        """A table's features, on their own or beside its texts."""
        return self.x if isinstance(self.x, Records) else self.beside_text

    @cached_property
    def empty_rows(self) -> np.ndarray:
        """The rows that have no input at all: an empty text, or nothing but gaps."""
        if self.is_text:
            return np.flatnonzero([not text.strip() for text in self.texts])
        return self.x.empty_rows() if isinstance(self.x, Records) else np.empty(0, np.int64)

    @property
    def y(self) -> np.ndarray:
        """The labels, for uses that cannot do without them."""
        header_advice = NO_HEADER if self.is_table else ""
        require(
            self.labels is not None,
            f"{self.name} has no labels. A table needs a column `label` or --data.label_column, "
            "images a folder for each class, and an .npz an array `y`. Survival needs `time` "
            f"and `event`, or --data.time_column and --data.event_column.{header_advice}",
        )
        assert self.labels is not None
        return self.labels

    def column(self, name: str) -> np.ndarray:
        """Return a field's cells, [N]. A missing field is the user's mistake."""
        require(
            name.lower() in self.fields,
            f"{self.name} has no field '{name}'. Its fields: {', '.join(self.fields) or 'none'}.",
        )
        return self.fields[name.lower()]

    def labelled_as(self, classes: Sequence[str]) -> "Source":
        """Return the data with labels that point into `classes`, and -1 for any other class."""
        position = {name: index for index, name in enumerate(classes)}
        lookup = np.array([position.get(name, -1) for name in self.classes] + [-1])
        return replace(self, labels=lookup[self.y], classes=tuple(classes))

    def where(self, row: int) -> str:
        """Say where a row is in the user's files."""
        return self.locate(row) if self.locate else f"row {row} of {self.name}"

    def keys_of(self, row: int, taken: Sequence[str]) -> dict[str, str]:
        """Return a row's file and id. A name that is `taken` gets an underscore."""
        return _avoid_names({name: str(cells[row]) for name, cells in self.keys.items()}, taken)

    def cells_of(self, row: int, taken: Sequence[str]) -> dict[str, str]:
        """Return a row's text and features. A name that is `taken` gets an underscore."""
        cells = {"text": self.texts[row].rpartition(CELL_END)[2]} if self.is_text else {}
        if records := self.records:
            for column, value in zip(records.columns, records.values[row].tolist(), strict=True):
                is_gap = np.isnan(value)
                cells[column.name] = "" if is_gap else column.format_value(value + column.origin)
        return _avoid_names(cells, taken)

    def shown(self, row: int) -> Image.Image | str:
        """Return a sample for a person to look at. Images must be decoded."""
        x = self.x
        assert not isinstance(x, ImageFiles)
        if isinstance(x, Records):
            return ", ".join(x.cells(row))
        sample = x.fetch(row) if isinstance(x, LazyInputs) else x[row]
        if isinstance(sample, str) or sample.ndim != 3:
            return str(sample).replace(CELL_END, "; ")
        if sample.dtype != np.uint8:
            sample = (255 * (sample - sample.min()) / (np.ptp(sample) or 1)).astype(np.uint8)
        return Image.fromarray(sample[..., :3] if sample.shape[2] >= 3 else sample[..., 0])

    def with_notice(self, finding: str, rows: Sequence[int] | np.ndarray) -> "Source":
        """Add a notice about some rows, if there are any."""
        if len(rows) == 0:
            return self
        notice = f"{finding}: {format_list(rows, self.where)}."
        return replace(self, notices=(*self.notices, notice))

    def without(self, reason: str, rows: Sequence[int] | np.ndarray) -> "Source":
        """Leave rows out, with a notice. The others keep their positions."""
        if self.labels is None:
            return self.with_notice(f"Skipped, {reason}", rows)
        labels = self.labels.copy()
        labels[list(rows)] = -1
        return replace(self.with_notice(f"Skipped, {reason}", rows), labels=labels)

    def with_labels(self, cells: np.ndarray | pa.ChunkedArray) -> "Source":
        """Take the labels from cells as they were written. A row with an empty one is left out."""
        labels, names = encode(cells)
        source = replace(self, labels=labels, classes=names)
        if any(FRACTION.fullmatch(name) for name in names):
            spellings = np.unique(np.asarray(cells).astype(str), return_index=True)[1]
            merged = spellings[np.bincount(labels[spellings])[labels[spellings]] > 1]
            finding = "Spellings such as 250 and 250.0 are one class, though others have fractions"
            source = source.with_notice(finding, np.sort(merged))
        if "" not in names:
            return source
        source = source.without("no label", np.flatnonzero(labels == names.index("")))
        return source.labelled_as([name for name in names if name])


def _avoid_names(cells: Mapping[str, str], taken: Sequence[str]) -> dict[str, str]:
    return {f"{name}_" if name in taken else name: cell for name, cell in cells.items()}


def encode(values: np.ndarray | pa.ChunkedArray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the distinct values: numbers by size, so that 1 and 1.0 are one, then other text."""
    if isinstance(values, np.ndarray) and values.dtype == object:  # These sort slowly.
        values = pa.chunked_array([values], pa.large_string())
    if isinstance(values, np.ndarray):
        distinct, codes = np.unique(values, return_inverse=True)
    else:
        distinct, codes = distinct_of(values)
        if len(distinct) > MANY_NAMES and _are_plain_words(distinct):
            order = pc.sort_indices(distinct).to_numpy()
            positions = np.empty(len(order), np.int64)
            positions[order] = np.arange(len(order))
            return positions[codes], tuple(distinct.take(order).to_numpy(zero_copy_only=False))
    names = [name_of(value) for value in distinct.tolist()]
    ordered = sorted(set(names), key=natural_order)
    position = {name: index for index, name in enumerate(ordered)}
    return np.array([position[name] for name in names], dtype=np.int64)[codes], tuple(ordered)


def _are_plain_words(cells: pa.Array) -> bool:
    """Return whether each cell is its own name, and no number, so that Arrow can sort them."""
    is_text = cells.type in (pa.string(), pa.large_string()) and not cells.null_count
    pattern = r"^(?:(?:[!-~][ -~]*)?[A-Za-z](?:[ -~]*[!-~])?)?$"
    return is_text and pc.all(pc.match_substring_regex(cells, pattern)).as_py()


def group_rows(cells: np.ndarray | pa.ChunkedArray) -> dict[str, np.ndarray]:
    """Return the ascending rows that hold each distinct value, by its name."""
    codes, names = encode(cells)
    parts = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(names, parts, strict=True))


def distinct_of(cells: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct cells, and each row's position among them."""
    encoded = cells.dictionary_encode().combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()


def count_distinct(values: np.ndarray) -> int:
    """Count by sorting, which is many times as fast as `np.unique` on a million numbers."""
    return int(np.count_nonzero(np.diff(np.sort(values)))) + 1


def look_alikes(names: Sequence[str]) -> list[list[str]]:
    """Return the groups of names that differ only in case, Unicode form or a final full stop."""
    groups = defaultdict(list)
    for name in names:
        groups[normalize_label(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def normalize_label(name: str) -> str:
    return normalize("NFKC", name).casefold().rstrip(".")


def natural_order(name: str) -> tuple[bool, int, str]:
    """Return a sort key that puts 2 before 10."""
    is_integer = name.removeprefix("-").isdecimal() and len(name) < 19
    return (not is_integer, int(name) if is_integer else 0, name)


def name_of(value: object) -> str:
    """Return a cell as the name of a class or client, in which 1.0 is 1."""
    name = normalize("NFC", value.decode() if isinstance(value, bytes) else str(value)).strip()
    return whole[1] if (whole := WHOLE_NUMBER.fullmatch(name)) else name
