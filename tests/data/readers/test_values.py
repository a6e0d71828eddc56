"""A value means the same in training and in prediction, whichever way it has come."""

import json
import unicodedata
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.description.exchange import describe
from fedbeat.data.inputs.text import Tokenizer
from fedbeat.data.options import PrivateData
from fedbeat.data.pipeline import load
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.readers.tables.missing_codes import find_missing_codes, find_missing_labels
from fedbeat.data.rules import ReadingRules
from fedbeat.data.study.declared import DeclaredColumn
from fedbeat.data.study.drafting import draft_schema
from fedbeat.data.verdicts.fingerprints import Fingerprinter

EPOCH, ROWS = datetime(1970, 1, 1), 60
RELEASED = {"reads_limits": False, "rescales_percentages": False, "two_digit_years": "posix"}


def random_table(seed):
    """Return values as a spreadsheet stores them. The first row has a formula that failed."""
    random = np.random.default_rng(seed)
    table = {
        "dose": (random.normal(size=ROWS) * 10.0 ** random.integers(0, 5, ROWS)).round(2).tolist(),
        "share": (random.integers(1, 1000, ROWS) / 1000).tolist(),
        "born": [EPOCH + timedelta(int(day)) for day in random.integers(-12_000, 12_000, ROWS)],
        "hour": [time(*divmod(int(minute), 60)) for minute in random.integers(1, 1440, ROWS)],
        "smokes": (random.random(ROWS) < 0.5).tolist(),
        "ward": random.choice(["Süd", "Nord", "Café"], ROWS).tolist(),
        "label": ["a", "b"] * (ROWS // 2),
    }
    table["dose"][0] = table["ward"][0] = "#DIV/0!"
    return table


def as_csv(table, path, separator=",", **spellings):
    spelt = {
        name: [cell if cell == "#DIV/0!" else spellings.get(name, str)(cell) for cell in cells]
        for name, cells in table.items()
    }
    pd.DataFrame(spelt).to_csv(path, sep=separator, index=False)
    return path


def as_workbook(table):
    book = openpyxl.Workbook()
    for row in (table, *zip(*table.values(), strict=True)):
        book.active.append(list(row))
    for cell in book.active["B"]:
        cell.number_format = "0.0%"
    book.save("table.xlsx")
    return "table.xlsx"


def as_parquet(table):
    pd.read_excel(as_workbook(table)).to_parquet("table.parquet")
    return "table.parquet"


def as_json(table):
    rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    Path("table.json").write_text(json.dumps(rows, default=str))
    return "table.json"


FORMATS = {
    "csv": lambda table: as_csv(table, "plain.csv"),
    "json": as_json,
    "parquet": as_parquet,
    "excel": as_workbook,
    "frame": lambda table: pd.read_excel(as_workbook(table)),
    "american": lambda table: as_csv(
        table,
        "us.csv",
        dose="{:,.2f}".format,
        share="{:.1%}".format,
        born="{:%m/%d/%y}".format,
        hour="{:%I:%M %p}".format,
        smokes=lambda cell: str(cell).upper(),
    ),
    "german": lambda table: as_csv(
        table,
        "de.csv",
        ";",
        dose=lambda cell: f"{cell:,.2f}".translate(str.maketrans(",.", ".,")),
        share=lambda cell: f"{100 * cell:.1f} %".replace(".", ","),
        born="{:%d.%m.%Y}".format,
        smokes=lambda cell: "WAHR" if cell else "FALSCH",
    ),
    "formats lost": lambda table: as_csv(
        table,
        "general.csv",
        born=lambda cell: (cell - datetime(1899, 12, 30)).days,
        hour=lambda cell: (60 * cell.hour + cell.minute) / 1440,
        smokes=int,
        ward=lambda cell: unicodedata.normalize("NFD", cell),
    ),
}


@pytest.mark.parametrize(("seed", "trained_on"), list(enumerate(FORMATS)))
def test_a_value_is_the_same_input_from_every_format(seed, trained_on):
    table = random_table(seed)
    if trained_on == "formats lost":  # Nothing tells a fraction of a day from any other number.
        del table["hour"]
    population = load(fb.FederatedData(FORMATS[trained_on](table), clients=1), seed)
    schema = describe(population).schema
    trained = population.source.records
    per_cent = 100 if trained_on in ("excel", "american", "german") else 1
    serial = 25_569 if trained_on == "formats lost" else 0
    expected = {
        "dose": [np.nan, *table["dose"][1:]],
        "share": per_cent * np.array(table["share"]),
        "born": [(day - EPOCH).days + serial for day in table["born"]],
        "hour": [moment.hour + moment.minute / 60 for moment in table.get("hour", ())],
        "smokes": table["smokes"],
        "ward": [np.nan, *map(["Café", "Nord", "Süd"].index, table["ward"][1:])],
    }
    layout = schema.layout_like(schema.rules.layout_for_new_inputs())
    readings = {name: read(write(table), layout=layout).x for name, write in FORMATS.items()}
    assert [column.name for column in schema.columns] == list(table)[:-1]
    for origin, records in {"training": trained, **readings}.items():
        for column in schema.columns:
            values = records.column(column.name)[1]
            message = f"{column.name} from {origin}"
            np.testing.assert_allclose(values, expected[column.name], 1e-9, err_msg=message)


def write(cells, path="d.csv"):
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame({"x": cells, "label": "a"}).to_csv(path, index=False)
    return path


def read_cells(cells, declared=None, **layout):
    """Return a column, its values and the notices."""
    declared = {"x": DeclaredColumn(**declared)} if declared else {}
    source = read(write(cells), layout=Layout(declared=declared, **layout))
    return *source.x.column("x"), " ".join(source.notices)


def trained_on(cells):
    column, values, _ = read_cells(cells)
    return {"expected": [column.with_span_of(values)], "is_private": False}


def days(*dates):
    return [(date.fromisoformat(day) - EPOCH.date()).days for day in dates]


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (["10%", "40%"], ["0.8"], [80]),
        (["10%", "90%"], ["0.5", "80"], [0.5, 80]),
        (["0.5%", "4%"], ["0.8"], [0.8]),
        (["0.5%", "4%"], ["0.03"], [3]),
        (["50%", "300%"], ["2.5"], [250]),
        (["0.1", "0.9"], ["80%"], [0.8]),
        (["10", "90"], ["80%"], [80]),
    ],
)
def test_per_cents_and_bare_numbers_get_the_scale_of_training(training, new, expected):
    _, values, notices = read_cells(new, **trained_on(training))
    assert values.tolist() == pytest.approx(expected)
    assert ("per cents" in notices) == (new[0] not in ("0.5", "0.8") or expected == [80])
    as_released = read_cells(new, **trained_on(training), **RELEASED)[1]
    assert as_released.tolist() == [float(cell.rstrip("%")) for cell in new]


