"""Files of Stata, SPSS and SAS."""

import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyreadstat
import pytest

import fedbeat as fb
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout

FRAME = pd.DataFrame(
    {
        "ID": [7e11, 7e11 + 5, 7e11 + 9],
        "AGE": [61.5, 999, 40],
        "SEX": [1, 2, 2],
        "SEEN": [date(2024, 3, 4), date(1959, 1, 2), None],
        "LABEL": [0, 1, 1],
    }
)
LABELS = {"SEX": {1: "male", 2: "female"}, "LABEL": {0: "well", 1: "ill"}}


def rows(source):
    return [(source.classes[y], source.shown(row)) for row, y in enumerate(source.y) if y >= 0]


@pytest.mark.parametrize("suffix", ["dta", "sav", "zsav"])
def test_value_labels_name_categories_and_classes_and_mark_gaps(suffix):
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    options = {"compress": True} if suffix == "zsav" else {}
    labels = {**LABELS, "AGE": {999: "Don't know"}}
    write(FRAME.astype({"AGE": int}), f"d.{suffix}", variable_value_labels=labels, **options)
    source = read(f"d.{suffix}")
    assert rows(source) == [
        ("well", "age: 61, sex: male, seen: 2024-03-04"),
        ("ill", "sex: female, seen: 1959-01-02"),
        ("ill", "age: 40, sex: female"),
    ]
    assert source.keys_of(1, ()) == {"id": "700000000005"}


@pytest.mark.parametrize(("suffix", "writer"), [("por", "write_por"), ("xpt", "write_xport")])
def test_files_for_transport_are_read(suffix, writer):
    getattr(pyreadstat, writer)(FRAME, f"d.{suffix}")
    assert rows(read(f"d.{suffix}"))[0] == ("0", "age: 61.5, sex: 1, seen: 2024-03-04")


def test_declared_missing_codes_are_gaps():
    frame = pd.DataFrame({"age": [61, -9, 40], "dose": [1, 2, 98], "label": [0, 1, 9]})
    ranges = {"age": [-9], "dose": [{"lo": 90, "hi": 99}], "label": [9]}
    pyreadstat.write_sav(frame, "d.sav", missing_ranges=ranges)
    frame = frame.assign(age=[61, "a", 40], label=[0, 1, "b"])
    pyreadstat.write_dta(frame, "d.dta", missing_user_values={"age": ["a"], "label": ["b"]})
    for name in ("d.sav", "d.dta"):
        assert rows(read(name)) == [("0", "age: 61, dose: 1"), ("1", "dose: 2")]


def test_a_scale_with_named_ends_stays_a_number_in_new_rows():
    frame = pd.DataFrame({"pain": [1, 2, 3, 4, 5], "label": [0, 1, 0, 1, 0]})
    labels = {"pain": {1: "mild", 5: "worst"}}
    pyreadstat.write_sav(frame, "d.sav", variable_value_labels=labels)
    pyreadstat.write_sav(frame[4:], "new.sav", variable_value_labels=labels)
    layout = Layout().expecting(read("d.sav").x.columns, is_text=False)
    assert read("new.sav", layout=layout).shown(0) == "pain: 5"


def test_a_catalog_beside_a_sas_file_gives_its_value_labels(monkeypatch):
    Path("study").mkdir()
    pyreadstat.write_xport(
        FRAME[["SEX", "LABEL"]], "study/d.xpt", variable_format={"SEX": "SEXF6."}
    )
    Path("study/formats.sas7bcat").touch()  # Only SAS can write one.
    catalog = SimpleNamespace(value_labels={"SEXF": LABELS["SEX"]})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalog))
    source = read("study")
    assert (source.shown(0), source.notices) == ("sex: male", ())


def test_a_damaged_file_and_a_missing_package_are_named(monkeypatch):
    Path("d.sas7bdat").write_bytes(b"no table")
    with pytest.raises(fb.UserError, match=r"Cannot read d\.sas7bdat"):
        read("d.sas7bdat")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(fb.UserError, match="needs pyreadstat: pip install"):
        read("d.sas7bdat")
