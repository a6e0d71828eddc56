import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import fedbeat as fb
from fedbeat.data.description.columns import merge_column_types
from fedbeat.data.description.exchange import describe
from fedbeat.data.pipeline import load
from fedbeat.data.study.codes import find_other_codes
from fedbeat.data.study.column_names import describe_partial_columns
from fedbeat.data.study.differences import check_clients, check_site
from fedbeat.data.study.mapping import ColumnMapping, Mappings
from fedbeat.data.study.mapping_file import read_mappings
from fedbeat.data.study.mismatches import Mismatch, MismatchError, format_mismatches
from fedbeat.data.study.totals import Totals
from fedbeat.errors import UserError
from fedbeat.settings import plain, with_absolute_paths
from fedbeat.sites.classes import classes_from_counts
from tests.study_files import paste_mappings, write_clinics, write_mapping

SCHEMA = {
    "classes": ["no", "yes"],
    "columns": {
        "age": {"range": [20, 90]},
        "sex": {"categories": ["F", "M"]},
        "chol": {"range": [100, 450]},
        "pulse": {},
        "pain": {"range": [1, 4]},
        "label": {"role": "label"},
    },
}


def changed(**columns):
    """Return a change of a clinic's table. Each value is a function of a column, or a dict."""
    return lambda rows: rows.assign(**{name: rows[name].map(new) for name, new in columns.items()})


IN_MMOL = changed(chol=lambda mg: round(mg / 38.67, 2))
FROM_ZERO = changed(pain=lambda code: code - 1)
IN_WORDS = changed(sex={"F": "female", "M": "male"})
AS_DIGITS = changed(label={"no": 0, "yes": 1})
QUIET = [
    (IN_MMOL, "chol: {scale: 38.67}"),
    (changed(age=lambda years: 12 * years), "age: {scale: 0.0833333}"),
    (FROM_ZERO, "pain: {shift: 1}"),
    (IN_WORDS, "sex: {values: {female: F, male: M}}"),
    (AS_DIGITS, "label: {values: {0: no, 1: yes}}"),
    (changed(label=str.title), "label: {values: {No: no, Yes: yes}}"),
]


def check(source="clinics", **options):
    data = fb.FederatedData(source, **options)
    population = load(data, 0)
    check_clients(data, population, may_stop=True)
    return population


def refusal_of(**options):
    with pytest.raises(UserError) as refusal:
        check(**options)
    return str(refusal.value)


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize(("change", "line"), QUIET)
def test_a_quiet_difference_stops_with_the_line_that_mends_it(change, line, schema):
    write_clinics(east=None, north=change, west=None)
    message = refusal_of(schema=schema)
    assert "differs in 1 way" in message and "at client north" in message
    assert message.endswith(f"# mappings/north.yaml\ncolumns:\n  {line}")
    paste_mappings(message)
    check(mapping="mappings", schema=schema)


@pytest.mark.parametrize("change", [IN_MMOL, FROM_ZERO, IN_WORDS, AS_DIGITS])
@pytest.mark.parametrize("half", [1, 2])
def test_of_two_equal_sides_only_one_is_told_to_change(change, half):
    write_clinics(**dict.fromkeys("ab"[:half]), **dict.fromkeys("xy"[:half], change))
    assert len(paste_mappings(refusal_of())) == half
    check(mapping="mappings")


def test_loud_and_quiet_mismatches_come_together_and_add_to_an_earlier_mapping():
    write_clinics(
        east=None,
        north=lambda rows: IN_MMOL(rows).rename(columns={"chol": "cholesterol"}),
        south=lambda rows: IN_WORDS(rows).drop(columns="pain"),
        west=changed(age=lambda years: years - 1900),
    )
    message = refusal_of(mapping=write_mapping("west.yaml", "age: {shift: 1900}"))
    assert "differs in 4 ways" in message and "chol: {from: cholesterol, scale: 38.67}" in message
    paste_mappings(message)
    assert check(mapping="mappings").source.records.column("age")[1].min() > 0


def test_units_that_cells_name_are_converted():
    in_celsius = changed(pulse=lambda beats: f"{beats / 10 + 29:.1f} °C")
    in_fahrenheit = changed(pulse=lambda beats: f"{(beats / 10 + 29) * 1.8 + 32:.1f} °F")
    write_clinics(east=in_celsius, north=in_fahrenheit, west=in_celsius)
    paste_mappings(refusal_of())
    assert check(mapping="mappings").source.records.column("pulse")[1].max() < 41