def test_clients_may_write_fractions_and_serial_dates_beside_others():
    write(["0.25", "0.5", "0.75"], "shares/a.csv"), write(["10%", "90%"], "shares/b.csv")
    assert read("shares").x.column("x")[1].tolist() == [25, 50, 75, 10, 90]
    write([45_292, 45_293, 45_294], "days/a.csv"), write(["2024-01-04"], "days/b.csv")
    assert read("days").x.column("x")[1].tolist() == days(*(f"2024-01-0{n}" for n in "1234"))


def test_under_privacy_no_cell_decides_the_scale_of_others():
    write(["0.25", "0.5"], "shares/a.csv"), write(["10%", "90%"], "shares/b.csv")
    data = PrivateData("shares")
    source = read("shares", layout=ReadingRules.of(data).layout_for(data))
    assert source.x.column("x")[1].tolist() == [0.25, 0.5, 10, 90]
    assert "`x: {scale: 100}`" in source.notices[0]


def test_where_training_saw_both_orders_an_ambiguous_date_is_refused():
    for name, pattern in {"uk": "{}/01/2023", "us": "01/{}/2023"}.items():
        rows = [f"{pattern.format(day)},{day % 2}" for day in range(1, 29)]
        Path("sites").mkdir(exist_ok=True)
        Path(f"sites/{name}.csv").write_text("\n".join(["x,label", *rows]))
    schema = describe(load(fb.FederatedData("sites", date_order="day_first"), 0)).schema
    layout = schema.layout_like(schema.rules.layout_for_new_inputs())
    with pytest.raises(fb.UserError, match=r"training saw both.*`x: \{format: day_first\}`"):
        read(write(["02/11/2023"]), layout=layout)
    values = read(write(["02/11/2023", "02/13/2023"]), layout=layout).x.column("x")[1]
    assert values.tolist() == days("2023-02-11", "2023-02-13")


