"""Auditing numbers, times to an event and tags, and training again with the verdicts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from tests.runs import fit
from tests.sites.test_outcomes_at_sites import LINEAR, site
from tests.sites.test_privacy import serve

ROWS = 360
CLIENTS = np.repeat(["east", "north", "south", "west"], ROWS // 4)


def make_table(seed=0):
    random = np.random.default_rng(seed)
    dose, age = random.normal(size=(2, ROWS)).round(3)
    return pd.DataFrame({"client": CLIENTS, "dose": dose, "age": age}), random


def train(table, run_dir="r", init_from=None, **options):
    table.to_csv("d.csv", index=False)
    return fit(LINEAR, fb.FederatedData("d.csv", **options), run_dir=run_dir, init_from=init_from)


def save_printed_mapping(output, client):
    column_line = output.partition("\ncolumns:\n")[2].splitlines()[0]
    Path("maps").mkdir()
    Path(f"maps/{client}.yaml").write_text(f"columns:\n{column_line}\n")


def test_slipped_points_come_first_and_their_verdicts_follow_the_rows(cli):
    table, random = make_table()
    true = (50 + 8 * table.dose + random.normal(size=ROWS)).round(1)
    slipped = [5, 100, 200, 300]
    table["label"] = true.mask(table.index.isin(slipped), (10 * true).round())
    train(table)
    status, output, _ = cli("audit r --output a.csv")
    assert status == 0 and "true number" in output and "another unit" not in output
    lines = pd.read_csv("a.csv", dtype={"corrected": str})
    top = lines[:4].sort_values("row")
    assert top.row.tolist() == slipped and top.suggested.tolist() == true[slipped].tolist()
    assert lines.label.tolist() == table.label[lines.row].tolist()

    lines.loc[:3, "corrected"] = lines.suggested[:4].astype(str)
    lines.to_csv("a.csv", sep=";", decimal=",", index=False)
    train(table[::-1], "checked", "r", corrections="a.csv")
    Path("a.csv").unlink()
    checked = {line["row"]: line for line in fb.audit("checked").lines if line["corrected"]}
    assert {ROWS - 1 - row: float(line["label"]) for row, line in checked.items()} == dict(
        true[slipped]
    )
    assert {line["score"] for line in checked.values()} == {0}


@pytest.mark.slow
def test_a_client_in_another_unit_is_named_with_a_mapping_that_mends_it(cli):
    table, random = make_table()
    kilograms = 70 + 8 * table.dose + random.normal(size=ROWS)
    table["label"] = (kilograms * np.where(CLIENTS == "west", 2.2, 1)).round(1)
    assert list(fb.audit(train(table)).miscodings) == ["west"]
    save_printed_mapping(cli("audit r")[1], "west")
    mended = fb.audit(train(table, "mended", mapping="maps"))
    labels = {line["row"]: float(line["label"]) for line in mended.rows}
    assert not mended.miscodings and labels == pytest.approx(dict(kilograms), rel=0.05)


@pytest.mark.slow
def test_a_client_with_its_event_reversed_is_named_with_a_mapping_that_mends_it(cli):
    table, random = make_table()
    time = random.exponential(100 * np.exp(-1.5 * table.dose))
    follow_up = random.uniform(50, 150, ROWS)
    is_event = time < follow_up
    table["time"] = np.minimum(time, follow_up).round(1)
    table["event"] = np.where(is_event != (CLIENTS == "west"), "dead", "alive")
    assert list(fb.audit(train(table)).miscodings) == ["west"]
    save_printed_mapping(cli("audit r")[1], "west")
    mended = fb.audit(train(table, "mended", mapping="maps"))
    events = {line["row"]: line["label"].endswith("event") for line in mended.rows}
    assert not mended.miscodings and events == dict(enumerate(is_event))


@pytest.mark.slow
def test_drawn_checks_tell_how_many_rows_lack_a_tag(cli):
    table, random = make_table()
    has_tags = np.stack([table.dose > 0, table.age > 0], 1)
    true, given = (
        np.array(["|".join(np.array(["a", "b"])[row]) for row in rows])
        for rows in (has_tags, has_tags & (random.random((ROWS, 2)) > 0.3))
    )
    table["label"] = given
    train(table, target="labels")
    assert cli("audit r --budget 100 --output c.csv")[0] == 0
    lines = pd.read_csv("c.csv")
    lines.assign(corrected=[tags or "none" for tags in true[lines.row]]).to_csv("c.csv")
    run = train(table, "checked", "r", target="labels", corrections="c.csv")
    noise = run.summary["noise"]
    assert noise["low"] < (true != given).mean() < noise["high"] < noise["low"] + 0.25
    assert "That rests on 100 checks" in cli("audit checked")[1]


@pytest.mark.slow
def test_a_real_site_finds_its_slipped_point_and_its_other_unit(cli):
    table, random = make_table()
    table["label"] = (70 + 8 * table.dose + random.normal(size=ROWS)).round(1)
    table.loc[7, "label"] *= 10
    table.loc[CLIENTS == "west", "label"] *= 1000
    for name, rows in table.groupby("client"):
        rows.drop(columns="client").to_csv(f"{name}.csv", index=False)
    serve([site(name) for name in np.unique(CLIENTS).tolist()], None, method=LINEAR)
    assert fb.audit("east").rows[0]["row"] == 7 and not fb.audit("east").miscodings
    output = cli("audit west")[1]
    assert "label: {scale: 0.001}" in output and "fedbeat join" in output
