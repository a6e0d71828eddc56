import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score, recall_score
from torchmetrics.functional.classification import multiclass_calibration_error

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.noise.likelihood import posterior
from tests.own import read_rows, write_patients, write_photos, write_reviews, write_rows
from tests.runs import fit, small_fedbeat, small_fedmd

PLAN = fb.Plan(rounds=4, epochs=3, optimizer="Adam", lr=0.01)
WRONG = set(range(0, 240, 12))


@pytest.fixture
def patients():
    true = write_patients("patients.csv")
    fit(fb.FedAvg(PLAN), fb.FederatedData("patients.csv"), run_dir="run")
    return true


def test_inspect_and_fit_say_what_was_understood(cli):
    write_patients("patients.csv")
    status, inspected, _ = cli("inspect patients.csv")
    assert status == 0
    for fact in ("240 in patients.csv", "north (80)", "number (2), category (1)"):
        assert fact in inspected
    assert not Path("runs").exists()
    _, printed, _ = cli("fit --data.source patients.csv --method FedAvg --method.train.rounds 1")
    assert printed.startswith(inspected.partition("\n ")[0])
    assert "held-out rows, accuracy is" in printed and "test rows" not in printed


@pytest.mark.parametrize("write", [write_patients, write_reviews])
def test_the_default_method_is_auto(cli, monkeypatch, write):
    def refuse(self, method, *_, **__):
        raise fb.UserError(type(method).__name__)

    write("d.csv")
    monkeypatch.setattr(fb.FederatedTrainer, "fit", refuse)
    assert cli("fit --data.source d.csv")[2] == "error: Auto\n"


def test_recall_f1_and_calibration_are_those_of_the_libraries(sites):
    run = fit(fb.FedAvg(fb.Plan(rounds=2)), fb.FederatedData(**sites))
    probabilities, y = fb.Predictor(run).probabilities(sites["test"]), np.load(sites["test"])["y"]
    predicted = probabilities.argmax(1)
    assert run.arrays["class_recall"] == pytest.approx(recall_score(y, predicted, average=None))
    assert run.figure("macro_f1") == pytest.approx(f1_score(y, predicted, average="macro"))
    error = multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(y), 10)
    assert run.figure("calibration_error") == pytest.approx(float(error), abs=1e-4)


def test_predict_takes_a_table_as_it_comes_and_writes_no_formula(patients, cli):
    new = pd.read_csv("patients.csv", keep_default_na=False).drop(columns=["label", "client"])
    new.iloc[:, ::-1].rename(columns=str.upper).to_csv("new.csv", sep=";", decimal=",")
    assert cli("predict run --input new.csv --output out.csv")[0] == 0
    rows = read_rows("out.csv")
    assert [row["label"] for row in rows] == [{"=ill": "'=ill"}.get(t, t) for t in patients]
    assert [row["id"] for row in rows] == list(new["id"])
    assert [row["label"] for row in fb.Predictor("run")(new)] == patients
    _, unseen = fb.Predictor("run")([{"dose": None}, {"dose": 140, "age": None, "ward": "unseen"}])
    assert unseen["label"] == "-1"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict run --input few.csv", "no column ['age', 'ward'], which the model was trained"),
        ("predict run --input few.csv --output few.csv", "Give another --output"),
        ("audit run --output patients.csv", "Give another --output"),
        ("export run --output run/data.onnx", "part of the run"),
        ("export run --client west", "no client 'west'"),
        ("audit nowhere", "not a run folder"),
    ],
)
def test_a_mistake_is_named_and_destroys_nothing(patients, cli, command, message):
    Path("few.csv").write_text("dose\n1\n")
    before = Path("patients.csv").read_bytes()
    status, _, error = cli(command)
    assert (status, message in error) == (2, True), error
    assert (Path("patients.csv").read_bytes(), Path("few.csv").read_text()) == (before, "dose\n1\n")


def test_predict_keeps_a_row_for_an_unreadable_image():
    files = write_photos("photos")
    run = fit(fb.FedAvg(PLAN), fb.FederatedData("photos", clients=2, image_size=8), "MLP")
    Path("photos/a.png").write_text("x")
    rows = fb.Predictor(run)("photos")
    assert rows[0] == {"file": "a.png", "label": None, "confidence": None}
    assert [row["label"] for row in rows[1:]] == [file.parent.name for file in files]
    assert fb.Predictor(run)([Image.open(files[0])])[0]["label"] == "dark"


def test_fedmd_predicts_by_client(sites):
    run = fit(small_fedmd(), fb.FederatedData(**sites, public_share=0.3))
    test = np.load(sites["test"])
    own = {name: fb.Predictor(run, name).probabilities(test["x"]) for name in ("east", "north")}
    for name, probabilities in own.items():
        accuracy = np.mean(probabilities.argmax(1) == test["y"])
        assert accuracy == pytest.approx(run.by_client[name]["collaborate"])
    np.savez("mixed.npz", x=test["x"][:2], client=["north", "east"])
    mixed = fb.Predictor(run).probabilities("mixed.npz")
    np.testing.assert_allclose(mixed, [own["north"][0], own["east"][1]], atol=1e-5)
    with pytest.raises(fb.UserError, match="--client: east, north"):
        fb.Predictor(run)(test["x"])


def test_the_posterior_takes_the_column_of_the_noisy_label():
    transition = torch.tensor([[0.9, 0.1], [0.4, 0.6]])
    belief = posterior(torch.tensor([[0.2, 0.8]]).log(), transition.log().T[[0]])
    assert belief.tolist() == [pytest.approx([0.18 / 0.5, 0.32 / 0.5])]


