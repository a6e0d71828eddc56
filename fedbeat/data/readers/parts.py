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
    part: re.compile(rf"({_SPLIT}|(?P<owner>[^=]*)[-_ .])?({words}){_ENDING}", re.IGNORECASE)
    for part, words in _WORDS.items()
}


def part_of(name: str) -> Part | None:
    """Of a name such as `training_set`, `north_test.csv` or `test-00000-of-00001.parquet`."""
    return next((part for part, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)


def without_part(name: str) -> str:
    """What is left of a name beside its part: `north` of `north_test.csv`."""
    found = next(filter(None, (each.fullmatch(name) for each in _PATTERNS.values())), None)
    return (found["owner"] or "") if found else name
