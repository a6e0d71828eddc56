"""Columns that give the label away, and rows and columns that only look useless."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.description.exchange import agree, describe_shared, summarize_client
from fedbeat.data.description.questions import answer
from fedbeat.data.description.sums import sum_nested
from fedbeat.data.pipeline import load
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout
from fedbeat.data.verdicts.history import History
from fedbeat.federation.private.coverage import require_covered_site

ROWS = np.arange(60)
LABELS = ROWS % 2
NAMES = np.array(["well", "ill"])[LABELS]


def patients(**columns):
    dose = np.random.default_rng(0).normal(size=len(ROWS))
    return pd.DataFrame({"dose": dose, "label": LABELS, **columns})


def features(table, **layout):
    records = read(table, layout=Layout(**layout)).records
    return [column.name for column in records.columns]


@pytest.mark.parametrize("text", [{}, {"text": "fine"}])
@pytest.mark.parametrize(
    "twin", [NAMES, 5 - LABELS, np.where(LABELS, "x", ""), np.where(ROWS % 7, NAMES, "")]
)
def test_a_twin_of_the_label_is_named_and_left_out_unless_it_is_asked_for(twin, text):
    table = patients(outcome=twin, **text)
    assert features(table) == ["dose"]
    assert "'outcome' gives the label away" in read(table).notices[-1]
    assert features(table, features=[*text, "dose", "outcome"]) == ["dose", "outcome"]
    assert features(table, settled_features=["outcome"]) == ["outcome"]


@pytest.mark.parametrize(
    "values", [LABELS + ROWS / 100, [f"c{row % 6}" for row in ROWS], np.r_[1, LABELS[1:]]]
)
def test_a_measurement_that_settles_the_label_is_named_and_kept(values):
    table = patients(marker=values)
    assert features(table) == ["dose", "marker"]
    assert "settles the label on its own: 'marker'" in read(table).notices[-1]


def test_a_match_that_chance_explains_is_none():
    table = patients(sex=NAMES)
    one_class, few_people = table[::2], table.assign(patient_id=ROWS % 6)
    for rows in (table[:8], one_class, few_people):
        assert features(rows, find_groups=True) == ["dose", "sex"]


def test_a_twin_stays_out_once_labels_are_corrected():
    corrected = np.where(ROWS < 10, 1 - LABELS, LABELS)
    assert features(patients(label_text=NAMES, label=corrected)) == ["dose"]
    patients(outcome=NAMES).to_csv("d.csv", index=False)
    data = fb.FederatedData("d.csv", clients=2)
    run = fb.FederatedTrainer().fit(fb.FedAvg(fb.Plan(rounds=1)), data, "MLP")
    patients(outcome=NAMES, label=corrected).to_csv("d.csv", index=False)
    assert features("d.csv") == ["dose", "outcome"]
    for is_resumed in (False, True):
        source = load(data, 0, history=History(run, is_resumed)).source
        assert [column.name for column in source.records.columns] == ["dose"]


@pytest.mark.parametrize("name", ["off_label", "label_size", "grade1"])
def test_a_good_predictor_is_no_copy_for_a_word_in_its_name(name):
    table = patients(**{name: np.where(ROWS < 10, 1 - LABELS, LABELS)})
    table = table.rename(columns={"label": "grade"})
    assert features(table, label_column="grade") == ["dose", name]


@pytest.mark.parametrize(
    "log",
    [
        ["annotation_id", "annotator", "created_at", "lead_time"],
        ["_input_hash", "_timestamp", "answer"],
        ["annotation_approver", "created_at"],
        ["HITId", "WorkerId", "SubmitTime", "WorkTimeInSeconds"],
        ["mood.responses.users", "mood.suggestion", "status"],
    ],
)
def test_a_labelling_tools_log_is_left_out(log):
    table = patients(**dict.fromkeys(log, ROWS % 7))
    assert features(table) == ["dose"]
    assert sum("part of the log" in notice for notice in read(table).notices) == len(log)


def test_plain_names_are_no_log_on_their_own():
    names = ["lead_time", "created_at", "status", "title", "was_cancelled", "assignment: essay"]
    assert features(patients(**dict.fromkeys(names, ROWS % 7))) == ["dose", *names]


def test_a_twin_at_one_site_is_a_feature_at_none():
    table = patients(outcome=NAMES)
    sites = {
        name: load(fb.FederatedData(rows, classes=["0", "1"]), 0, site=name)
        for name, rows in {"registry": table[1::2], "north": table}.items()
    }
    description = agree(
        {name: summarize_client(site, name) for name, site in sites.items()},
        describe_shared(sites["north"]),
        lambda asked: sum_nested(answer(site, name, asked) for name, site in sites.items()),
    )
    assert [column.name for column in description.columns] == ["dose"]


def test_under_epsilon_rows_may_not_decide_that_a_column_is_a_twin():
    table = patients(outcome=5 - LABELS)
    with pytest.raises(fb.UserError, match=r'--data\.ignore \'\["outcome"\]'):
        require_covered_site(fb.FederatedData(table), read(table))


def test_an_age_that_rises_by_one_is_no_id_but_each_clients_counter_is():
    table = patients(age=60 + ROWS % 20)
    assert features(table) == ["dose", "age"]
    assert features(table.assign(client=ROWS // 20)) == ["dose"]


def test_rows_without_input_are_neither_copies_nor_suspects(caplog):
    table = patients(weight=ROWS * 1.5)
    table.loc[:5, ["dose", "weight"]] = np.nan
    table.to_csv("d.csv", index=False)
    data = fb.FederatedData("d.csv", clients=2)
    run = fb.FederatedTrainer().fit(fb.FedAvg(fb.Plan(rounds=1)), data, "MLP")
    assert "empty but for the label, 6 rows" in caplog.text and "repeat" not in caplog.text
    assert {line["row"] for line in fb.audit(run).rows if not line["score"]} == set(range(6))


def test_rows_without_input_are_not_counted_among_a_columns_gaps():
    table = patients(weight=ROWS * 1.5)
    table.loc[:5, ["dose", "weight"]] = table.loc[9, "weight"] = np.nan
    (notice,) = read(table).notices
    assert "'weight' has gaps: 1, the first in row 9" in notice
    assert "'dose' (6)" in read(table.assign(text="fine")).notices[0]


def test_an_empty_label_column_is_refused_for_training_alone():
    with pytest.raises(fb.UserError, match=r"'label' of the DataFrame is empty"):
        read(patients(label=None))
    assert read(patients(label=None), layout=Layout(is_private=False)).labels is None


def test_clients_that_were_merged_cells_are_not_skipped():
    Path("d.csv").write_text("client,a,label\nnorth,1,x\n,2,y\n,3,x\nsouth,4,y\n,5,x\n")
    with pytest.raises(fb.UserError, match="merged"):
        load(fb.FederatedData("d.csv"), 0)