def test_two_digit_years_get_the_century_that_fits():
    _, values, notices = read_cells(["25/12/45", "25/12/05"])
    assert values.tolist() == days("1945-12-25", "2005-12-25") and "1945 to 2005" in notices
    assert read_cells(["25/12/99", "25/12/05"])[2] == ""
    assert read_cells(["25/12/45"], **RELEASED)[1].tolist() == days("2045-12-25")
    expiry = trained_on(["2025-01-01", "2040-01-01"])
    assert read_cells(["25-Dec-35"], **expiry)[1].tolist() == days("2035-12-25")
    births = {"type": "date", "range": days("1910-01-01", "1990-01-01")}
    assert read_cells(["25/12/21"], births)[1].tolist() == days("1921-12-25")


def test_a_limit_of_detection_is_its_number_but_bands_are_categories():
    cells = ["<0.5"] * 30 + ["> 20", "≤0.5", ">=20", *map(str, range(1, 12))]
    _, values, notices = read_cells(cells)
    assert values[29:34].tolist() == [0.5, 20, 0.5, 20, 1] and "limits of detection" in notices
    assert "33, such as '<0.5' in line 2" in notices
    assert read_cells(["<1 mg/L", *(f"{n} mg/L" for n in range(2, 20))])[1][0] == 1
    for bands in (["<30", ">30"], ["<=50K", ">50K"], ["0", "1", "2", ">2"]):
        assert read_cells(bands)[0].categories is not None


@pytest.mark.parametrize(
    ("usual", "codes"),
    [
        (range(20, 90), [999]),
        (range(20, 85), [99]),
        (range(15, 40), [-9, -8, 998, 999]),
        (range(1, 6), [9]),
        (range(200), [-1]),
        (range(70, 130), [0]),
        (np.linspace(0, 30, 50), [999.9]),
        (range(100), []),
        (range(-2, 3), []),
        (range(-9, 10), []),
        ([5, 10, 100], []),
        ([0, *range(20, 500)], []),
    ],
)
def test_a_far_value_that_repeats_is_suggested_as_a_gap(usual, codes):
    assert find_missing_codes(np.array([*usual, *codes, np.nan] * 5, float)) == codes


def test_codes_are_named_with_the_line_that_declares_them():
    rows = [f"{999 if n < 5 else 20 + n},{-9 if n > 35 else n % 2}" for n in range(40)]
    Path("d.csv").write_text("\n".join(["age,label", *rows]))
    notices = " ".join(read("d.csv").notices)
    assert "`age: {gaps: [999]}`" in notices and "`label: {gaps: [-9]}`" in notices
    data = fb.FederatedData("d.csv", clients=1)
    assert "add gaps: [-9]" in draft_schema(data, load(data, 0)).comments["label"]
    assert find_missing_codes(np.array([*range(50), 999.0])) == []
    assert find_missing_labels(["99", "no", "yes"], np.arange(30) % 3) == ["99"]
    assert find_missing_labels(["-1", "0", "1"], np.arange(30) % 3) == []