def test_an_accepted_difference_and_a_simulated_split_do_not_stop(caplog):
    write_clinics(east=None, north=IN_MMOL, west=None)
    check(split=fb.Dirichlet(), clients=3)
    check(mapping=write_mapping("north.yaml", "chol: {accept: true}"))
    assert "chol" not in caplog.text


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize("others", ["a", "abc"])
@pytest.mark.parametrize(
    "change",
    [
        changed(age=lambda years: years / 2 + 62),
        changed(age=lambda years: max(years / 2 - 19, 1)),
        changed(chol=lambda mg: 1.6 * mg, pulse=lambda beats: beats + 55),
        changed(pain=lambda code: max(code, 3)),
        changed(chol=lambda _: 0),
        changed(label=lambda _: "yes", sex=lambda _: "F"),
    ],
    ids=["old", "children", "sick", "in pain", "unmeasured", "registry"],
)
def test_other_patients_are_not_stopped(change, others, schema):
    write_clinics(**dict.fromkeys(others), north=change)
    check(schema=schema)


def write_measurements(usual, own, width):
    """Write three clinics, and a fourth with other medians. All spreads are alike in proportion."""
    random = np.random.default_rng(0)

    def around(medians):
        columns = {name: m * random.lognormal(0, width, 80) for name, m in medians.items()}
        return lambda rows: rows.assign(**columns)

    write_clinics(**{name: around(usual) for name in "abc"}, north=around(own))


@pytest.mark.parametrize("has_schema", [False, True])
@pytest.mark.parametrize(
    ("usual", "own", "width", "stops"),
    [
        ({"age": 55, "weight": 75, "height": 170}, {"age": 4, "weight": 33, "height": 67}, 0.1, []),
        ({"age": 55, "chol": 220}, {"age": 5, "chol": 5.7}, 0.1, ["chol"]),
        ({"weight": 75}, {"weight": 3.3}, 0.15, []),
        ({"weight": 75}, {"weight": 165}, 0.15, ["weight"]),
        ({"creatinine": 0.9}, {"creatinine": 9}, 0.25, []),
        ({"creatinine": 0.9}, {"creatinine": 80}, 0.25, ["creatinine"]),
        ({"breaths": 16}, {"breaths": 40.5}, 0.1, []),
        ({"albumin": 4}, {"albumin": 40}, 0.1, ["albumin"]),
        ({"height": 170}, {"height": 1.7}, 0.05, ["height"]),
    ],
)
def test_children_and_the_very_sick_are_told_from_other_units(usual, own, width, stops, has_schema):
    write_measurements(usual, own, width)
    ranges = {
        name: {"range": [m * (1 - 3 * width), m / (1 - 3 * width)]} for name, m in usual.items()
    }
    try:
        check(schema={"columns": ranges} if has_schema else None)
    except MismatchError as error:
        assert [mismatch.column for mismatch in error.mismatches] == stops
    else:
        assert not stops


def test_a_widely_spread_count_that_is_larger_is_only_named(caplog):
    write_measurements({"visits": 20}, {"visits": 200}, 0.55)
    check()
    assert "'visits' at client north" in caplog.text


def test_a_scale_with_an_unused_end_is_not_taken_for_a_shifted_one():
    own, others = (
        Counter({"1": 6, "2": 60, "3": 76, "4": 58}),
        {"2": 180, "3": 222, "4": 180, "5": 18},
    )
    assert not find_other_codes("north", "mood", "number", own, own + Counter(others), 4)


def test_classes_that_no_site_shares_with_all_are_named(caplog):
    classes_from_counts({"ill": 4, "well": 3}, 4)
    assert not caplog.text
    classes_from_counts(dict.fromkeys(["ill", "well", "krank", "gesund"], 2), 4)
    assert "No class occurs at all 4 sites: 'gesund' at 2" in caplog.text


def test_names_stay_text_in_a_message_and_in_its_lines():
    odd = 'a\x1b[2J\x9b\n"\\\u2028'
    found = Mismatch(odd, "sex", f"It has {odd}.", ColumnMapping(values={odd: "F"}))
    message = format_mismatches([found], Mappings())
    assert all(map(str.isprintable, message.split("\n")))
    assert yaml.safe_load(message.partition("\n\n")[2])["columns"]["sex"]["values"] == {odd: "F"}


