"""Columns are what a person sees in them."""

import csv
import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout


def column_of(cells, separator=",", **layout):
    with Path("d.csv").open("w", newline="") as file:
        rows = [("label", "x", "other"), *(("a", cell, 1) for cell in cells)]
        csv.writer(file, delimiter=separator).writerows(rows)
    return read("d.csv", layout=Layout(**layout)).x.column("x")


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


NUMBERS = {
    "plain": "{:.2f}".format,
    "thousands": "{:,.2f}".format,
    "exponent": "{:.10E}".format,
    "german": german,
    "swiss": lambda v: f"CHF {v:,.2f}".replace(",", "'"),
    "euros": lambda v: f"{german(v)}\u00a0€",
    "dollars": lambda v: f"{'-' * (v < 0)}${abs(v):,.2f}",
    "accounts": lambda v: f"(£{-v:,.2f})" if v < 0 else f"£{v:,.2f}",
    "brackets": lambda v: f"({-v:.2f})" if v < 0 else f"{v:.2f}",
    "sign behind": lambda v: f"{abs(v):.2f}" + "-" * (v < 0),
    "per cent": "{:.2f}%".format,
    "unit": "{:.2f} mg/dL".format,
}


@pytest.mark.parametrize("spelling", NUMBERS)
@pytest.mark.parametrize("separator", ",;\t")
def test_numbers_read_back_the_same_in_every_spelling(spelling, separator):
    random = np.random.default_rng(len(spelling))
    values = (random.normal(size=40) * 10.0 ** random.integers(0, 7, 40)).round(2)
    gaps = random.choice(["", "NA", "n/a", "?"], 3).tolist()
    read_back = column_of([*map(NUMBERS[spelling], values.tolist()), *gaps], separator)[1]
    np.testing.assert_allclose(read_back, [*values, *[np.nan] * 3])


DATES = [
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%y"),
    *("%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y"),
    *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.000+00:00", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M"),
    "%a %b %d %H:%M:%S +0000 %Y",
]


@pytest.mark.parametrize("spelling", DATES)
def test_dates_read_back_the_same_in_every_spelling(spelling):
    minutes = np.random.default_rng(len(spelling)).integers(30_000_000, size=40)
    minutes -= minutes % 1440 * ("%M" not in spelling)
    moments = [datetime(1970, 1, 1) + timedelta(minutes=minute) for minute in minutes.tolist()]
    column, values = column_of([moment.strftime(spelling) for moment in moments])
    assert column.type == "date"
    np.testing.assert_allclose(values, minutes / 1440, rtol=0, atol=1e-6)


def test_day_or_month_first_is_asked_for_and_then_remembered():
    with pytest.raises(fb.UserError, match=r"'03/01/1970' .* line 3 .*--data\.date_order"):
        column_of(["01/01/1970", "03/01/1970"])
    column, values = column_of(["01/01/1970", "03/01/1970"], date_order="month_first")
    assert values.tolist() == [0, 59]
    assert column_of(["02/01/1970"], expected=[column])[1].tolist() == [31]


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["TRUE", "no", "Yes", " false", "1", ""], "yes/no", [1, 0, 1, 0, 1, np.nan]),
        (["Y", "N"], "yes/no", [1, 0]),
        (["F", "F"], "category", [0, 0]),
        (["8:30", "12:15 AM", "1:45:00 pm"], "time", [8.5, 0.25, 13.75]),
        (["1970-01-02T01:30:00+01:30", "1969-12-31T23:30-00:30"], "date", [1, 0]),
        (["Feb-1970", "Jan-71"], "date", [31, 365]),
        (["02/1970", "01/1971"], "date", [31, 365]),
        (["1 day", "3 days"], "amount", [1, 3]),
        (["10115", "01067", "10115"], "category", [1, 0, 1]),
        (["A11", "A12"], "category", [0, 1]),
        (["12a", "12b", "14a"], "category", [0, 1, 2]),
    ],
)
def test_a_column_gets_its_type(cells, kind, expected):
    column, values = column_of(cells)
    assert column.type == kind
    np.testing.assert_allclose(values, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        ([f"{n} kg" for n in range(20)] + ["3 lb"], "3 lb"),
        ([f"2023-02-{n}" for n in range(10, 31)], "2023-02-29"),
    ],
)
def test_another_unit_and_a_day_that_does_not_exist_are_named(cells, odd):
    with pytest.raises(fb.UserError, match=f"line 2. of d.csv has '{odd}'"):
        column_of(cells)


def test_one_code_among_many_numbers_makes_categories():
    assert column_of([*[10115, 80331] * 3000, "01067"])[0].width == 3