@pytest.mark.parametrize(
    ("declared", "cells", "kind", "expected"),
    [
        ({"type": "number"}, ["007", "012"], "number", [7, 12]),
        ({"type": "category"}, ["1", "3"], "category", [0, 1]),
        ({"unit": "Years"}, ["3", "1 year"], "amount", [3, 1]),
        ({"unit": "%"}, ["0.5", "0.8"], "amount", [0.5, 0.8]),
        ({"type": "yes/no"}, ["F", "F"], "yes/no", [0, 0]),
        ({"type": "yes/no"}, ["1.0", "0.0"], "yes/no", [1, 0]),
        ({"format": "month_first"}, ["02/01/1970", "03.01.1970"], "date", [31, 59]),
        ({"type": "date"}, ["25570.5", "19700201"], "date", [1.5, 31]),
        ({"type": "time"}, ["0.75", "6:00"], "time", [18, 6]),
        ({"categories": ["North", "01"]}, ["north", "NORTH", "1"], "category", [1, 1, 0]),
    ],
)
def test_a_column_is_read_as_it_is_declared(declared, cells, kind, expected):
    column, values, _ = read_cells(cells, declared)
    assert (column.type, values.tolist()) == (kind, expected)


@pytest.mark.parametrize(
    ("declared", "cell", "message"),
    [
        ({"type": "number"}, "ND", r'`x: \{gaps: \["ND"\]\}`'),
        ({"unit": "kg"}, "3 lb", "in kg"),
        ({"type": "yes/no"}, "2", "has '2'"),
        ({"format": "day_first"}, "05/22/2023", r"`x: \{format: month_first\}`"),
    ],
)
def test_a_cell_against_its_declaration_is_refused(declared, cell, message):
    with pytest.raises(fb.UserError, match=message):
        read_cells([cell], declared)


def test_a_row_keeps_its_fingerprint_when_its_date_becomes_a_serial():
    layout = Layout(declared={"x": DeclaredColumn(type="date")})
    before, after = (
        Fingerprinter(read(write(cells), layout=layout), layout).current
        for cells in (["2024-01-01", "2024-03-01"], [45_292, 45_352])
    )
    assert before == after


def test_combining_marks_belong_to_their_word():
    text = fb.Text(remove_punctuation=True, remove_hashtags=True)
    assert text.words("दिल, दाल! #किताब") == ["दिल", "दाल"]
    assert text.words(unicodedata.normalize("NFD", "Réussi, sûr")) == ["réussi", "sûr"]
    as_released = Tokenizer(text, ("द", "ल"), joins_marks=False)
    assert as_released.ids("दिल") == [2, 3]


def test_a_mapped_column_keeps_its_notices():
    Path("d.csv").write_text("crp,seen,label\n<0.5,12.25.45,a\n3,01.02.05,b\n")
    Path("site.yaml").write_text("columns:\n  crp: {scale: 10}\n  seen: {format: month_first}\n")
    source = load(fb.FederatedData("d.csv", mapping="site.yaml", clients=1), 0).source
    assert source.x.values.T.tolist() == [[5, 30], days("1945-12-25", "2005-01-02")]
    assert "limits of detection" in source.notices[0] and "1945 to 2005" in source.notices[1]


def test_one_odd_cell_does_not_change_how_the_others_are_read():
    """Regular columns take shortcuts, whose results must be the same to the last bit."""
    seconds = np.random.default_rng(0).integers(-(10**9), 10**9, 1100)
    for cells in (seconds.astype("M8[s]").astype(str).tolist(), [f"R{n}" for n in seconds]):
        (column, quick, _), (other, careful, _) = (
            read_cells([*cells, last], features=["x"]) for last in (cells[0], f" {cells[0]}")
        )
        assert column == other and quick.tolist() == careful.tolist()


def test_a_number_among_written_dates_is_named():
    Path("d.csv").write_text("born,label\n1950-01-02,a\n9999,b\n1960-03-04,a\n")
    (notice,) = read("d.csv").notices
    assert "9999 in line 3 of d.csv is 1927-05-17" in notice
    assert "`born: {gaps: [9999]}`" in notice
