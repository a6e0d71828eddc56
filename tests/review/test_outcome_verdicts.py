"""Verdicts on numbers, times to an event and tags."""

import pytest

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.data.verdicts.lines import Line
from fedbeat.data.verdicts.notation import NumberNotation, SurvivalNotation, TagNotation
from fedbeat.errors import UserError
from tests.own import write_rows

NUMBERS, TIMES, TAGS = NumberNotation(), SurvivalNotation(), TagNotation(["a", "b", "c"])


def read(notation, cell, current="", **cells):
    return notation.read(Line("line 7", {"corrected": cell, **cells}), "corrected", current)


@pytest.mark.parametrize(
    ("notation", "cell", "current", "outcome"),
    [
        (NUMBERS, " 24,5", "1", "24.5"),
        (NUMBERS, "−1 250,0", "1", "-1250"),
        (NUMBERS, "1,234,567.5", "1", "1234567.5"),
        (NUMBERS, "1.234.567", "1", "1234567"),
        (NUMBERS, "1.234", "1", "1.234"),
        (NUMBERS, "2E+3", "1", "2000"),
        (NUMBERS, "0.333333333", "0.3333333333333333", "0.3333333333333333"),
        (NUMBERS, "123456.79", "123456.78", "123456.79"),
        (NUMBERS, "Keep", "7.5", "7.5"),
        (NUMBERS, "Drop", "7.5", "drop"),
        (NumberNotation(decimal=","), "1,234", "1", "1.234"),
        (NumberNotation(decimal="."), "1,234", "1", "1234"),
        (TIMES, "25,5", "255+", "25.5+"),
        (TIMES, "25", "255", "25"),
        (TIMES, "25+", "255", "25+"),
        (TIMES, "25, Event", "255+", "25"),
        (TIMES, "censored", "255", "255+"),
        (TAGS, "c | a|a", "|", "a|c"),
        (TAGS, "None", "a|b", "|"),
        (TagNotation(["none", "keep"]), "none", "keep", "none"),
    ],
)
def test_a_verdict_is_read_as_people_type_it(notation, cell, current, outcome):
    assert read(notation, cell, current) == outcome
    assert read(notation, notation.write(outcome), current) == outcome


@pytest.mark.parametrize(
    ("notation", "cell", "cause"),
    [
        (NUMBERS, "12 kg", "is no number"),
        (NUMBERS, "nan", "is no number"),
        (NUMBERS, "1e999", "is too large"),
        (NUMBERS, "1,234", "may be 1.234 or 1234"),
        (TIMES, "-3 event", "is a negative time"),
        (TIMES, "3 dead", "is no number"),
        (TAGS, "a,b", "has the unknown tag 'a,b'. The tags are a, b, c"),
    ],
)
def test_a_bad_verdict_is_refused_with_its_line(notation, cell, cause):
    with pytest.raises(UserError, match=f"'{cell}' in line 7 {cause}"):
        read(notation, cell, "1")


def test_a_file_with_decimal_commas_shows_what_a_comma_means():
    assert read(NUMBERS, "1,234", score="0,93") == "1.234"


def test_a_point_may_stand_between_thousands_in_a_file_with_decimal_commas():
    with pytest.raises(UserError, match="may be 1,234 or 1234"):
        read(NUMBERS, "1.234", "12340", score="0,93")
    assert read(NUMBERS, "1.234", "1.234", score="0,93") == "1.234"


@pytest.mark.parametrize(
    ("target", "cells", "verdict", "before", "after"),
    [
        ("number", lambda n: {"label": n + 0.5}, "0,05", "0.5", "0.05"),
        ("survival", lambda n: {"time": n + 1, "event": n % 2}, "99", "1+", "99+"),
        ("labels", lambda n: {"label": "ab"[n % 2]}, "b|a", "a", "a|b"),
    ],
)
def test_a_verdict_may_be_an_outcome_that_no_row_had(target, cells, verdict, before, after):
    write_rows("d.csv", [{"dose": n * 7 % 31 + 0.25, **cells(n)} for n in range(24)])
    verdicts = [verdict, "keep", "drop"]
    write_rows("c.csv", [{"row": row, "corrected": cell} for row, cell in enumerate(verdicts)])
    population = load(fb.FederatedData("d.csv", target=target, clients=2, corrections="c.csv"), 0)
    checks, outcomes = population.checks, population.source.classes
    assert (outcomes[checks.given[0]], outcomes[checks.labels[0]]) == (before, after)
    assert checks.labels[1] == checks.given[1] and population.dropped == [2]
    assert checks.is_checked.nonzero()[:, 0].tolist() == [0, 1, 2]
