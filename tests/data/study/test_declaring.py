"""`inspect --write_schema`, and runs with `--data.schema`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import fedbeat as fb
from fedbeat.privacy import scaling
from tests.hospitals import patients
from tests.runs import assert_same_weights, fit

METHOD = fb.FedAvg(fb.Plan(rounds=1))
FIT = "fit --method FedAvg --method.train.rounds 1 --trainer.devices 1"


@pytest.fixture(autouse=True)
def table():
    rows = patients(120, np.random.default_rng(0)).rename(columns={"label": "outcome"})
    rows["age"] = [31, 90, *np.random.default_rng(1).integers(40, 70, 118)]
    rows["chol"] = [987654, "?", *np.resize(range(261, 202, -1), 118)]
    rows["share"] = [f"{row % 37}%" for row in range(120)]
    rows["visit"] = [f"{1 + row % 28}/{1 + row % 12}/{2021 + row % 2}" for row in range(120)]
    rows["smokes"] = np.resize(["yes", "no", "no"], 120)
    rows["ward"] = ["secret"] * 9 + list(np.resize(["1e3", "No", "a, b"], 111))
    rows["surname"] = [f"Name{row}" for row in range(120)]
    rows["client"] = np.resize(["north", "south"], 120)
    rows.to_csv("own.csv", index=False)
    return rows


def draft(cli, *flags):
    status, _, error = cli(
        "inspect own.csv --data.label_column outcome --write_schema study.yaml", *flags
    )
    assert status == 0, error
    return yaml.load(Path("study.yaml").read_text(), yaml.BaseLoader)


def test_the_draft_has_each_column_with_round_ranges_and_nothing_rare(cli):
    content = draft(cli)
    assert (content["inferred"], content["classes"]) == ("true", ["no", "yes"])
    expected = {
        "outcome": {"role": "label"},
        "client": {"role": "client"},
        "age": {"type": "number", "range": ["30", "100"]},  # One patient is exactly 90.
        "sex": {"type": "number", "range": ["0", "1"]},
        "chol": {"type": "number", "range": ["200", "270"], "gaps": ["?"]},
        "share": {"type": "number", "unit": "%", "range": ["0", "40"]},
        "visit": {"type": "date", "format": "day_first", "range": ["2020-01-01", "2022-12-31"]},
        "smokes": {"type": "yes/no"},
        "surname": {"role": "ignore"},
    }
    assert {name: content["columns"][name] for name in expected} == expected
    assert content["columns"]["ward"]["categories"] == ["1e3", "No", "a, b"]
    text = Path("study.yaml").read_text()
    assert not any(rare in text for rare in ("secret", "Name1", "9876"))


def test_a_category_of_one_patient_is_not_named_however_many_visits_there_are(cli, table):
    table["patient"] = [0] * 30 + list(range(1, 91))
    table.assign(ward=["secret"] * 30 + ["open"] * 90).to_csv("own.csv", index=False)
    columns = draft(cli, "--data.group_column patient")["columns"]
    assert (columns["patient"], columns["ward"]["categories"]) == ({"role": "group"}, ["open"])
    fit(METHOD, fb.FederatedData("own.csv", schema="study.yaml"))


@pytest.mark.parametrize("count", [9, 10])
def test_a_code_for_a_gap_is_suggested_only_if_ten_rows_hold_it(cli, table, count):
    table.loc[: count - 1, "thalach"] = 999
    table.to_csv("own.csv", index=False)
    assert "gaps" not in draft(cli)["columns"]["thalach"]
    assert ("add gaps: [999]" in Path("study.yaml").read_text()) == (count == 10)


def test_data_with_mostly_rare_categories_fits_its_own_draft(cli, table):
    table["ward"] = ["open"] * 20 + list("ABCDE") * 20
    table["patient"] = [*range(20), *[20, 21, 22, 23, 24] * 20]
    table.to_csv("own.csv", index=False)
    assert draft(cli, "--data.group_column patient")["columns"]["ward"] == {"type": "category"}
    assert cli("inspect own.csv --data.schema study.yaml")[0] == 0


def test_a_skipped_label_is_named_only_if_ten_rows_hold_it(cli, table):
    table.loc[:10, "outcome"] = ["ask Dr Smith"] + ["unsure"] * 10
    table.to_csv("own.csv", index=False)
    assert draft(cli, '--data.classes ["no","yes"]')["columns"]["outcome"]["gaps"] == ["unsure"]
    assert "Smith" not in Path("study.yaml").read_text()


def test_only_an_unchanged_draft_is_replaced(cli):
    draft(cli)
    draft(cli)
    Path("study.yaml").write_text("# Mine")
    status, _, error = cli("inspect own.csv --write_schema study.yaml")
    assert status == 2 and "give another --write_schema" in error
    assert draft(cli, "--overwrite")["classes"]
    flags = "--data.label_column outcome --write_schema own.csv --overwrite"
    assert "holds the data" in cli("inspect own.csv", flags)[2]


@pytest.mark.parametrize("kind", ["table", "texts", "some classes"])
def test_the_drafted_schema_gives_the_same_model(cli, table, kind):
    classes = ["no", "yes"] if kind == "some classes" else None
    if kind == "texts":
        table["text"] = [f"seen on day {row % 7} by {row}" for row in range(120)]
    if classes:
        table.loc[::9, "outcome"] = "unsure"
    table.to_csv("own.csv", index=False)
    draft(cli, *['--data.classes ["no","yes"]'] * bool(classes))
    inferred = fit(METHOD, fb.FederatedData("own.csv", label_column="outcome", classes=classes))
    assert_same_weights(fit(METHOD, fb.FederatedData("own.csv", schema="study.yaml")), inferred)


def test_a_run_needs_the_file_no_more_and_notices_an_edited_one(cli):
    draft(cli)
    command = f"{FIT} --data.source own.csv --data.schema study.yaml --run_dir run"
    assert cli(command)[0] == 0
    text = Path("study.yaml").read_text()
    Path("study.yaml").write_text(text.replace("range: [30, 100]", "range: [30, 110]"))
    for resume in (command, "fit --run_dir run --data.schema study.yaml"):
        assert "data.schema.columns.age.range.1: was 100, now 110" in cli(resume)[2]
    Path("study.yaml").write_text(text.replace("{type: yes/no}", "{role: ignore}"))
    assert cli("fit --init_from run --data.schema study.yaml --run_dir other")[0] == 0
    assert "smokes" not in str(fb.Run("other").data["description"]["columns"])
    Path("study.yaml").unlink()
    for later in ("fit --run_dir run", "predict run --input own.csv", "audit run", "adapt run"):
        status, _, error = cli(later)
        assert status == 0, error


def test_the_schemas_clients_must_be_there_in_a_simulation(cli, table):
    draft(cli)
    table.drop(columns="client").to_csv("own.csv", index=False)
    assert "no column 'client'" in cli("inspect own.csv --data.schema study.yaml")[2]
    assert "is no table" in cli("inspect digits --data.schema study.yaml")[2]


def test_under_epsilon_a_public_schema_is_all_that_is_needed(cli):
    draft(cli)
    command = f"{FIT} --data.source own.csv --data.schema study.yaml --run_dir run"
    command += " --trainer.privacy.epsilon 3"
    status, _, error = cli(command)
    assert status == 2 and "`public: true`" in error and not Path("run").exists()
    Path("study.yaml").write_text("public: true\n" + Path("study.yaml").read_text())
    status, _, error = cli(command)
    assert status == 0, error
    columns = {column["name"]: column for column in fb.Run("run").data["description"]["columns"]}
    assert columns["ward"]["categories"] == ["1e3", "No", "a, b"]
    assert cli("report run")[0] == 0
    assert "ε does not cover the schema" in next(Path().rglob("*.html")).read_text()


@pytest.mark.parametrize(
    ("count", "declared", "centre"),
    [(100, None, 40), (100, (30, 1000), 47), (0, (30, 90), 60), (100, (100, 200), 150)],
)
def test_a_declared_range_narrows_the_range_that_noised_counts_give(count, declared, centre):
    def measure(task, scalars, shape):
        total = torch.zeros(shape, dtype=torch.float64)
        if task == "magnitudes":  # All values are between 16 and 64.
            total[0, torch.bucketize(torch.tensor(50.0), scaling.EDGES)] = count
        return total, 1.0

    assert scaling.scaling_of(measure, 100, 1, False, [declared]).centres.item() == centre