def test_lists_and_objects_are_spread_out_in_every_format():
    rows = [
        {"label": "a", "vitals": {"pulse": 60, "fever": True}, "v": [1.5, 2], "tags": ["x", "y"]},
        {"label": "b", "vitals": None, "v": [3.0, 4], "tags": ["z"]},
    ]
    Path("d.json").write_text(json.dumps(rows, indent=1))
    Path("d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet("d.parquet")
    for source in map(read, ("d.json", "d.jsonl", "d.parquet")):
        assert sorted(source.shown(0).split(", ")) == [
            *("v[0]: 1.5", "v[1]: 2", "vitals.fever: yes", "vitals.pulse: 60")
        ]
        assert "'tags' holds" in source.notices[-1]
    assert read("d.json", layout=Layout(ignore=["vitals"])).shown(1) == "v[0]: 3, v[1]: 4"


def test_excel_gives_what_it_shows_from_the_sheet_that_holds_the_data():
    book = openpyxl.Workbook()
    for row in [("Variable", "Meaning"), ("rate", "a share"), ("label", "left us"), ("x", "y")]:
        book.active.append(row)
    page = book.create_sheet("Data")
    page.append(["label", "rate", "code", "day"])
    page.append(["a", 0.125, 1067, datetime(2024, 3, 4)])
    page["B2"].number_format, page["C2"].number_format = "0.0%", "00000"
    book.save("d.xlsx")
    assert read("d.xlsx").shown(0) == "rate: 12.5 %, code: 01067, day: 2024-03-04"
    book.copy_worksheet(page)["A2"] = "b"
    book.save("d.xlsx")
    with pytest.raises(fb.UserError, match=r"--data\.sheet"):
        read("d.xlsx")
    assert read("d.xlsx", layout=Layout(sheet="data copy")).classes == ("b",)


def test_every_column_is_used_or_named(cli):
    random, count = np.random.default_rng(0), 60
    words = [" ".join(random.choice(list("abcdefgh"), 5)) for _ in range(count)]
    columns = {f"x{n}": random.normal(size=count) for n in range(12)}
    columns |= {"amount_paid": random.permutation(9999)[:count], "review": words, "user": 1.5}
    pd.DataFrame({**columns, "PatientID": np.arange(count) // 3, "label": ["a", "b"] * 30}).to_csv(
        "d.csv", index=False
    )
    status, output, error = cli("inspect d.csv --data.clients 1")
    assert status == 0 and "number (13)" in output
    assert all(name.lower() in output for name in (*columns, "patientid", "label"))
    for advice in ("--data.text_column review", "'patientid' identifies a person", "'user'"):
        assert advice in error
    flags = "--data.text_column review --data.group_column patientid --data.clients 1"
    assert "texts and columns of the types number (13)" in cli("inspect d.csv", flags)[1]
    assert "number (2)" in cli("inspect d.csv --data.clients 1 --data.features [user,x1]")[1]


@pytest.mark.parametrize("name", ["d.txt", "d.data", "d.tsv"])
def test_a_table_without_a_header_says_so_and_its_flags_work(cli, name):
    Path(name).write_text("bad\tslow, rude\ngood\tcalm\nbad\tloud, late, cold\n")
    assert "--data.header false" in cli("inspect", name)[2]
    flags = "--data.header false --data.label_column 1 --data.text_column 2 --data.clients 1"
    assert "bad (2), good (1)" in cli("inspect", name, flags)[1]


def test_lines_are_right_after_empty_rows_and_cells_that_span_lines():
    Path("d.csv").write_text('Title\nlabel,text\n\na,"x\ny"\n,\nb,z\n')
    assert [read("d.csv").where(row) for row in (0, 1)] == ["line 5 of d.csv", "line 7 of d.csv"]


def test_a_faulty_column_beside_a_text_is_named_and_stops_nothing():
    Path("d.csv").write_text("label,text,day,size\na,fine,03/04/2024,5\n")
    source = read("d.csv")
    assert source.shown(0) == "size: 5; fine" and "--data.date_order" in source.notices[0]


def test_json_documents_spaces_and_odd_columns():
    frame = pd.DataFrame({"x": [0.5, 2.0], "split": ["train", "test"], "label": ["a", "b"]})
    frame.to_json("columns.json")
    frame.to_json("under-a-key.json", orient="table", index=False, indent=1)
    frame.to_json("lines.json", orient="records", lines=True)
    Path("spaced.data").write_text(frame.to_string(index=False))
    frame.assign(blob=b"ab").to_parquet("bytes.parquet")
    for source in map(read, sorted(Path().iterdir())):
        assert [source.shown(0), source.shown(1), *source.classes] == ["x: 0.5", "x: 2", "a", "b"]
        assert "'split' names parts" in source.notices[0]
