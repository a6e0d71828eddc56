"""Reading a study's schema, and the flags beside it."""

from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.data.study.declared import DeclaredColumn
from fedbeat.data.study.schema_file import read_schema

STUDY = """\
classes: [No, 007]
columns:
  Outcome: {role: label, gaps: -9}
  age: {unit: years, range: [20, 90]}
  visit: {format: day_first, range: [1970-01-11, 1971-01-01]}
  start: {type: time, range: [06:30, "18:00"]}
  ward: {categories: [on, 1e3, 2024-01-01, 2.0]}
  dose:
  note: {role: ignore}
"""


def write(text):
    Path("study.yaml").write_text(text)
    return "study.yaml"


def test_words_stay_as_they_are_written_and_keys_imply_types():
    schema = read_schema(write(STUDY))
    assert schema.classes == ("No", "007")
    assert schema.columns == {
        "outcome": DeclaredColumn("label", gaps=("-9",)),
        "age": DeclaredColumn(type="number", unit="years", range=(20, 90)),
        "visit": DeclaredColumn(type="date", format="day_first", range=(10, 365)),
        "start": DeclaredColumn(type="time", range=(6.5, 18)),
        "ward": DeclaredColumn(type="category", categories=("on", "1e3", "2024-01-01", "2")),
        "dose": DeclaredColumn(),
        "note": DeclaredColumn("ignore"),
    }
    assert read_schema(schema.as_written()) == schema


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("columns:", "colums:", "line 2: .*Did you mean 'columns'"),
        ("unit:", "units:", "line 4: .*Did you mean 'unit'"),
        ("role: label", "role: lable", "line 3: .*Did you mean 'label'"),
        ("type: time", "type: clock", "line 6: .*number, category, yes/no, date, time"),
        ("day_first", "dayfirst", "line 5: .*Did you mean 'day_first'"),
        ("[20, 90]", "[90, 20]", "line 4: A range goes from the least"),
        ("[20, 90]", "[20, old]", "line 4: .*needs a number"),
        ("[20, 90]", "20-90", "line 4: A range is the least and the greatest"),
        ("1971-01-01", "1/1/71", "line 5: .*as 2024-12-31"),
        ("{unit:", "{type: date, unit:", "line 4: .*type date has no `unit`"),
        ("role: ignore", "role: label", "line 9: .*'outcome' has it"),
        ("role: ignore", "role: image", "line 2: Beside images"),
        ("dose:", "AGE:", "line 8: 'AGE' is given twice"),
        ("[No, 007]", "[No]", "line 1: .*two classes"),
        ("2.0]", "2.0, 2]", "line 7: .*lists '2' twice"),
        ("years", "%", "line 4: this is not valid YAML"),
        (STUDY, "", "line 1: A schema needs"),
        (STUDY, "columns: {y: {role: label}}", "line 1: No column is a feature"),
    ],
)
def test_a_bad_schema_gets_its_file_its_line_and_the_nearest_name(old, new, message):
    with pytest.raises(fb.UserError, match=f"study.yaml, {message}"):
        fb.FederatedData("unread.csv", schema=write(STUDY.replace(old, new)))


@pytest.mark.parametrize(
    ("option", "repeating", "contradicting"),
    [
        ("classes", ["007", "No"], ["No", "Yes"]),
        ("label_column", "OUTCOME", "note"),
        ("id_column", "note", "age"),
        ("features", ["dose", "age", "visit", "start", "ward"], ["age"]),
        ("ignore", ["note"], ["dose"]),
        ("categorical", ["dose"], ["age"]),
        ("date_order", "day_first", "month_first"),
    ],
)
def test_a_flag_may_repeat_the_schema_but_not_contradict_it(option, repeating, contradicting):
    data = fb.FederatedData("unread.csv", schema=write(STUDY), **{option: repeating})
    assert (data.classes, data.label_column) == (["No", "007"], "outcome")
    with pytest.raises(fb.UserError, match=f"contradict the schema:\n  --data.{option} "):
        fb.FederatedData("unread.csv", schema="study.yaml", **{option: contradicting})
