"""A YAML file that a person edits. Its words stay text, and its errors name the line."""

import difflib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fedbeat.errors import UserError
from fedbeat.settings import plain

FLAGS = {"true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True)
class Entry:
    """A value in a file, which the caller reads as the type that it expects.

    YAML guesses no type, so `No`, `007` and `2024-01-01` stay what they look like, and no tag runs.

    Args:
        key: The key that the value stands under, for messages.
        line: The line of that key, or of an item in a list, from 1. It is 0 without a file.
    """

    file: str
    key: str
    line: int
    node: yaml.Node

    @classmethod
    def of(cls, content: Mapping[str, Any], option: str) -> "Entry":
        """Return the top level of content that an option holds in place of a file's name."""
        node = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(plain(content))
        return cls(option, option, 0, node)

    def error(self, message: str) -> UserError:
        """Return an error that begins with the file and the line."""
        place = f"{self.file}, line {self.line}" if self.line else self.file
        return UserError(f"{place}: {message}")

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise self.error(message)

    def entries(self, valid_keys: Collection[str] | None = None) -> dict[str, "Entry"]:
        """Return the values by key. A key without a value has no entries."""
        if isinstance(self.node, yaml.ScalarNode) and self.node.value in ("", "null"):
            return {}
        is_mapping = isinstance(self.node, yaml.MappingNode)
        self.require(is_mapping, f"{self.key} needs entries of the form `name: value`.")
        entries: dict[str, Entry] = {}
        for key_node, value_node in self.node.value:
            line = _line_of(key_node)
            key = Entry(self.file, "A name", line, key_node).text()
            entry = Entry(self.file, f"'{key}'", line, value_node)
            if valid_keys is not None and key not in valid_keys:
                raise entry.error(f"'{key}' is no key of {self.key}. {suggest(key, valid_keys)}")
            if key in entries:
                raise entry.error(f"'{key}' is given twice, first in line {entries[key].line}.")
            entries[key] = entry
        return entries

    def items(self) -> list["Entry"]:
        """Return the items of a list. A single value counts as a list of one."""
        if isinstance(self.node, yaml.ScalarNode):
            return [self] if self.node.value else []
        is_list = isinstance(self.node, yaml.SequenceNode)
        self.require(is_list, f"{self.key} needs a list, such as [a, b].")
        return [
            Entry(self.file, f"An item of {self.key}", _line_of(node), node)
            for node in self.node.value
        ]

    def text(self) -> str:
        is_single = isinstance(self.node, yaml.ScalarNode)
        self.require(is_single, f"{self.key} needs a single value. Quote one with brackets in it.")
        return self.node.value

    def texts(self) -> list[str]:
        return [item.text() for item in self.items()]

    def choice(self, options: Collection[str]) -> str:
        """Return the text, which must be one of the options."""
        text = self.text()
        self.require(text in options, f"{self.key} cannot be '{text}'. {suggest(text, options)}")
        return text

    def flag(self) -> bool:
        text = self.text()
        self.require(text.lower() in FLAGS, f"{self.key} is true or false, not '{text}'.")
        return FLAGS[text.lower()]

    def number(self) -> float:
        text = self.text()
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        self.require(math.isfinite(number), f"{self.key} needs a number such as 2.5, not '{text}'.")
        return number


def read_document(path: str | Path) -> Entry:
    """Read a YAML file, and return its top level."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        node = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise UserError(
            f"{path}, line {mark.line + 1 if mark else 1}: this is not valid YAML: "
            f"{error.problem}. Check the indentation and the brackets, and quote values such as "
            '"%" or "?".'
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"{path} is not a YAML file in UTF-8. Save it as one.") from None
    return Entry(str(path), "the file", 1, node or yaml.ScalarNode("", ""))


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1 if node.start_mark else 0


def escape_unprintable(text: str) -> str:
    """Write line breaks and control codes as escapes, which YAML reads and no terminal obeys."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def in_double_quotes(text: str) -> str:
    """Return one line of YAML that is read back as this text."""
    return '"' + escape_unprintable(re.sub(r'["\\]', r"\\\g<0>", text)) + '"'


def suggest(name: str, valid_names: Collection[str]) -> str:
    """Return a sentence with the nearest valid name or, if none is near, with all of them."""
    by_lower_case = {valid.lower(): valid for valid in valid_names}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"The choices are: {', '.join(valid_names)[:2000]}."
