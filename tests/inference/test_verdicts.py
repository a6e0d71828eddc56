"""A verdict follows its row through changes to the source, and never lands on another."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.data.verdicts.fingerprints import Fingerprint
from tests.own import write_photos
from tests.runs import fit

ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))
FLIPPED = {"ill": "well", "well": "ill"}


def patients(count=60, seed=0):
    """Each has a running id. The index names a patient for the test, and is never saved."""
    random = np.random.default_rng(seed)
    columns = {
        "id": np.arange(1, count + 1),
        "dose": random.normal(100, 20, count).round(2),
        "weight": random.normal(70, 9, count),
        "seen": pd.Timestamp("2024-01-13") + pd.to_timedelta(random.integers(300, size=count), "D"),
        "smokes": random.random(count) < 0.5,
        "ward": random.choice(["north wing", "Süd", None], count),
        "label": random.choice(list(FLIPPED), count),
    }
    return pd.DataFrame(columns, index=np.arange(count) + 1000 * seed)


def renumbered(table):
    return table.assign(id=np.arange(1, len(table) + 1))


def saved(table, name="d.csv", **options):
    writers = {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}
    if name.endswith(".jsonl"):
        table.to_json(name, orient="records", lines=True, date_format="iso", double_precision=15)
    else:
        writers[Path(name).suffix](name, index=False, **options)
    return name


def load_population(source, corrections=None, **options):
    data = fb.FederatedData(source, corrections=corrections, holdout=0, clients=1, **options)
    return load(data, 0)


def fingerprints(source, **options):
    return list(map(str, load_population(source, **options).fingerprinter.current))


def review(table, rows, name="c.csv", keep_others=True):
    """Save the table's audit, in which these rows have the other label as their verdict."""
    lines = table.filter(["id", "client", "label"]).assign(row=range(len(table)), corrected="")
    lines["fingerprint"] = fingerprints(saved(table))
    lines.loc[rows, "corrected"] = lines.label[rows].map(FLIPPED)
    return saved(lines if keep_others else lines.loc[rows], name)


def outcome(table, corrections="c.csv", source=None, **options):
    """Return the patients whose label is checked, and those whose label has changed."""
    population = load_population(source or saved(table), corrections, **options)
    labels = np.array(population.classes)[
        population.pooled.labels[population.pooled.rows.argsort()]
    ]
    checked = table.index[population.checks.is_checked.numpy()]
    return set(checked), set(table.index[labels != table.label])


CHANGES = {
    "sorted": lambda table: table.sort_values("dose"),
    "cut and renumbered": lambda table: renumbered(table[1:]),
    "shuffled and renumbered": lambda table: renumbered(table.sample(frac=1, random_state=0)),
    "extended in front": lambda table: renumbered(pd.concat([patients(seed=1), table])),
    "given other codes": lambda table: table.assign(id=[f"k{n * n}" for n in table.id]),
    "without its ids": lambda table: table.drop(columns="id"),
    "columns reversed": lambda table: table[table.columns[::-1]],
    "columns added": lambda table: table.assign(age=table.id % 7, bmi=table.id**0.5, year=2025),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_verdict_follows_its_row(change):
    table, rows = patients(), [3, 17, 18, 59]
    review(table, rows)
    assert outcome(CHANGES[change](table)) == (set(rows), set(rows))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("d.xlsx", {}),
        ("d.parquet", {}),
        ("d.jsonl", {}),
        ("d.csv", {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "na_rep": "NA"}),
    ],
)
def test_a_fingerprint_depends_neither_on_the_format_nor_on_the_features(name, options):
    table = patients()
    expected = fingerprints(saved(table))
    assert fingerprints(saved(table, name, **options), ignore=["dose"]) == expected
    assert fingerprints(name, features=["id", "dose"]) == expected


