"""A column that identifies a person groups rows by default, and a measurement never does."""

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.description.exchange import describe
from fedbeat.data.pipeline import load
from tests.runs import fit


def visits(seed=0, patients=150, each=6):
    """The label is the patient's by chance, so it can be told only by knowing the patient."""
    random = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "number": np.arange(patients) + 1000,
            "age": random.integers(20, 90, patients),
            "sex": random.choice(["f", "m"], patients),
            "height": random.normal(170, 10, patients),
            "weight": random.normal(75, 12, patients),
            "label": random.choice(["no", "yes"], patients),
        }
    )
    rows = people.loc[people.index.repeat(each)].sample(frac=1, random_state=seed)
    rows["weight"] += random.normal(0, 0.5, len(rows))
    return rows.assign(pulse=random.integers(50, 120, len(rows))).reset_index(drop=True)


def loaded(table, **options):
    table.to_csv("d.csv", index=False)
    return load(fb.FederatedData("d.csv", clients=3, **options), 0)


def features(population):
    return [column.name for column in describe(population).columns]


NAMES = [
    "patient",
    "Patient ID",
    "PatientNo",
    "subject",
    "MRN",
    "name",
    "id",
    "record_id",
    "RecordID",
]


@pytest.mark.parametrize("name", [*NAMES, "column7"])
@pytest.mark.parametrize("as_text", [False, True], ids=["numbers", "codes"])
def test_a_patients_rows_share_a_side_a_fold_and_a_client(name, as_text, caplog):
    table = visits().rename(columns={"number": name})
    if as_text:
        table[name] = [f"K{7919 * number % 10007:x}" for number in table[name]]
    population = loaded(table)
    for client, holdings in population.clients.items():
        table.loc[holdings.train.rows, "place"] = f"{client} train"
        table.loc[holdings.holdout.rows, "place"] = f"{client} holdout"
    table["fold"] = population.fold_draws
    assert (table.groupby(name)[["place", "fold"]].nunique() == 1).all(axis=None)
    assert table.place.nunique() == 6
    assert features(population) == ["age", "sex", "height", "weight", "pulse"]
    assert [line.getMessage().count("identifies a person") for line in caplog.records] == [1]


@pytest.mark.parametrize("seed", range(5))
def test_measurements_stay_features_though_other_columns_follow_from_them(seed):
    random, count = np.random.default_rng(seed), 1500
    age, day = random.integers(18, 95, count), random.integers(200, size=count)
    table = pd.DataFrame({"age": age, "born": 2020 - age, "day": day, "weekday": day % 7})
    table["band"] = [f"{years // 10}0s" for years in age]
    table["patient_age"], table["lipid"] = age, random.integers(100, 200, count)
    table["amyloid"] = random.normal(1.2, 0.2, count).round(2)
    table["chlorid"] = random.integers(90, 120, count)
    table["subject_name"] = random.choice(["maths", "art", "music", "latin"], count)
    table["county"] = [f"c{number}" for number in random.integers(60, size=count)]
    table["subject"] = random.choice(["maths", "art", "music"], count)
    population = loaded(table.assign(label=random.integers(2, size=count)))
    assert population.groups is None and features(population) == list(table)


@pytest.mark.parametrize("options", [{"find_groups": False}, {"features": ["patient", "age"]}])
def test_the_user_can_keep_the_column_as_a_feature(options):
    population = loaded(visits().rename(columns={"number": "patient"}), **options)
    assert population.groups is None and "patient" in features(population)


def test_an_ignored_column_still_groups():
    assert loaded(visits().rename(columns={"number": "mrn"}), ignore=["mrn"]).groups is not None


def test_ids_that_each_client_counts_from_one_are_no_people():
    table = visits(each=2).drop(columns="number")
    table["client"], table["record_id"] = np.divmod(np.arange(len(table)), 100)
    assert loaded(table.assign(age=table.pulse)).source.found_group is None


@pytest.mark.parametrize("link", ["equal rows", "ids that each client counts"])
def test_chance_links_do_not_chain_the_patients_into_one_group(link):
    table = visits(patients=300, each=8).rename(columns={"number": "patient"})
    table["client"] = table.patient % 3
    if link == "equal rows":
        table = table[["patient", "client", "sex", "pulse", "label"]].assign(age=table.age // 10)
    else:
        table["id"] = table.groupby("client").cumcount() + 1
    draws = pd.Series(loaded(table).fold_draws)
    assert (draws.groupby(table.patient).nunique() == 1).all() and draws.nunique() == 300


def test_a_patient_who_was_entered_twice_stays_on_one_side():
    table = visits(patients=300, each=2).rename(columns={"number": "patient"})
    table = pd.concat([table, table[table.patient == 1000].assign(patient=9000)], ignore_index=True)
    draws = pd.Series(loaded(table).fold_draws)
    assert draws[table.patient.isin([1000, 9000])].nunique() == 1 and draws.nunique() == 300


def test_a_client_that_is_one_patient_still_holds_rows_out():
    table = visits(patients=5, each=60).rename(columns={"number": "patient"})
    population = loaded(table.assign(client=table.patient))
    assert all(len(holdings.holdout) for holdings in population.clients.values())


def test_the_reported_accuracy_is_that_of_new_patients():
    visits(patients=200, each=5).rename(columns={"number": "patient"}).to_csv("d.csv", index=False)
    agreement = {}
    for find_groups in (None, False):
        data = fb.FederatedData("d.csv", clients=1, holdout=0.3, find_groups=find_groups)
        run = fit(fb.BoostedTrees(), data, run_dir=f"run-{find_groups}")
        agreement[find_groups] = run.figure("holdout_agreement")
    assert agreement[None] < 0.65 and agreement[False] > 0.9


def test_epsilon_for_single_rows_is_refused_where_a_patient_has_several(cli):
    visits().rename(columns={"number": "patient"}).drop(columns="sex").to_csv("d.csv", index=False)
    line = 'fit --data.source d.csv --data.classes ["no","yes"] --trainer.privacy.epsilon 8'
    status, _, error = cli(line, "--data.clients 2 --trainer.devices 1 --run_dir run")
    assert (status, "--data.group_column patient" in error) == (2, True)
    assert cli(line, "--data.clients 2 --trainer.devices 1 --data.group_column patient")[0] == 0


def test_repeat_visits_do_not_multiply_the_evidence_against_a_client():
    """The labels are random, so a model that contradicts them does so by chance."""
    visits(patients=200, each=16).rename(columns={"number": "patient"}).to_csv("d.csv", index=False)
    run = fit(fb.Auto(trees=False), fb.FederatedData("d.csv", clients=10))
    assert run.figure("outvoted") is None
