"""The cohort's columns in counts of ten or more and rounded quartiles, which may be passed on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedbeat.data.description.quantiles import Histogram
from fedbeat.data.description.small_counts import MIN_COUNT, Ask, is_small
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.source import natural_order

MAX_COLUMNS, MAX_LEVELS = 60, 8
# So few whole numbers are codes. Below `GREATEST_CODE`, bins tell whole numbers from fractions.
MAX_CODES, GREATEST_CODE = 8, 32
REST, KNOWN, GAPS = "other or missing", "known", "missing"
# The names of features are in lower case, so none is one of these.
OUTCOME, EVENT, TIME = "Outcome", "Event", "Time to event or censoring"


@dataclass(frozen=True)
class Variable:
    """One column of some rows. A group of rows counts once in each level that it has.

    Args:
        counts: By level. The last level holds every row that has none of the others.
        quartiles: For a number, the three quartiles as text, or what of them may be shown.
    """

    name: str
    counts: Mapping[str, int]
    quartiles: Sequence[str] | None = None


def pool_small(counts: Mapping[str, int], rest: int, limit: int = MAX_LEVELS) -> dict[str, int]:
    """Return the commonest levels and then the rest, which takes in a level if it is small."""
    common = [name for name in counts if counts[name] >= MIN_COUNT]
    kept = sorted(common, key=lambda name: (-counts[name], name))[:limit]
    rest += sum(counts.values()) - sum(counts[name] for name in kept)
    rest_name = REST
    if is_small(rest) and kept:
        rest, rest_name = rest + counts[kept[-1]], f"{kept.pop()}, {REST}"
    return {name: counts[name] for name in sorted(kept, key=natural_order)} | {rest_name: rest}


def count_of_level(pooled: Mapping[str, int], level: str) -> int:
    """Return a level's count in the result of `pool_small`, or 0 if that does not name the level.

    A level that was merged with a small rest counts the rest's few rows too.
    """
    return pooled.get(level) or pooled.get(f"{level}, {REST}", 0)


def count_gaps(known: int, gaps: int) -> dict[str, int]:
    """Return the levels of a number. If either is small, there is only one."""
    return {REST: known + gaps} if is_small(known) or is_small(gaps) else {KNOWN: known, GAPS: gaps}


def are_codes(distinct: np.ndarray) -> bool:
    """Return whether a column's distinct numbers are better counted than measured."""
    is_code = (distinct % 1 == 0) & (np.abs(distinct) < GREATEST_CODE)
    return 0 < len(distinct) <= MAX_CODES and bool(is_code.all())


def round_quartiles(column: Column, values: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """Return the quartiles of values with these counts, rounded to a tenth of the IQR or finer."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], weights=counts, method="inverted_cdf")
    if (width := quartiles[2] - quartiles[0]) == 0:  # Half of all rows have this value.
        return quartiles
    digits = 1 - math.floor(math.log10(width))
    return quartiles.round(min(digits, 0) if column.type == "date" else digits) + 0.0


def format_quartiles(
    column: Column, values: np.ndarray, holders: int, counts: np.ndarray | None = None
) -> list[str]:
    """Return those quartiles that have ten of the rows or groups on either side."""
    if holders < 2 * MIN_COUNT:
        return []
    texts = list(map(column.format_value, round_quartiles(column, values, counts)))
    return texts if holders >= 4 * MIN_COUNT else texts[1:2]


class CohortRecorder:
    """Passes the description's questions on, and summarises the cohort from their answers."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._answers: dict[str, Mapping[str, Any]] = {}
        self._outcomes = Histogram.of({})
        self._histograms: dict[str, list[Histogram]] = {}  # By column, each finer than the last.

    def __call__(self, question: Mapping[str, Any]) -> Mapping[str, Any]:
        answer = self._answers[question["task"]] = self._ask(question)
        for name, origin in question.get("origins", {}).items():
            self._histograms.setdefault(name, []).append(Histogram.of(answer[name], origin))
        if question["task"] == "count_outcomes" and "sizes" not in answer:
            self._outcomes = Histogram.of(answer["values"], question["origin"])
        return answer

    def variables(self, columns: Sequence[Column], unit: str | None) -> list[Variable]:
        """Return a number's or a time's outcome, and then the columns, over all training rows."""
        return [*self._outcome(unit), *map(self._variable, columns[:MAX_COLUMNS])]

    def _outcome(self, unit: str | None) -> list[Variable]:
        answer = self._answers.get("count_outcomes")
        if answer is None:
            return []
        if "sizes" not in answer:
            return [_measure(Column(OUTCOME, detail=unit), self._outcomes)]
        if answer["sizes"]["rows"] != answer["sizes"]["groups"]:  # Times are counted by row.
            return []
        events, censored = answer["events"], answer.get("censored", {})
        counts = {"yes": sum(events.values()), "no": sum(censored.values())}
        times, sizes = np.array([*events.items(), *censored.items()], float).T
        return [
            Variable(EVENT, pool_small(counts, 0)),
            _measure(Column(TIME, detail=unit), Histogram(times, sizes, 0.0, 0)),
        ]

    def _variable(self, column: Column) -> Variable:
        name = column.name
        if column.categories is not None:
            counts = self._answers["name_categories"][name]
            return Variable(name, pool_small(counts, self._answers["count_unlisted"][name]))
        first, finest = self._histograms[name][0], self._histograms[name][-1]
        if not are_codes(first.edges):
            return _measure(column, finest)
        counts = dict(
            zip(map(column.format_value, first.edges), first.counts.tolist(), strict=True)
        )
        return Variable(name, pool_small(counts, first.gaps))


def _measure(column: Column, histogram: Histogram) -> Variable:
    known, values = int(histogram.counts.sum()), histogram.origin + histogram.edges
    quartiles = format_quartiles(column, values, known, histogram.counts)
    return Variable(column.name, count_gaps(known, histogram.gaps), quartiles)
