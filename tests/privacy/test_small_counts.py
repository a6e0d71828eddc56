"""What fewer than ten rows hold is in no message, shared file or model."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.cli.sites import build_method
from fedbeat.data.description.exchange import describe
from fedbeat.data.description.small_counts import count_holders
from fedbeat.data.pipeline import load
from fedbeat.settings import plain
from fedbeat.sites.address import Address
from fedbeat.sites.consent import Consent
from fedbeat.sites.coordinator import Coordinator
from fedbeat.sites.dry_run import connect_in_process
from fedbeat.sites.site import Site, introduce
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.wire import to_bytes
from tests.runs import fit

SITES = ("east", "north", "south")
NAME, WORD, VALUE = "Quennell", "zygomycosis", 7654.321
SECRETS = [
    *(text.encode() for text in (NAME, NAME.lower(), WORD, str(VALUE)[:-1])),
    *(kind(VALUE).tobytes() for kind in (np.float32, np.float64)),
]
TRAINER = partial(fb.FederatedTrainer, "cpu", 1, progress=False)


def table(seed=0, count=90):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"dose": random.normal(size=count).round(3) * 100 + 7000})
    rows["doctor"] = random.choice(["common", "usual"], count, p=[0.7, 0.3])
    return rows.assign(label=np.where(rows.dose > 7000, "yes", "no"))


def texts(seed=0, count=60):
    labels = np.random.default_rng(seed).choice(["no", "yes"], count)
    return pd.DataFrame({"text": [f"says {y} on day {at}" for at, y in enumerate(labels)]}).assign(
        label=labels
    )


def write_sites(kind):
    """North has the secrets, in nine rows. Each site has four rows of the doctor `shared`."""
    Path("all").mkdir()
    for seed, site in enumerate(SITES):
        rows = table(seed) if kind == "table" else texts(seed)
        if kind == "table":
            rows.loc[10:13, "doctor"] = "shared"
        if site == "north" and kind == "table":
            rows.loc[:8, ["doctor", "dose"]] = NAME, VALUE
        elif site == "north":
            rows.loc[:8, "text"] += f" {WORD}"
        rows.to_csv(f"all/{site}.csv", index=False)


class Overheard(Site):
    def answer(self, message):
        reply = super().answer(message)
        with Path("messages").open("ab") as file:
            file.write(to_bytes(message) + to_bytes(reply))
        return reply


def serve(privacy):
    own, sites = plain({"method": fb.Auto(), "network": None}), []
    for name in SITES:
        data, consent = fb.FederatedData(f"all/{name}.csv"), Consent(None, None, Path("ledger"))
        classes, folder = introduce(data, name, None)[1], SiteFolder(Path(name), name)
        sites.append(Overheard(folder, classes, data, TRAINER, own, [], build_method, consent))
    coordinator = Coordinator(
        Address.parse("127.0.0.1:1"), 3, None, 60, 99, partial(connect_in_process, sites)
    )
    data = fb.FederatedData("unread", holdout=0)
    return coordinator.serve(
        TRAINER(privacy=privacy), fb.Auto(), data, None, 0, Path("coordinator")
    )


def leaks_in(*places):
    paths = [path for place in map(Path, places) for path in (place, *place.rglob("*"))]
    contents = {path: path.read_bytes() for path in paths if path.is_file()}
    assert contents
    return [(path, each) for path, held in contents.items() for each in SECRETS if each in held]


@pytest.mark.parametrize(
    ("kind", "secure"),
    [("table", False), ("text", False), pytest.param("table", True, marks=pytest.mark.slow)],
)
def test_a_rare_name_word_or_value_never_leaves_its_site(kind, secure):
    write_sites(kind)
    assert leaks_in("all/north.csv")
    run = serve(fb.Privacy(secure=True) if secure else None)
    fb.export(run, "shared/model.onnx")
    assert leaks_in("messages", "coordinator", "east", "south", "shared") == []
    record = Path("north/privacy/record.txt").read_text()
    assert record.count("of hashed names and words") == 1  # No stage's counts are called that.
    if kind == "table":
        assert run.data["description"]["columns"][1]["categories"] == ["common", "shared", "usual"]
        assert "doctor: common, shared, usual" in record


def test_a_simulation_keeps_them_out_of_its_folder_and_export():
    write_sites("table")
    fb.export(
        fit(fb.Auto(), fb.FederatedData("all", holdout=0), run_dir="run"), "shared/model.onnx"
    )
    assert leaks_in("run", "shared") == []
    notes = json.loads(Path("shared/model.json").read_text())["preprocessing"]
    assert [column["fallback"] for column in notes["columns"]] == [None, "common"]
    least = min(table(seed).dose.min() for seed in range(3))
    assert notes["columns"][0]["span"] == [least // 100 * 100, 7700]


@pytest.mark.parametrize("method", [fb.Auto(), fb.FedAvg(fb.Plan(rounds=2))], ids=["auto", "bag"])
def test_a_model_cannot_tell_a_rare_word_from_one_that_nobody_wrote(method):
    write_sites("text")
    predictor = fb.Predictor(fit(method, fb.FederatedData("all", holdout=0), run_dir="run"))
    rare, unwritten, common = predictor.probabilities([f"says {w}" for w in (WORD, "qq", "yes")])
    assert rare.tolist() == unwritten.tolist() != common.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_no_input_and_no_rest_of_a_column_singles_out_a_few_rows(seed):
    """Such a direction of the inputs' second moments would hold those rows whole."""
    random, rows = np.random.default_rng(seed), table(seed, 200)
    for column, values in [
        ("doctor", [np.nan, "a", "b"]),
        ("dose", [np.nan]),
        ("ward", ["x", "y", np.nan]),
        ("drug", [1, 2.5, np.nan]),
    ]:
        rows[column] = rows.get(column, "z" if column == "ward" else 0.0)
        for value in values:
            rows.loc[random.choice(200, random.choice([0, 1, 4, 9, 12, 40])), column] = value
    rows.to_csv("d.csv", index=False)
    population = load(fb.FederatedData("d.csv", clients=3, holdout=0), 0)
    described = describe(population)
    ((raw, _),) = population.as_described(described).pooled.batches(200)
    slots = raw.split([column.width for column in described.columns], 1)
    rests = [own.sum(1) for own, c in zip(slots, described.columns, strict=True) if c.categories]
    for direction in (*described.prepare(raw).T, *rests):
        unusual = 200 - max(Counter(direction.tolist()).values())
        assert unusual == 0 or unusual >= 10


