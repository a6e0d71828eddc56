"""Headers of several rows, merged cells, and rows that do not fit their header."""

from pathlib import Path

import pytest
from openpyxl import Workbook

import fedbeat as fb
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.formats import read_sheet

ROWS = [f"{60 + n},{70.5 - n},{'ab'[n % 2]}" for n in range(8)]


def write(lines, name="d.csv", merged=()):
    if name.endswith(".xlsx"):
        book = Workbook()
        for line in lines:
            book.active.append([cell or None for cell in line.split(",")])
        for cells in merged:
            book.active.merge_cells(cells)
        book.save(name)
    else:
        Path(name).write_text("\n".join(lines) + "\n")
    return Path(name)


def columns(path, **layout):
    sheet = read_sheet(path, Layout(**layout))
    return {name: sheet.strings(name).to_pylist() for name in sheet.columns}


@pytest.mark.parametrize("name", ["d.csv", "d.xlsx"])
@pytest.mark.parametrize(
    ("header", "names"),
    [
        (["Before,,label", "pulse,weight,"], ["before.pulse", "before.weight"]),
        (["Before,Before,label", "pulse,weight,label"], ["before.pulse", "before.weight"]),
        (["Income,,label", "2019,2020,"], ["income.2019", "income.2020"]),
        (["Before,After,", "pulse,pulse,label"], ["before.pulse", "after.pulse"]),
        (["pulse,weight,label", "1/min,kg,"], ["pulse", "weight"]),
        (["pulse,weight,label", ",stone,"], ["pulse", "weight"]),
        (["A study", "pulse,weight,label", "-,[kg],-"], ["pulse", "weight"]),
        (["q1,q2,label", "Response,Response,Response"], ["q1", "q2"]),
        (["q1,q2,label", "Pulse?,Weight?,Ill?", ",".join(['{"ImportId":"Q"}'] * 3)], ["q1", "q2"]),
    ],
)
def test_a_header_may_take_several_rows(header, names, name):
    table = columns(write([*header, *ROWS], name))
    assert list(table) == [*names, "label"]
    assert table[names[0]] == [str(60 + n) for n in range(8)]


def test_a_surveys_options_are_columns_and_its_second_row_is_reported():
    header = ["smokes,Drinks,,label", "Response,Tea,Milk,Response"]
    source = read(write([*header, *["Yes,Tea,,No", "No,Tea,Milk,Yes", "No,,,Yes"] * 2]))
    assert [column.name for column in source.x.columns] == ["smokes", "drinks.tea", "drinks.milk"]
    assert (len(source), source.classes) == (6, ("No", "Yes"))
    assert "further row, which is no sample: response, tea, milk" in source.notices[0]


@pytest.mark.parametrize(
    "first",
    [
        *("low,high,a", "pending,pending,c", "61,kg,", ",,c", "NA,n/a,"),
        *("unknown,refused,c", "#DIV/0!,#VALUE!,c", "≤40,≥200,c", "#REF!,,"),
    ],
)
def test_an_odd_first_sample_is_no_header(first):
    assert len(columns(write(["pulse,weight,label", first, *ROWS]))["label"]) == 9


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (["Income,", "2019,2020"], ["income.2019", "income.2020"]),
        (["Before,", "pulse,weight"], ["before.pulse", "before.weight"]),
        (["pulse,weight", "1/min,kg"], ["pulse", "weight"]),
    ],
)
def test_one_new_row_may_have_the_header_of_training(header, names):
    table = columns(write([*header, "60,70"]), expected=[*map(Column, names)], is_new_input=True)
    assert table == {names[0]: ["60"], names[1]: ["70"]}


def test_no_new_row_is_taken_for_a_header():
    expected = [Column("stage", ["1", "IIa"]), Column("size", ["2", "L"])]
    path = write(["stage,size", "IIa,L", *["1,2"] * 4])
    assert columns(path, expected=expected, is_new_input=True)["stage"] == ["IIa", *"1111"]
    path = write(["count,count,label", *(f"{n},7," for n in range(5))])
    assert columns(path, is_new_input=True)["count"] == list("01234")


def test_a_merged_cell_fills_its_rows_unless_a_stored_run_did_without():
    lines = ["client,dose,label", "north,1,a", ",2,b", ",,", "south,,a", ",4,", ",5,b"]
    path = write(lines, "d.xlsx", merged=["A2:A4", "A5:A6", "C5:C6"])
    assert columns(path) == {
        "client": ["north", "north", "south", "south", ""],
        "dose": ["1", "2", "", "4", "5"],
        "label": ["a", "b", "a", "a", "b"],
    }
    assert columns(path, is_plain_grid=True)["client"] == ["north", "", "south", "", ""]


def test_last_columns_that_every_row_lacks_are_empty():
    table = columns(write(["pulse,weight,label,approve,reject", *ROWS]))
    assert (table["label"][:2], table["reject"]) == (["a", "b"], [""] * 8)
    with pytest.raises(fb.UserError, match=r"Line 10 .* 2 cells under 3"):
        columns(write(["pulse,weight,label", *ROWS, "1,2"]))


def test_new_rows_may_lack_only_columns_that_were_empty_in_training():
    path, dose = write(["pulse,dose,note", "60,1", "61,2"]), Column("dose", span=[1, 2])
    assert columns(path, expected=[dose, Column("note")])["dose"] == ["1", "2"]
    with pytest.raises(fb.UserError, match="2 cells under 3"):
        columns(path, expected=[dose, Column("note", ["a", "b"])])


@pytest.mark.parametrize(
    "rows", [["1;a;", "2;b;ask again", "3;a;"], ["1,5;a;x", "2,5;b;y", "3;a;z"]]
)
def test_a_last_column_without_a_name_does_not_shift_the_others(rows):
    with pytest.raises(fb.UserError, match="3 cells under 2 columns"):
        columns(write(["dose;label", *rows]))


@pytest.mark.parametrize(("name", "separator"), [("d.tsv", "\t"), ("d.txt", " "), ("d.csv", ",")])
def test_the_row_names_of_r_are_an_index(name, separator):
    rows = [['"a"', '"label"'], ['"Fiat 128"', "1.5", '"not ill"'], ['"Valiant"', "2", '"ill"']]
    table = columns(write(map(separator.join, rows), name))
    assert table == {"a": ["1.5", "2"], "label": ["not ill", "ill"]}
    assert "one cell more than its header" in read(name).notices[0]


def test_decimal_commas_between_commas_are_not_taken_for_row_names():
    with pytest.raises(fb.UserError, match="3 cells under 2 columns"):
        columns(write(["dose,label", "1,5,a", "2,5,b"]))


def test_a_repeated_name_is_numbered_unless_it_is_the_labels():
    source = read(write(["count,Count,count.1,label", "1,2,3,a"]))
    assert source.shown(0) == "count: 1, count.2: 2, count.1: 3"
    assert source.notices == ("Column 2 of d.csv is 'count' again: read as 'count.2'.",)
    with pytest.raises(fb.UserError, match="more than one column named 'label'"):
        read(write(["a,label,label", "1,a,b"]))
