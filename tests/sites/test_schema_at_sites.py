"""The coordinator hands the study's schema to the sites."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import fedbeat as fb
from fedbeat.cli.sites import build_method
from fedbeat.settings import plain
from fedbeat.sites.connection import reconnecting
from fedbeat.sites.consent import Consent
from fedbeat.sites.site_folder import SiteFolder
from tests.hospitals import patients
from tests.sites.federations import NAMES, config_of, free_port
from tests.sites.test_privacy import METHOD, TRAINER, Overheard, hello, serve

EPSILON = fb.Privacy(epsilon=3)
STUDY = {
    "classes": ["yes", "no", "unseen"],
    "columns": {
        "outcome": {"role": "label"},
        "hospital": {"role": "client"},
        "cp": {"categories": ["typical", "atypical", "none"]},
        "age": {"range": [20, 90]},
    },
}


@pytest.fixture(autouse=True)
def _files():
    for seed, name in enumerate(NAMES):
        rows = patients(60, np.random.default_rng(seed)).rename(columns={"label": "outcome"})
        rows.to_csv(f"{name}.csv", index=False)


def site(name, **options):
    """A site that cannot tell its label without a schema."""
    folder, data = (
        SiteFolder(Path(name).resolve(), name),
        fb.FederatedData(f"{name}.csv", **options),
    )
    own, consent = plain({"method": METHOD, "network": None}), Consent(None, None, Path("ledger"))
    return Overheard(folder, None, data, TRAINER, own, [], build_method, consent)


def greet(greeted, schema, privacy=None):
    return greeted.answer(fb.Message(scalars={**hello(privacy).scalars, "schema": schema})).scalars


@pytest.mark.parametrize("privacy", [None, EPSILON], ids=["open", "epsilon"])
def test_sites_need_no_flags_and_keep_the_schema(privacy):
    schema = STUDY | {"inferred": True, "public": True}
    described = serve(list(map(site, NAMES)), privacy, schema=schema).data["description"]
    assert described["classes"] == STUDY["classes"]
    assert [
        (column["name"], len(column["categories"] or ())) for column in described["columns"]
    ] == [
        ("cp", 3),
        ("age", 0),
    ]
    assert fb.Run("east").config["data"]["schema"]["classes"] == STUDY["classes"]
    record = " ".join(Path("east/privacy/record.txt").read_text().split())
    assert "It was inferred from data, and a person has declared it public" in record
    assert ("ε does not cover the schema" in record) == bool(privacy)


@pytest.mark.parametrize(
    ("options", "schema", "privacy", "cause"),
    [
        ({}, STUDY | {"inferred": True}, EPSILON, "`public: true`"),
        ({}, STUDY | {"columns": STUDY["columns"] | {"weight": {}}}, None, "weight"),
        ({}, STUDY | {"classes": ["ill", "well"]}, None, "where the schema has"),
        ({}, None, None, "has no labels"),
        ({}, "east.csv", None, "malformed"),
        ({"ignore": ["age"]}, STUDY, None, "--data.ignore has 'age'"),
        ({"schema": STUDY}, STUDY | {"classes": ["no", "yes"]}, None, "differs from this site's"),
    ],
)
def test_a_site_checks_its_file_before_it_says_anything(options, schema, privacy, cause):
    east = site("east", **options)
    assert list(greet(east, schema, privacy)) == ["mistake"]
    assert cause in str(east.outcome)


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"surname": {"type": "category"}}, {}, "'surname', which here looks like an id"),
        ({"ticket": {"unit": "kg"}}, {}, "'ticket', which here looks like an id"),
        ({"ticket": {"type": "date"}}, {}, "'ticket', which here looks like an id"),
        ({"ticket": {"format": "day_first"}}, {}, "'ticket', which here looks like an id"),
        ({"seen": {"format": "day_first"}}, {}, None),
        ({"patient_id": {"type": "number"}}, {}, "'patient_id', which here identifies a person"),
        ({"notes": {"role": "text"}}, {}, "'notes', which here looks like free text"),
        ({"outcome": {}, "town": {"role": "label"}}, {}, "values that few rows hold"),
        ({"outcome": {}, "cp": {"role": "label"}}, {"ignore": ["cp"]}, "which here is ignored"),
        ({}, {"features": ["age"]}, "'outcome', which here is not used"),
        ({"record": {"role": "id"}}, {}, None),
        ({"ticket": {"role": "group"}}, {}, "rows of each 'patient_id' together"),
        ({"patient_id": {"role": "group"}, "town": {}}, {}, None),
        ({"notes": {"role": "text"}}, {"text_column": "notes"}, None),
    ],
)
def test_only_its_own_copy_makes_a_site_use_what_it_would_leave_out(columns, options, cause):
    rows = patients(120, np.random.default_rng(0)).rename(columns={"label": "outcome"})
    rows["patient_id"], rows["ticket"] = np.arange(120) // 2, 40_000 + np.arange(120)
    rows["seen"] = [f"{1 + row % 12}/{1 + row // 12}/2024" for row in range(120)]
    rows["surname"] = [f"Name{row}" for row in range(120)]
    rows["notes"] = [f"seen by doctor {row} today" for row in range(120)]
    rows["record"] = ["A1", *range(119)]
    rows["town"] = ["Hamlet"] * 4 + ["City", "Port"] * 58
    rows.to_csv("east.csv", index=False)
    schema = {"columns": {"outcome": {"role": "label"}, "age": {}} | columns}
    east = site("east", **options)
    reply = greet(east, schema)
    if cause:
        assert list(reply) == ["mistake"] and cause in str(east.outcome)
        reply = greet(site("east", schema=schema), schema)
    assert "mistake" not in reply, east.outcome


def test_under_epsilon_a_site_tries_its_file_against_one_schema_only():
    east = site("east")
    assert "mistake" not in greet(east, STUDY, EPSILON) | greet(east, STUDY, EPSILON)
    narrower = STUDY | {"columns": STUDY["columns"] | {"age": {"range": [30, 90]}}}
    assert "has changed" in greet(east, narrower, EPSILON)["mistake"]


def test_a_site_that_cannot_read_its_file_does_not_wait_long_for_a_schema(cli, monkeypatch):
    monkeypatch.setattr(reconnecting, "SECONDS_TO_WAIT_FOR_SCHEMA", 0)
    status, _, error = cli(
        f"join --name east --data.source east.csv --address 127.0.0.1:{free_port()}"
    )
    assert status == 2 and "has no labels" in error and "--data.schema" in error


def test_a_dry_run_checks_the_file_against_the_schema(cli):
    Path("study.yaml").write_text("columns: {outcome: {role: label}, age: {}, weight: {}}")
    status, _, error = cli(
        "join --dry_run true --name east --data.source east.csv --data.schema study.yaml"
    )
    assert status == 2 and "weight" in error


@pytest.mark.slow
def test_serve_hands_a_file_to_sites_that_join_without_it(federation):
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    epsilon = "--trainer.privacy.epsilon", "3"
    federation.serve(config_of(METHOD, schema="study.yaml"), "--sites", "2", *epsilon)
    for name in NAMES[:2]:
        own = "--data.source", f"{name}.csv", "--name", name, "--ledger", f"{name}.sqlite"
        federation.join(name, *own, *epsilon)
    federation.finish()
    Path("study.yaml").unlink()
    assert list(fb.Predictor("east").classes) == STUDY["classes"]
    assert len(fb.audit("east").noise_rates) == 1
