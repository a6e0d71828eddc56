"""How an outcome is written in a review: a class, a number, a time with its event, or tags."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fedbeat.data.readers.outcomes.numbers import format_numbers
from fedbeat.data.readers.outcomes.tags import join_tags, split_tags
from fedbeat.data.source import Source
from fedbeat.data.verdicts.lines import DROP, Line
from fedbeat.errors import UserError
from fedbeat.listing import format_list
from fedbeat.targets.labels import SEPARATOR
from fedbeat.targets.survival import CENSORED

KEEP, NO_TAGS = "keep", "none"
MAX_NUMBER = 1e30  # Labels are float32.
EXCEL_WIDTH = 11  # Excel rounds a longer number when it saves a CSV file.
# A number whose one mark may be the decimal mark, or may stand between thousands.
_GROUPED = r"[+-]?[1-9]\d?\d?[{}]\d\d\d"
_TIME = re.compile(r"(?P<time>.*?)[ ,;]*(?P<status>\+|censored|event)?", re.DOTALL)


@dataclass(frozen=True)
class Notation:
    """The notation of classes, which the other kinds of outcome override.

    Args:
        names: The classes or the tags. Such a name is never taken for a word like DROP.
        decimal: The decimal mark, if an option names it.
    """

    names: Collection[str] = ()
    decimal: str | None = None

    advice = "each row's true class"

    @staticmethod
    def of(source: Source, run_names: Sequence[str] = (), decimal: str | None = None) -> "Notation":
        """Return a source's notation. It knows a run's tags too, since a site may lack some."""
        names = (*source.tags, *run_names) if source.target == "labels" else source.class_names
        return NOTATIONS[source.target](dict.fromkeys(names), decimal)

    def read(self, line: Line, column: str, current: str = "") -> str:
        """Return the outcome in a cell, or DROP. `current` is the row's, where that is known."""
        if name := line.find(column, self.names) or line.find(column, {DROP}):
            return name
        raise UserError(
            f"'{line[column]}' in {line.where} is neither a class nor '{DROP}'. The classes "
            f"are {format_list(self.names)}."
        )

    def find(self, line: Line, column: str, current: str = "") -> str | None:
        """Return what `read` does, or None if the cell holds no outcome."""
        try:
            return self.read(line, column, current) if line[column] else None
        except UserError:
            return None

    def write(self, outcome: str) -> str:
        """Return an outcome as a reviewer sees it, and as `read` takes it for any row."""
        return outcome


class _ParsedNotation(Notation):
    """A notation in which a verdict may be an outcome that no row has."""

    def read(self, line: Line, column: str, current: str = "") -> str:
        word = "" if line[column] in self.names else line[column].lower()
        if word == DROP or (word == KEEP and current):
            return DROP if word == DROP else current
        try:
            return self._parse(line, column, current)
        except ValueError as error:
            raise UserError(
                f"'{line[column]}' in {line.where} {error}. Write {self.advice}, or '{KEEP}' or "
                f"'{DROP}'."
            ) from None

    def _parse(self, line: Line, column: str, current: str) -> str:
        """Return the outcome in a cell, or raise a ValueError with the rest of a sentence."""
        raise NotImplementedError


class NumberNotation(_ParsedNotation):
    """A number, with either decimal mark."""

    advice = "each row's true number"

    def _parse(self, line: Line, column: str, current: str) -> str:
        return self._parse_number(line[column], line, current)

    def _parse_number(self, text: str, line: Line, current: str) -> str:
        text = re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", text).replace("−", "-")
        was_saved_with_commas = "," in line["score"]
        if was_saved_with_commas and text != current and re.fullmatch(_GROUPED.format("."), text):
            raise _ambiguity(text.replace(".", ","), text.replace(".", ""))
        has_decimal_comma = self.decimal == "," or was_saved_with_commas
        is_ambiguous = re.fullmatch(_GROUPED.format(","), text) and not has_decimal_comma
        if is_ambiguous and self.decimal is None:
            raise _ambiguity(text.replace(",", "."), text.replace(",", ""))
        if is_ambiguous or re.fullmatch(r"[+-]?\d{1,3}(,\d{3})+(,\d{3}|\.\d*)", text):
            text = text.replace(",", "")
        elif re.fullmatch(r"[+-]?\d{1,3}(\.\d{3})+(\.\d{3}|,\d*)", text):
            text = text.replace(".", "")
        if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
            raise ValueError("is no number")
        if abs(value := float(text.replace(",", "."))) > MAX_NUMBER:
            raise ValueError("is too large")
        tolerance = 1e-5 if len(current) > EXCEL_WIDTH else 0
        if current and math.isclose(value, float(current), rel_tol=tolerance):
            return current
        return format_numbers(np.array([value]))[0]


def _ambiguity(fraction: str, whole: str) -> ValueError:
    return ValueError(f"may be {fraction} or {whole}, so use one of those spellings")


class SurvivalNotation(NumberNotation):
    """`245 event`, or `245 censored`, which `245+` means too. A time alone keeps the row's word."""

    advice = "each row's true time, as in '245 event' or '245 censored'"

    def _parse(self, line: Line, column: str, current: str) -> str:
        parts = _TIME.fullmatch(line[column].lower())
        assert parts is not None
        status, current_time = parts["status"], current.removesuffix(CENSORED)
        time = self._parse_number(parts["time"] or current_time, line, current_time)
        if time.startswith("-"):
            raise ValueError("is a negative time")
        is_censored = status != "event" if status else current.endswith(CENSORED)
        return time + CENSORED * is_censored

    def write(self, outcome: str) -> str:
        if outcome in (DROP, ""):
            return outcome
        time = outcome.removesuffix(CENSORED)
        return f"{time} {'event' if time == outcome else 'censored'}"


class TagNotation(_ParsedNotation):
    """Tags as `a|b`, in any order, or `none`."""

    advice = f"all of each row's true tags, as in 'a{SEPARATOR}b' or '{NO_TAGS}'"

    def _parse(self, line: Line, column: str, current: str) -> str:
        raw_cell = line.cells[column].strip()  # A tag may start with an apostrophe.
        cell = raw_cell if raw_cell.split(SEPARATOR)[0] in self.names else line[column]
        if cell.lower() == NO_TAGS and cell not in self.names:
            return SEPARATOR
        tags = [cell] if cell in self.names else split_tags(cell)
        if unknown := [tag for tag in tags if tag not in self.names]:
            known = format_list(self.names)
            raise ValueError(f"has the unknown tag '{unknown[0]}'. The tags are {known}")
        return join_tags(tags)

    def write(self, outcome: str) -> str:
        return NO_TAGS if outcome == SEPARATOR and NO_TAGS not in self.names else outcome


NOTATIONS: dict[str, type[Notation]] = {
    "classes": Notation,
    "number": NumberNotation,
    "survival": SurvivalNotation,
    "labels": TagNotation,
}