def test_fingerprints_are_those_that_users_have_stored():
    """Recorded values. If they change, reviews that users have saved no longer match."""
    Path("d.csv").write_text("id,dose,seen,ward,label\n7,1.50,2024-01-31,A,x\n9,,,b,y\n4,,,b,x\n")
    written = fingerprints("d.csv")
    assert written == [
        "r78fddb40-1464084c052193af-10220a3a0000269d",
        "r78fddb40-7a56ae4d839d7c47-30ea96ef00009299-1-2-1",
        "r78fddb40-7a56ae4d839d7c47-e0dd43bb0000269d-0-2-1",
    ]
    assert [str(Fingerprint.parse(cell.upper())) for cell in written] == written


def test_next_years_rows_with_the_same_ids_get_no_verdict_and_the_lost_are_named(caplog):
    table, later = patients(), patients(seed=1)
    review(table, [3, 17])
    inputs = ["dose", "weight", "seen", "smokes", "ward", "label"]
    later.loc[1040, inputs] = table.loc[3, inputs]
    assert outcome(later) == (set(), set())
    assert "not used: 2." in caplog.text and "line 19 of c.csv (id 18)" in caplog.text


def test_a_column_that_is_gone_is_named_as_the_cause(caplog):
    review(patients(), [3])
    assert outcome(patients().drop(columns="dose")) == (set(), set())
    assert "lacks a column" in caplog.text


def test_patients_with_equal_inputs_are_told_apart_by_id_client_or_label_and_never_guessed():
    table = patients().assign(client="north")
    inputs = table.columns.drop("id")
    for first in (10, 20, 30):
        table.loc[first + 1, inputs] = table.loc[first, inputs]
    table.loc[21, "client"], table.loc[31, "label"] = "south", FLIPPED[table.label[30]]
    review(table, [10, 20, 30])
    assert outcome(table[::-1])[0] == {10, 20, 30}
    assert outcome(renumbered(table[1:]))[0] == {20, 30}
    assert outcome(table.drop([10, 20, 30])) == (set(), set())
    assert outcome(renumbered(table.drop([10, 20, 30]))) == (set(), set())
    review(table, [10], keep_others=False)  # No other line shows that patient 11 has taken its id.
    assert outcome(renumbered(table[1:]))[0] == outcome(renumbered(table.drop(10)))[0] == set()


def test_a_new_patient_with_the_inputs_of_one_who_left_gets_no_verdict():
    table = patients()
    review(table, [10], keep_others=False)
    newcomer = table.loc[[10]].assign(id=61).set_axis([99])
    assert outcome(pd.concat([table.drop(10), newcomer])) == (set(), set())


def test_a_label_that_was_mended_in_the_source_stays_and_an_edited_one_is_announced(caplog):
    table = patients()
    lines = pd.read_csv(review(table, [3]))
    lines.loc[9, "label"] = FLIPPED[lines.label[9]]
    saved(lines, "c.csv")
    table.loc[[3, 5], "label"] = table.label[[3, 5]].map(FLIPPED)
    assert outcome(table[::-1]) == ({3}, {9})
    assert "no verdict but another `label` for line 52 of d.csv." in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_no_verdict_lands_on_a_stranger_however_many_rows_are_equal(seed):
    random = np.random.default_rng(seed)
    values = (2, 6, 1000)[seed % 3]

    def draw(count, first):
        columns = {name: random.integers(values, size=count) + 0.5 for name in "abc"}
        columns["label"] = random.choice(list(FLIPPED), count)
        return pd.DataFrame(columns, index=range(first, first + count)).assign(id=lambda t: t.index)

    table = draw(120, 1)
    rows = set(random.choice(table.index, 20, replace=False))
    review(table, list(rows), keep_others=seed % 2)
    assert outcome(table) == (rows, rows)
    cut = table.sample(frac=0.8, random_state=seed)
    assert outcome(pd.concat([cut, draw(40, 500)])) == (rows & set(cut.index),) * 2
    for changed in (cut, table[1:], table.drop(100), draw(120, 500)):
        checked, relabelled = outcome(renumbered(changed))
        assert relabelled == checked <= rows
        assert values < 1000 or checked == rows & set(changed.index)


def test_equal_rows_without_ids_keep_their_verdicts_when_rows_are_appended():
    table = patients()[["smokes", "label"]]
    review(table, [3, 40])
    assert outcome(pd.concat([table, patients(seed=1)[table.columns]])) == ({3, 40}, {3, 40})


