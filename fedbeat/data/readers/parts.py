"""The usual names of a data set's training, validation and test parts."""

import re
from typing import Literal

Part = Literal["train", "validation", "test"]

_WORDS: dict[Part, str] = {
    "train": "train|training",
    "validation": "val|valid|validation|dev|eval",
    "test": "test|testing",
}
_ENDING = r"([-_ ]?(set|data|split|images?|imgs|labels?|\d.*))?(\..*)?"
_SPLIT = "(split|subset|set)="
# As Spark names the folders of a table that it has partitioned by such a column.
SPLIT_FOLDER = re.compile(rf"{_SPLIT}({'|'.join(_WORDS.values())})", re.IGNORECASE)
_PATTERNS = {
    part: re.compile(rf"({_SPLIT}|(?P<client>[^=]*)[-_ .])?({words}){_ENDING}", re.IGNORECASE)
    for part, words in _WORDS.items()
}


def part_of(name: str) -> Part | None:
    """Return the part in a name such as `training_set` or `north_test.csv`, or None."""
    return next((part for part, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)


def strip_part(name: str) -> str:
    """Return what stands before the part in a name, such as `north` in `north_test.csv`."""
    for pattern in _PATTERNS.values():
        if match := pattern.fullmatch(name):
            return match["client"] or ""
    return name
