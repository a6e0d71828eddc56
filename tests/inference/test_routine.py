"""After the first model: adapting it, reviewing labels, updating it, and a team's report."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.inference.trained_model import TrainedModel
from tests.hospitals import patients, write_hospitals
from tests.own import read_rows, write_patients, write_reviews, write_rows
from tests.runs import Wiretap, fit

LINEAR = fb.Auto(trees=False, correct=False)
PLAN = fb.Plan(rounds=3, epochs=3, optimizer="Adam", lr=0.01)


def test_only_the_client_that_differs_leaves_the_joint_model(cli):
    write_hospitals(Path("sites"))
    run = fit(LINEAR, fb.FederatedData("sites"), run_dir="r")
    new = patients(500, np.random.default_rng(1), sicker=4)
    before = fb.Predictor(run, "va").probabilities(new)
    status, output, _ = cli("adapt r")
    assert status == 0 and "too few rows to compare at all" in output
    choices = fb.adapt(run)
    assert choices["switzerland"].kept == "joint" and not choices["switzerland"].gain
    assert choices["va"].kept != "joint" and choices["va"].rows == 60
    assert choices["va"].gain["adapted"].low > 0
    after, is_ill = fb.Predictor(run, "va").probabilities(new), (new.label == "yes").to_numpy(int)
    assert (
        np.log(after[range(500), is_ill]).mean() > np.log(before[range(500), is_ill]).mean() + 0.1
    )
    np.testing.assert_array_equal(fb.Predictor(run).probabilities(new), before)
    assert cli("export r --client va")[0] == 0
    slots = np.array([[50, 1, 140, 240, 0, 0, 1]], "f4")
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"input": slots})[0]
    row = {"age": 50, "sex": 1, "thalach": 140, "chol": 240, "cp": "typical"}
    np.testing.assert_allclose(exported, fb.Predictor(run, "va").probabilities([row]), atol=1e-4)


def test_a_network_is_compared_on_held_out_rows_alone_and_changed_data_is_refused():
    write_patients("d.csv")
    data = fb.FederatedData("d.csv", holdout=0.4, client_test_share=0.2)
    run = fit(fb.FedAvg(PLAN), data)
    held_out = {name: len(own.holdout) for name, own in load(data, 0).clients.items()}
    assert {name: own.rows for name, own in fb.adapt(run).items()} == held_out
    alone = fb.Run(run.path / "adapted/clients/north/alone")
    assert (
        list(alone.data["clients"]) == ["north"] and alone.config["method"] == run.config["method"]
    )
    write_patients("d.csv", count=243)
    with pytest.raises(fb.UserError, match="has changed since the run"):
        fb.adapt(run)


def test_a_confirmed_label_leaves_the_audit_for_good_and_its_row_may_move(cli):
    write_patients("d.csv")
    fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv"), run_dir="first")
    assert cli("audit first --with_inputs true")[0] == 0
    lines, rows = read_rows("audit.csv"), {row["id"]: row for row in read_rows("d.csv")}
    assert all(float(each["dose"]) == float(rows[each["id"]]["dose"]) for each in lines)
    confirmed = {each["id"] for each in lines[:5]}
    write_rows("checked.csv", [{**each, "corrected": each["label"]} for each in lines[:5]])
    write_rows("d.csv", [{**rows["P1"], "id": "new", "dose": 99}, *list(rows.values())[::-1]])
    for name, corrections in (("second", "checked.csv"), ("third", "second.csv")):
        fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv", corrections=corrections), run_dir=name)
        assert cli(f"audit {name} --output {name}.csv")[0] == 0
        lines = read_rows(f"{name}.csv")
        assert {each["id"] for each in lines if each["corrected"]} == confirmed
        assert confirmed.isdisjoint(each["id"] for each in lines[:100])
    assert cli("audit third --output third.csv")[0] == 0  # It holds no new verdict.


@pytest.mark.parametrize(
    ("ids", "cells", "rows"),
    [
        (["007", "8", "9"], ["9", "7"], [2, 0]),
        (["a", "b", "c"], ["c", "gone", "a"], [2, 0]),
        (["1", "1", "2"], ["2", "1"], [2, 0]),
        (["123456789012345", "223456789012345", "3"], ["1.23457E+14"], [0]),
        (["223456789012345", "123456789012345", "3"], ["1.23457E+14"], "saved as text"),
    ],
)
def test_corrections_match_by_id_as_a_spreadsheet_leaves_it(ids, cells, rows):
    owners = ["north", "south", "north"]
    table = {"id": ids, "client": owners, "dose": [1.5, 2.5, 3.5], "label": ["x", "y", "x"]}
    pd.DataFrame(table).to_csv("d.csv", index=False)
    lines = [
        {"row": at, "id": c, "client": "north", "corrected": "y"} for at, c in enumerate(cells)
    ]
    write_rows("c.csv", lines)
    data = fb.FederatedData("d.csv", corrections="c.csv", holdout=0)
    if isinstance(rows, str):
        with pytest.raises(fb.UserError, match=rows):
            load(data, 0)
    else:
        assert load(data, 0).checks.is_checked.nonzero()[:, 0].tolist() == sorted(rows)


@pytest.mark.parametrize("method", [fb.Auto(trees=False), fb.JointTransition(PLAN, PLAN)])
def test_training_trusts_confirmed_labels_that_it_would_otherwise_overrule(method):
    random = np.random.default_rng(0)
    true, is_rare = random.integers(2, size=500), np.arange(500) < 30
    x = np.column_stack([4 * true + random.normal(size=500), is_rare])
    labels = true ^ (random.random(500) < np.where(is_rare, 0.3, 0.25))
    np.savez("d.npz", x=x.astype("f4"), y=labels)
    write_rows("c.csv", [{"row": row, "corrected": labels[row]} for row in range(30)])
    losses = []
    for corrections in (None, "c.csv"):
        run = fit(method, fb.FederatedData("d.npz", clients=2, holdout=0, corrections=corrections))
        found = fb.Predictor(run).probabilities(x[:30].astype("f4"))
        losses.append(-np.log(found[range(30), labels[:30]]).mean())
    assert losses[1] < 0.8 * losses[0]


def test_an_update_starts_where_the_old_model_ended_despite_a_new_class_and_category(cli):
    write_patients("old.csv", classes=("b", "c"))
    old = fit(fb.FedAvg(PLAN), fb.FederatedData("old.csv"), run_dir="old", seed=3)
    rows = read_rows("old.csv")
    more = [
        {**row, "id": f"N{at}", "ward": "0", "client": "west", "label": "a"}
        for at, row in enumerate(rows[:3])
    ]
    write_rows("new.csv", more + rows)
    tap = Wiretap()
    new = fit(fb.FedAvg(), fb.FederatedData("new.csv"), callbacks=[tap], init_from="old", seed=3)
    assert new.figure("rounds") == fb.FedAvg().train.rounds // 3
    assert new.config["method"]["init_args"]["train"]["rounds"] == fb.FedAvg().train.rounds
    start = TrainedModel(new).network()
    sent = tap.of("train", "train")[0][1].tensors
    start.load_state_dict({name.removeprefix("network."): each for name, each in sent.items()})
    described = TrainedModel(new).description
    inputs = load(fb.FederatedData("new.csv"), 3).as_described(described).pooled.inputs
    with torch.no_grad():
        beliefs = start(described.prepare(inputs.take(torch.arange(3, 243))))[:, 1:].softmax(1)
    np.testing.assert_allclose(beliefs, fb.Predictor(old).probabilities("old.csv"), atol=0.05)

    status, output, _ = cli("fit --init_from old --data.source new.csv --run_dir again")
    assert status == 0 and "not clearly different" in output and "leaves out" not in output
    assert fb.Run("again").config["method"] == old.config["method"]
    assert cli("fit --run_dir again")[0] == 0
    assert "which the old model trained on" in cli("fit --init_from old --seed_everything 4")[1]
    assert "another network" in cli("fit --init_from old --network MLP --network.hidden [3]")[2]
    assert "new --run_dir" in cli("fit --init_from old --run_dir old")[2]


def test_an_update_of_the_default_on_texts_is_compared_with_the_old_model(cli):
    write_reviews("d.csv", count=200)
    assert (
        cli("fit --data.source d.csv --data.clients 2 --method.correct false --run_dir old")[0] == 0
    )
    write_rows(
        "d.csv", read_rows("d.csv") + [{"text": f"so so {n}", "label": "meh"} for n in range(200)]
    )
    assert "The new one is better" in cli("fit --init_from old")[1]


def test_a_teams_report_leads_with_quality_and_works_without_the_data(cli):
    write_hospitals(Path("sites"))
    test = patients(400, np.random.default_rng(1))
    test.to_csv("test.csv", index=False)
    rows = pd.read_csv("sites/va.csv")
    rows.loc[0, "chol"] = 99999
    rows.to_csv("sites/<b>va.csv", index=False)
    Path("sites/va.csv").unlink()
    fit(LINEAR, fb.FederatedData("sites", "test.csv"), run_dir="r")
    assert cli("report r")[0] == 0
    page = Path("report.html").read_text()
    titles = [unescape(each) for each in re.findall("<h2[^>]*>(.*)</h2>", page)]
    assert titles[0] == "How good the model is"
    assert {"Wrong labels", "Each client's own result", "Findings about the data"} < set(titles)
    assert "99999" in page and "&lt;b&gt;va" in page and "<b>va" not in page
    Path("sites").rename("gone")
    assert "only what the run folder holds" in cli("report r")[2]
    assert "out-of-fold rows" in Path("report.html").read_text()


def test_a_verdict_never_moves_to_another_row(caplog):
    def checked(lines):
        write_rows("c.csv", lines)
        return load(fb.FederatedData("sites", corrections="c.csv", holdout=0), 0)

    def write(with_ids):
        for name, count in (("a", 9), ("b", 6)):
            rows = [{"dose": at + 0.5, "label": "xy"[at % 2]} for at in range(count)]
            ids = [{"id": f"p{at + 5 * (name == 'a')}"} if with_ids else {} for at in range(count)]
            write_rows(f"sites/{name}.csv", [i | r for i, r in zip(ids, rows, strict=True)])

    Path("sites").mkdir()
    write(with_ids=True)
    lines = [{"client": "a", "id": f"p{n}", "label": "", "corrected": "drop"} for n in (1, 5)]
    population = checked([*lines, {"client": "b", "id": "p0", "label": "y", "corrected": ""}])
    assert population.dropped == [0] and population.checks.is_checked.sum() == 1
    assert "no verdict but another `label`" in caplog.text
    write(with_ids=False)
    with pytest.raises(fb.UserError, match=r"no longer in b\.csv"):
        checked([{"row": 6, "file": "b.csv", "corrected": "x"}])
    with pytest.raises(fb.UserError, match="no longer have the label"):
        checked([{"row": row, "label": "y", "corrected": "drop"} for row in (0, 2, 4)])
