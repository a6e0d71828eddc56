"""A data set as its reader hands it over."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from unicodedata import normalize

import numpy as np

from fedbeat.errors import require


@dataclass(frozen=True)
class Source:
    """Inputs and labels, row for row as in the file.

    Args:
        name: What to call it in messages.
        x: Images [N, H, W, C], float32 vectors [N, D], or N strings in an object array.
        labels: Positions in `classes`, int64 [N]. None for unlabelled data.
        classes: The class names.
        fields: Other columns by lower-case name, such as `client` and `user`.
    """

    name: str
    x: np.ndarray
    labels: np.ndarray | None
    classes: tuple[str, ...]
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def is_text(self) -> bool:
        return self.x.dtype == object

    @property
    def y(self) -> np.ndarray:
        """The labels, for uses that cannot do without them."""
        require(self.labels is not None, f"{self.name} has no labels: add `y` or `label`.")
        assert self.labels is not None
        return self.labels

    def column(self, name: str) -> np.ndarray:
        require(
            name.lower() in self.fields,
            f"{self.name} has no field '{name}'. Its fields: {', '.join(self.fields) or 'none'}.",
        )
        return self.fields[name.lower()]

    def labelled_as(self, classes: Sequence[str]) -> "Source":
        """The same data with labels that point into `classes`, and -1 for any other class."""
        position = {name: index for index, name in enumerate(classes)}
        lookup = np.array([position.get(name, -1) for name in self.classes])
        return replace(self, labels=lookup[self.y], classes=tuple(classes))


def encode(values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the distinct values: numbers by size, so that 1 and 1.0 are one, then other text."""
    distinct, codes = np.unique(values, return_inverse=True)
    names = [_name(value) for value in distinct.tolist()]
    ordered = sorted(set(names), key=natural_order)
    position = {name: index for index, name in enumerate(ordered)}
    return np.array([position[name] for name in names], dtype=np.int64)[codes], tuple(ordered)


def look_alikes(names: Sequence[str]) -> list[list[str]]:
    """Groups of names that differ only in case, in the form of their letters or by a full stop."""
    groups = defaultdict(list)
    for name in names:
        groups[normalize("NFKC", name).casefold().rstrip(".")].append(name)
    return [group for group in groups.values() if len(group) > 1]


def natural_order(name: str) -> tuple[bool, int, str]:
    """A sort key that puts 2 before 10."""
    is_integer = name.removeprefix("-").isdecimal() and len(name) < 19
    return (not is_integer, int(name) if is_integer else 0, name)


def _name(value: object) -> str:
    name = normalize("NFC", value.decode() if isinstance(value, bytes) else str(value)).strip()
    whole, point, fraction = name.partition(".")
    is_whole_number = point and whole.removeprefix("-").isdecimal() and set(fraction) == {"0"}
    return whole if is_whole_number else name