def test_a_mistyped_mapping_is_not_replaced_by_the_stored_one():
    stored = read_mappings(write_mapping("north.yaml", "chol: {scale: 2}"), Mappings())
    Path("north.yaml").unlink()
    assert read_mappings(Path("north.yaml").absolute(), stored) == stored
    with pytest.raises(UserError, match="cannot be read"):
        read_mappings("suoth.yaml", stored)


def test_a_column_named_like_an_option_is_no_path():
    config = {"data": {"schema": {"columns": {"mapping": {"type": "number"}}}}}
    assert with_absolute_paths(config) == config


def test_inspect_names_all_and_fit_stops_unless_it_resumes(cli, caplog, monkeypatch):
    write_clinics(east=None, north=lambda rows: FROM_ZERO(IN_MMOL(rows)), south=IN_WORDS, west=None)
    status, _, said = cli("inspect clinics")
    assert status == 0 and "`fit` would stop" in said + caplog.text
    assert "differs in 3 ways" in said + caplog.text
    fit = "fit --data.source clinics --method FedAvg --trainer.devices 1 --run_dir run"
    assert cli(fit)[0] == 2 and not Path("run").exists()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fedbeat.federation.trainer.check_clients", lambda *_, **__: None)
        assert cli(fit, "--method.train.rounds 1")[0] == 0
    assert cli(fit, "--method.train.rounds 2")[0] == 0


@pytest.mark.parametrize("others", ["a", "abc"])
@pytest.mark.parametrize("change", [IN_MMOL, FROM_ZERO, IN_WORDS])
def test_from_the_totals_alone_exactly_one_site_finds_that_it_differs(change, others):
    write_clinics(**dict.fromkeys(others), north=change)
    description = describe(load(fb.FederatedData("clinics"), 0))
    totals, stopped = Totals(**json.loads(json.dumps(description.totals))), []
    for name in description.sizes:
        population = load(fb.FederatedData(f"clinics/{name}.csv"), 0, site=name)
        check_site(population, description, totals, may_stop=False)
        try:
            check_site(population, description, totals, may_stop=True)
        except UserError:
            stopped.append(name)
    assert stopped == ["north"] or (len(stopped) == 1 == len(others))


def test_the_totals_hold_no_small_count_and_no_extreme_and_are_not_stored():
    rows = pd.DataFrame({"dose": [*np.linspace(10, 20, 99), 5000], "code": [1, 2] * 48 + [7] * 4})
    rows.assign(label=["a", "b"] * 50).to_csv("all.csv", index=False)
    description = describe(load(fb.FederatedData("all.csv", holdout=0), 0))
    medians, counts, ends = description.totals["bands"]["dose"]
    assert max(medians + ends) <= 20 and min(counts) >= 10 and sum(counts) == 100
    assert description.totals["codes"] == {"code": {"1": 48, "2": 48}}
    assert "totals" not in plain(description)


def test_the_coordinator_names_every_sites_columns_and_types_at_once():
    number, category = ["number", None], ["category", None]
    usual = {"sex": category, "pulse": number, "pain": number}
    north = {"sex": number, "heart_rate": number, "pain": number}
    types = {"east": usual, "north": north, "south": {"sex": category, "pulse": number}}
    with pytest.raises(UserError, match="differs in 3 ways") as refusal:
        merge_column_types(types)
    paste_mappings(refusal.value)
    assert Path("north.yaml").read_text() == "columns:\n  pulse: {from: heart_rate}\n"
    assert Path("south.yaml").read_text() == "columns:\n  pain: {absent: true}"


def test_secure_sums_give_lines_for_whichever_site_they_fit():
    holders = {"pulse": 2, "heart_rate": 1, "pain": 2}
    message = describe_partial_columns(holders, {"pulse": 3, "heart_rate": 3, "pain": 4}, 3)
    lines = [line.strip() for line in message.splitlines() if line.startswith("  ")]
    assert lines == ["pulse: {from: heart_rate}", "pain: {absent: true}"]
    with pytest.raises(UserError, match=r"label: \{values: \{0: No, 1: Yes\}\}"):
        classes_from_counts(dict.fromkeys(["No", "0", "Yes", "1"], 1), 2)