def test_a_verdict_follows_a_text_an_array_and_an_image():
    table = patients().assign(text=lambda t: "took\n" + t.dose.astype(str))[["text", "label"]]
    review(table, [3, 17])
    resaved = table[:0:-1].assign(text=lambda t: t.text.str.replace("\n", "\r\n"), stars=3)
    assert outcome(resaved) == ({3, 17}, {3, 17})

    x, y = np.random.default_rng(0).normal(size=(9, 4)), np.arange(9) % 2
    np.savez("d.npz", x=x, y=y)
    saved(pd.DataFrame({"fingerprint": fingerprints("d.npz")[2:3], "corrected": "drop"}), "c.csv")
    np.savez("d.npz", x=x[:0:-1].astype("f4"), y=y[:0:-1])
    assert load_population("d.npz", "c.csv").dropped == [6]

    write_photos("photos")
    saved(pd.DataFrame({"fingerprint": fingerprints("photos")[2:3], "corrected": "drop"}), "c.csv")
    Path("photos/light/2.png").unlink()
    Path("photos/dark/2.png").rename("photos/light/2.png")
    population = load_population("photos", "c.csv", image_size=8)
    assert list(population.source.keys["file"][population.dropped]) == ["light/2.png"]


def test_a_review_that_changes_every_label_is_not_refused():
    table = patients()
    lines = pd.read_csv(review(table, table.index)).assign(score=0.01, suggested=lambda t: t.label)
    for columns in ([], ["fingerprint"], ["fingerprint", "id"]):
        assert outcome(table, saved(lines.drop(columns=columns), "c.csv"))[1] == set(table.index)


@pytest.mark.parametrize("columns", [["fingerprint"], []])
def test_long_ids_that_excel_has_rounded_keep_their_verdicts(columns):
    table = patients().assign(id=lambda t: 7300000000004100 + t.index)
    lines = pd.read_csv(review(table, [23, 46], keep_others=False))
    lines["id"] = lines.id // 10 * 10
    saved(lines[["row", "id", "label", "corrected", *columns]], "c.xlsx")
    assert outcome(table, "c.xlsx") == ({23, 46}, {23, 46})
    with pytest.raises(fb.UserError, match="rounds to 15 digits"):
        outcome(table, saved(lines[["id", "corrected"]], "c.csv"))


def test_a_reviewers_note_under_the_lines_is_passed_over():
    table = patients()
    lines = pd.read_csv(review(table, [3]), dtype=str)
    lines.loc[60, "id"] = "checked on Monday"
    lines.loc[61, "row"] = "Total"
    assert outcome(table, saved(lines, "c.csv")) == ({3}, {3})


def test_a_damaged_fingerprint_is_refused():
    lines = pd.read_csv(review(patients(), [3]))
    lines.loc[3, "fingerprint"] = lines.fingerprint[3][:-1]
    with pytest.raises(fb.UserError, match=r"line 5 of c\.csv is damaged"):
        outcome(patients(), saved(lines, "c.csv"))


@pytest.mark.parametrize("form", ["audit", "page", "confirmed"])
def test_a_review_of_an_earlier_release_applies_to_its_own_data_alone(form):
    table, rows = patients(), list(range(5, 60, 4))
    lines = pd.read_csv(review(table, rows, keep_others=form == "audit")).drop(
        columns="fingerprint"
    )
    if form == "audit":
        lines = lines.assign(score=0.1, suggested=lines.label)
    saved(lines.assign(corrected=lines.label) if form == "confirmed" else lines, "c.csv")
    assert outcome(table)[0] == outcome(table[::-1])[0] == set(rows)
    assert outcome(renumbered(pd.concat([table, patients(seed=1)])))[0] == set(rows)
    for changed in (table[1:], table.drop(20), patients(seed=1)):
        with pytest.raises(fb.UserError, match="no longer have the label"):
            outcome(renumbered(changed))


def kept_rows(run):
    lines = json.loads(Path(run, "verdicts.json").read_text("utf-8"))["lines"]
    return {int(line["row"]): line["corrected"] for line in lines}