def test_a_patient_counts_once_however_many_visits():
    rows = table(count=300).assign(patient=np.arange(300) // 12)
    rows.loc[:107, "doctor"] = NAME  # Nine patients.
    rows.loc[:107, "dose"] = VALUE
    rows.to_csv("d.csv", index=False)
    described = describe(load(fb.FederatedData("d.csv", holdout=0), 0))
    assert described.columns[1].categories == ["common", "usual"]
    assert abs(described.scales[0][1] - VALUE) > 1


@pytest.mark.parametrize("others", [0.0, 2.5, np.nan])
@pytest.mark.parametrize("patients", [1, 9, 10])
def test_a_patient_counts_once_however_many_values(patients, others):
    rows = table(count=360).assign(patient=np.arange(360) // 12, drug=others)
    rows.loc[rows.patient < patients, "drug"] = 10 * 1.5 ** (rows.index.to_series() % 12)
    rows.to_csv("d.csv", index=False)
    described = describe(load(fb.FederatedData("d.csv", group_column="patient", holdout=0), 0))
    assert list(described.withheld) == ["drug"] * (patients < 10)


def test_holders_are_counted_as_sets_of_groups_are():
    values, groups = np.random.default_rng(0).integers(12, size=(2, 100))
    assert count_holders(values, groups) == {v: len(set(groups[values == v])) for v in values}
    assert count_holders(values, None) == Counter(values.tolist())


def test_a_column_of_names_is_left_out_and_the_user_is_told(cli):
    rows = table().assign(doctor=[f"{NAME} {number // 4}" for number in range(90)])
    rows.to_csv("d.csv", index=False)
    status, _, error = cli("inspect d.csv")
    assert (status, "fewer than 10 rows or groups: doctor" in error) == (0, True)
    status, _, error = cli("inspect d.csv --data.ignore [dose]")
    assert (status, "No column is left to learn from" in error) == (2, True)
