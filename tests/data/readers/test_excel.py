"""Excel's number formats and formulas."""

import re
import zipfile

import pytest
from openpyxl import Workbook

import fedbeat as fb
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout


def write(cell, number_format="General"):
    book = Workbook()
    for row in (["dose", "x", "label"], [1.5, cell, "a"], [2.5, cell, "b"]):
        book.active.append(row)
    book.active["B2"].number_format = book.active["B3"].number_format = number_format
    book.save("d.xlsx")


def store_results(result, kind="n", calculation_id=191029):
    """Give each formula a stored result. The default id is that of Excel 2019."""
    with zipfile.ZipFile("d.xlsx") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile("d.xlsx", "w") as archive:
        for name, text in files.items():
            cell = rf' t="{kind}">\1<v>{result}</v>'
            text = re.sub(r">(<f>.*?</f>)(<v ?/>|<v></v>)", cell, text)
            archive.writestr(name, text.replace("124519", str(calculation_id)))


@pytest.mark.parametrize(
    ("stored", "number_format", "shown"),
    [
        (0.105, "0.0%", "10.5 %"),
        (0.105, "0.0%_)", "10.5 %"),
        (0.105, r"0.0\ %", "10.5 %"),
        (0.105, '0.0%" a year"', "10.5 %"),
        (-0.105, r'_(0.0%_);[Red]\(0.0%\);"-"_);@', "-10.5 %"),
        (10.5, r"0.0\%", "10.5 %"),
        (10.5, '0.0"%"', "10.5 %"),
        (10.5, r'0.0" %";\-0.0" %"', "10.5 %"),
        (10.5, "0.0_%", "10.5"),  # A space as wide as the sign.
        (1067, "00000_)", "01067"),
        (1067, "[$-407]00000;@", "01067"),
        (1.5, r"00\ \k\g", "1.5"),
    ],
)
def test_a_number_is_read_as_its_format_shows_it(stored, number_format, shown):
    write(stored, number_format)
    assert read("d.xlsx").shown(0) == f"dose: 1.5, x: {shown}"


@pytest.mark.parametrize("writer", ["openpyxl", "XlsxWriter"])
def test_a_formula_that_was_never_calculated_is_refused_where_it_is_used(writer):
    write("=A2*2")
    if writer == "XlsxWriter":
        store_results(0, calculation_id=124519)
    with pytest.raises(fb.UserError, match=r"cell B2 of d\.xlsx has never been calculated.*'x'"):
        read("d.xlsx")
    for layout in (Layout(ignore=["X"]), Layout(features=["dose"])):
        assert read("d.xlsx", layout=layout).shown(0) == "dose: 1.5"


@pytest.mark.parametrize(("result", "kind", "shown"), [(3, "n", 3), (0, "n", 0), ("", "str", None)])
def test_a_formula_gives_its_stored_result(result, kind, shown):
    write("=A2*2")
    store_results(result, kind)
    assert read("d.xlsx").shown(0) == "dose: 1.5" + f", x: {shown}" * (shown is not None)


@pytest.mark.parametrize("member", ["xl/worksheets/sheet1.xml", "xl/workbook.xml"])
def test_a_workbook_with_truncated_xml_is_explained(member):
    write(1)
    with zipfile.ZipFile("d.xlsx") as whole, zipfile.ZipFile("cut.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -50 if name == member else None])
    with pytest.raises(fb.UserError, match=r"Cannot read cut\.xlsx"):
        read("cut.xlsx")