@pytest.mark.slow
def test_a_file_of_bare_ids_is_refused_once_the_earlier_runs_data_has_changed(cli):
    table = patients()
    fit(ONE_ROUND, fb.FederatedData(saved(table), clients=2), run_dir="old")
    Path("c.csv").write_text("id,corrected\n4,drop\n")
    assert cli("fit --init_from old --data.corrections c.csv --run_dir same")[0] == 0
    saved(renumbered(table[1:]))
    status, _, error = cli("fit --init_from old --data.corrections c.csv --run_dir changed")
    assert status == 2 and "has changed since the earlier run" in error
    assert cli("fit --init_from same --run_dir remedy")[0] == 0
    assert (kept_rows("same"), kept_rows("remedy")) == ({3: "drop"}, {2: "drop"})


def test_a_run_keeps_its_verdicts_and_a_second_round_adds_to_them(cli):
    table = patients()
    first = review(table, [3, 17])
    command = "fit --data.source d.csv --data.clients 2 --data.corrections c.csv --run_dir one"
    command += " --method FedAvg --method.train.rounds 1"
    assert cli(command)[0] == 0
    assert os.name == "nt" or not Path("one/verdicts.json").stat().st_mode & 0o077
    shutil.move(first, "elsewhere.csv")
    for again in (command, "audit one", "report one", "adapt one", "fit --init_from one"):
        status, _, error = cli(again)
        assert status == 0 and "c.csv" not in error and "no longer" not in error, error
    lines = pd.read_csv("audit.csv").set_index("row", drop=False)
    assert set(lines.dropna(subset="corrected").row) == {3, 17}

    saved(lines.loc[[17, 30]].assign(corrected="drop"), "c.csv")
    assert "c.csv has changed since one began" in cli(command)[2]
    assert kept_rows("one") == table.label[[3, 17]].map(FLIPPED).to_dict()
    saved(renumbered(table[1:]))
    assert cli("fit --init_from one --data.corrections c.csv --run_dir two")[0] == 0
    assert kept_rows("two") == {2: FLIPPED[table.label[3]], 16: "drop", 29: "drop"}
    assert cli("fit --init_from two --data.corrections= --run_dir three")[0] == 0
    assert cli("audit three")[0] == 0 and not Path("three/verdicts.json").exists()


def test_an_update_carries_on_the_verdicts_of_a_run_that_kept_no_copy():
    table = patients()
    Path("first.csv").write_text("row,corrected\n3,drop\n")
    fit(ONE_ROUND, fb.FederatedData(saved(table), corrections="first.csv"), run_dir="old")
    Path("old/verdicts.json").unlink()
    data = fb.FederatedData("d.csv", corrections=review(table, [17]))
    fit(ONE_ROUND, data, run_dir="new", init_from="old")
    assert kept_rows("new") == {3: "drop", 17: FLIPPED[table.label[17]]}


def test_an_update_applies_the_verdicts_whose_rows_the_earlier_run_lacked():
    table = patients()
    data = fb.FederatedData("d.csv", corrections=review(table, [3, 50]), clients=2)
    saved(table[:40])
    fit(ONE_ROUND, data, run_dir="old")
    saved(table)
    fit(ONE_ROUND, data, run_dir="new", init_from="old")
    assert (set(kept_rows("old")), set(kept_rows("new"))) == ({3}, {3, 50})


@pytest.mark.parametrize(("dropped", "expected"), [([], {3, 50}), (["fingerprint"], {3})])
def test_a_verdict_returns_with_its_row_if_it_has_a_fingerprint(dropped, expected):
    table = patients()
    saved(pd.read_csv(review(table, [3, 50])).drop(columns=dropped), "c.csv")
    data = fb.FederatedData("d.csv", corrections="c.csv", clients=2)
    fit(ONE_ROUND, data, run_dir="first")
    saved(table[:40])
    fit(ONE_ROUND, data, run_dir="cut", init_from="first")
    saved(table)
    fit(ONE_ROUND, data, run_dir="whole", init_from="cut")
    assert (set(kept_rows("cut")), set(kept_rows("whole"))) == ({3}, expected)