@pytest.mark.parametrize(
    "method",
    [fb.FedAvg(PLAN), small_fedbeat(threshold=0.6), fb.JointTransition(PLAN, joint=PLAN)],
    ids=lambda method: type(method).__name__,
)
def test_the_audit_puts_the_wrong_labels_first(method):
    true = write_patients("patients.csv")
    audit = fb.audit(fit(method, fb.FederatedData("patients.csv")))
    assert sorted(row["row"] for row in audit.rows) == list(range(240))
    assert {row["row"] for row in audit.rows[:20]} == WRONG
    assert all(row["id"] == f"P{row['row']}" for row in audit.rows)
    assert max(audit.noise_rates, key=audit.noise_rates.get) == "north"
    if isinstance(method, fb.JointTransition):
        assert [row["suggested"] for row in audit.rows] == [true[r["row"]] for r in audit.rows]
        assert audit.noise_rates == pytest.approx({"north": 0.25, "south": 0, "east": 0}, abs=0.03)


def test_a_reviewed_audit_corrects_the_labels(patients, cli):
    assert cli("audit run")[0] == 0
    rows = read_rows("audit.csv")
    for row in rows[:20]:
        row["corrected"] = {"-1": "'=ill", "'=ill": "-1"}[row["label"]]
    rows[-1]["corrected"] = "drop"
    pd.DataFrame(rows).to_csv("audit.csv", sep=";", encoding="utf-8-sig")
    population = load(fb.FederatedData("patients.csv", corrections="audit.csv", holdout=0), 0)
    held = population.pooled
    assert set(range(240)) - set(held.rows.tolist()) == {int(rows[-1]["row"])}
    assert [population.classes[y] for y in held.labels] == [patients[row] for row in held.rows]
    assert "--overwrite" in cli("audit run")[2]
    data = fb.FederatedData("patients.csv", corrections="audit.csv", holdout=0)
    fb.audit(fit(fb.FedAvg(fb.Plan(rounds=1)), data)).write("second.csv")
    again = load(fb.FederatedData("patients.csv", corrections="second.csv", holdout=0), 0)
    assert again.fingerprint == population.fingerprint


def test_an_edited_label_is_a_review_and_follows_its_row(cli):
    write_reviews("d.csv")
    fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv", clients=2), run_dir="run")
    assert cli("audit run")[0] == cli("audit run")[0] == 0
    rows = read_rows("audit.csv")
    rows[0]["label"] = {"good": "bad", "bad": "good"}[rows[0]["label"]]
    write_rows("audit.csv", rows)
    assert "--overwrite" in cli("audit run")[2]
    assert "changes 1 labels" in cli("inspect d.csv --data.corrections audit.csv")[2]
    write_rows("d.csv", read_rows("d.csv")[::-1])
    assert "changes 1 labels" in cli("inspect d.csv --data.corrections audit.csv")[2]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"row": 240, "corrected": "-1"}, "is no row"),
        ({"row": 3, "id": "Q3", "corrected": "-1"}, "Is it the same data"),
        ({"row": 3, "id": "P3", "corrected": "sick"}, "'sick' in line 2 of audit.csv is neither"),
    ],
)
def test_a_correction_that_does_not_fit_is_refused(row, message):
    write_patients("patients.csv")
    write_rows("audit.csv", [row])
    with pytest.raises(fb.UserError, match=message):
        load(fb.FederatedData("patients.csv", corrections="audit.csv"), 0)


def test_the_report_shows_samples_only_when_asked_and_as_text(cli):
    write_rows("d.csv", [{"text": f"<script>{n % 2}", "label": n % 2} for n in range(20)])
    fit(fb.FedAvg(fb.Plan(rounds=1)), fb.FederatedData("d.csv", clients=2), run_dir="run")
    assert cli("report run --output plain.html")[0] == cli("report run --gallery 3")[0] == 0
    assert "script" not in Path("plain.html").read_text()
    page = Path("report.html").read_text()
    assert (page.count("&lt;script&gt;"), page.count("<script")) == (3, 0)


def run_onnx(x):
    return onnxruntime.InferenceSession("model.onnx").run(None, {"input": x})[0]


def test_an_exported_table_model_follows_its_own_description(patients, cli):
    assert cli("export run")[0] == 0
    about, rows = json.loads(Path("model.json").read_text()), read_rows("patients.csv")

    def slots(cell, categories):
        return [cell == each for each in categories] if categories else [float(cell or "nan")]

    columns = about["preprocessing"]["columns"]
    x = [[s for c in columns for s in slots(row[c["name"]], c["categories"])] for row in rows]
    predictor = fb.Predictor("run")
    assert about["classes"] == predictor.classes
    expected = predictor.probabilities("patients.csv")
    np.testing.assert_allclose(run_onnx(np.float32(x)), expected, atol=1e-5)


def test_an_exported_image_model_takes_pixels(sites):
    run, x = fit(fb.FedAvg(PLAN), fb.FederatedData(**sites)), np.load(sites["test"])["x"]
    fb.export(run, "model.onnx")
    np.testing.assert_allclose(run_onnx(x), fb.Predictor(run).probabilities(x), atol=1e-4)


@pytest.mark.parametrize("network", ["TextBag", "TextMLP", "TextLSTM"])
@pytest.mark.slow
def test_an_exported_text_model_takes_any_length(network):
    write_reviews("reviews.csv")
    data = fb.FederatedData("reviews.csv", clients=2, text=fb.Text(vocabulary_size=50))
    run, texts = fit(fb.FedAvg(PLAN), data, network), ["fine", "awful sad " * 8]
    fb.export(run, "model.onnx")
    tokens = fb.Description.from_plain(run.data["description"]).tokenizer(texts)
    theirs = run_onnx(tokens.take(torch.arange(2)).numpy())
    np.testing.assert_allclose(theirs, fb.Predictor(run).probabilities(texts), atol=1e-4)
