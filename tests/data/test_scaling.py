"""No cell and no client ruins a table's scaling, and new rows are read as the first were."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.description.anomalies import find_client_anomalies
from fedbeat.data.description.exchange import describe
from fedbeat.data.pipeline import load
from tests.runs import fit

SHORT = fb.FedAvg(fb.Plan(rounds=3, epochs=3, optimizer="Adam", lr=0.01))


def doses(count=400):
    random = np.random.default_rng(0)
    label = random.integers(2, size=count)
    dose = (4 * label + random.normal(size=count)).round(3) + 10
    return pd.DataFrame({"dose": dose, "label": label, "client": np.arange(count) % 4})


def saved(table, name="d.csv"):
    table.to_csv(name, index=False)
    return name


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-5e-6, 1e-7), (1.7e9, 20), (1.7e12, 1e3)])
def test_the_scaling_is_that_of_the_pooled_quantiles_however_rows_are_shared(centre, spread):
    table = doses(2000).assign(dose=np.random.default_rng(1).normal(centre, spread, 2000))
    found = [
        describe(load(fb.FederatedData(saved(table.assign(client=owners)), holdout=0), 0)).scales
        for owners in (0, table.dose.rank() // 300)
    ]
    assert found[0] == found[1]
    median = table.dose.median()
    assert found[0][0][1] == pytest.approx(median, rel=0, abs=0.25 * spread)
    assert found[0][0][2] == pytest.approx(1.48 * (table.dose - median).abs().median(), rel=0.15)


def test_an_outlier_is_named_and_does_no_harm(caplog):
    table = doses()
    table.loc[5, "dose"] = 99999
    assert fit(SHORT, fb.FederatedData(saved(table))).figure("holdout_agreement") > 0.9
    assert "'dose' has values far outside" in caplog.text and "99999 in line 7" in caplog.text


@pytest.mark.parametrize("clients", [2, 4])
def test_a_client_in_another_unit_is_named_and_no_label_is_blamed(caplog, clients, monkeypatch):
    # As in a run of an earlier release, which did not stop.
    monkeypatch.setattr("fedbeat.federation.trainer.check_clients", lambda *_, **__: None)
    table = doses().assign(client=np.arange(400) % clients, other=np.arange(400) % 7 + 0.5)
    table.loc[table.client == 0, "dose"] *= 1000
    table.loc[table.client == 1, "other"] = np.nan
    rates = fb.audit(fit(SHORT, fb.FederatedData(saved(table)))).noise_rates
    assert "'other' is empty at client 1" in caplog.text and "is far from the others" in caplog.text
    assert clients == 2 or (np.isnan(rates.pop("0")) and max(rates.values()) < 0.1)


def test_gaps_and_timestamps_are_learnt_and_exported():
    table = doses()
    table["dose"] = table.dose.mask((table.index % 3 == 0) & (table.label == 1))
    table["time"] = 1_700_000_000 + 30 * table.label + table.index % 30
    for columns in (["time"], ["gap"]):
        table["gap"] = np.where(table.label, np.nan, table.index % 5 + 0.5)
        run = fit(SHORT, fb.FederatedData(saved(table), features=columns))
        assert run.figure("holdout_agreement") > 0.9
    run = fit(SHORT, fb.FederatedData("d.csv"))
    fb.export(run, "m.onnx")
    columns = json.loads(Path("m.json").read_text())["preprocessing"]["columns"]
    x = np.stack([table[c["name"]] - c["origin"] for c in columns], 1).astype(np.float32)
    (theirs,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x})
    np.testing.assert_allclose(theirs, fb.Predictor(run).probabilities(table), atol=1e-4)


def test_test_data_and_new_rows_are_read_alike_and_warn_alike(caplog):
    table = doses().assign(ward="North")
    table["member"] = np.where(table.label, "TRUE", "FALSE")
    other = table.assign(member=table.label == 1, ward="north ").drop(columns="client")
    other.loc[0, ["dose", "ward"]] = 500, "South"
    test = saved(other.assign(member=table.label), "t.csv")
    run = fit(SHORT, fb.FederatedData(saved(table), test, features=["dose", "ward", "member"]))
    warnings = [each.split(":")[0] for each in caplog.messages if "column" in each]
    assert run.test_accuracy > 0.99 and len(warnings) == 2
    assert "count as gaps: 'South'." in caplog.text and "500 in line 2 of t.csv" in caplog.text
    caplog.clear()
    predictor = fb.Predictor(run)
    np.testing.assert_array_equal(predictor.probabilities(other), predictor.probabilities("t.csv"))
    assert [each.split(":")[0] for each in caplog.messages] == 2 * warnings


def test_a_text_and_the_columns_beside_it_are_used_together(caplog):
    table, words = doses(600), np.random.default_rng(1).choice(["good", "bad", "so-so"], 600)
    table["text"] = [f"{word} {number}" for number, word in enumerate(words)]
    table["label"] = np.where(words == "so-so", table.label, words == "good")
    run = fit(SHORT, fb.FederatedData(saved(table)))
    assert run.figure("holdout_agreement") > 0.9
    rows = [{"text": "so-so", "dose": 10}, {"text": "so-so", "dose": 14}, {"text": "good"}]
    assert [each["label"] for each in fb.Predictor(run)(rows)] == ["0", "1", "1"]
    assert fb.Predictor(run)(["bad"])[0]["label"] == "0"
    fb.Predictor(run)(saved(table[["text"]], "new.csv"))
    assert "lacks the columns ['dose']" in caplog.text


@pytest.mark.parametrize("is_true", [False, True])
def test_a_client_with_one_label_is_outvoted_unless_that_is_its_class(caplog, is_true):
    random = np.random.default_rng(0)
    true = np.concatenate(
        [random.integers(4, size=300), random.integers(1 if is_true else 4, size=400)]
    )
    table = pd.DataFrame(3 * np.eye(4)[true] + random.normal(size=(700, 4)), columns=list("wxyz"))
    table["client"] = np.repeat(list("abc"), [150, 150, 400])
    table["label"] = np.where(table.client == "c", 0, true)
    method = fb.JointTransition(joint=fb.Plan(rounds=6, optimizer="Adam", lr=0.002))
    run = fit(method, fb.FederatedData(saved(table)), trainer={"devices": 1})
    assert ("Client c labels everything '0'" in caplog.text) != is_true
    rates = fb.audit(run).noise_rates
    assert rates["c"] == pytest.approx(0 if is_true else 0.75, abs=0.1)
    if not is_true:
        assert (fb.Predictor(run).probabilities(table).argmax(1) == true).mean() > 0.9
        assert rates["a"] < 0.1


def test_many_zeros_just_beside_the_median_leave_a_spread_and_blame_no_client():
    values = np.random.default_rng(0).exponential(size=400) ** 3 * (np.arange(400) % 100 > 48)
    table = doses().assign(dose=values, client=np.arange(400) % 20)
    population = load(fb.FederatedData(saved(table), holdout=0), 0)
    description = describe(population)
    assert description.scales[0][2] > np.median(values[values > 0]) / 3
    assert not any(
        each.spoils_predictions for each in find_client_anomalies(population, description)
    )
