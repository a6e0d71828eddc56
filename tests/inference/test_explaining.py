"""`explain`, `predict --reasons` and the report's effects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.data.inputs.tabular import Column
from fedbeat.inference.explaining.effects import choose_grid, explain_with_effects
from fedbeat.inference.explaining.importance import summarize_rises
from fedbeat.inference.explaining.probe import Probe
from fedbeat.inference.explaining.unseen_rows import draw_unseen_rows
from fedbeat.inference.run_data import load_run_data
from fedbeat.inference.trained_model import TrainedModel
from tests.own import read_rows, write_reviews
from tests.sites.test_outcomes_at_sites import site
from tests.sites.test_privacy import SECURE, serve

WARD_EFFECTS = {"a": -1.5, "b": 0.0, "c": 1.5}


def make_table(kind="number", count=400, seed=0):
    """The outcome rises with `dose`, and less so with the column `=Ward`."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "client": random.choice(["north", "south"], count),
            "noise": random.normal(size=count),
            "=Ward": random.choice(list(WARD_EFFECTS), count),
            "dose": random.uniform(40, 60, count),
        }
    )
    score = (table.dose - 50) / 2 + table["=Ward"].map(WARD_EFFECTS) + random.normal(0, 0.3, count)
    if kind == "survival":
        return table.assign(time=100 * np.exp(-score / 3), event=random.random(count) < 0.8)
    labels = {
        "number": score,
        "classes": np.where(score > 0, "yes", "no"),
        "labels": np.where(score > 0, "high|any", "any"),
    }
    return table.assign(label=labels[kind])


def fit(folder, kind="number", method=None, network=None, personal=None, **options):
    make_table(kind).to_csv(folder / "train.csv", index=False)
    data = fb.FederatedData(folder / "train.csv", target=kind, **{"holdout": 0.3, **options})
    trainer = fb.FederatedTrainer("cpu", 1, progress=False, personal=personal)
    return trainer.fit(method or fb.Auto(trees=False), data, network, run_dir=folder / "run")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("number"))


def test_the_file_ranks_whole_columns_and_shows_their_noise(run, cli):
    status, output, _ = cli("explain", run.path, "--output why.csv")
    dose, ward, noise = read_rows("why.csv")
    assert status == 0
    assert f"{run.data['description']['held_out']} held-out rows" in output
    assert [key.lstrip("\ufeff") for key in dose][:2] == ["column", "importance"]
    assert (dose["column"], ward["column"], noise["column"]) == ("dose", "'=Ward", "noise")
    assert float(ward["low"]) > 0
    assert float(noise["low"]) <= 0 <= float(noise["high"])


def test_the_output_repeats_and_an_edited_file_is_kept(run, cli):
    cli("explain", run.path)
    first = Path("why.csv").read_bytes()
    assert cli("explain", run.path)[0] == 0
    assert Path("why.csv").read_bytes() == first
    Path("why.csv").write_text("notes")
    assert cli("explain", run.path)[0] == 2
    assert Path("why.csv").read_text() == "notes"


def test_given_rows_that_the_model_trained_on_are_left_out(run):
    held_out = run.data["description"]["held_out"]
    explanation = fb.explain(run, test=run.config["data"]["source"])
    assert explanation.rows_name == f"{held_out} test rows"


def test_changed_data_is_refused(run):
    make_table(seed=1).to_csv("other.csv", index=False)
    with pytest.raises(fb.UserError, match="has changed"):
        fb.explain(run, "other.csv")


def test_reasons_are_the_terms_of_the_true_model(run):
    rows = [{"dose": 58, "=Ward": "a", "noise": 0}, {"dose": 50.5, "=Ward": "c", "noise": 1}]
    predictor = fb.Predictor(run)
    first, second = predictor(rows, reasons=2)
    assert (first["effect_on"], first["reason_1"], first["reason_2"]) == ("value", "dose", "=Ward")
    assert (first["effect_1"], first["effect_2"]) == pytest.approx((4, -1.5), abs=0.5)
    assert (second["reason_1"], second["effect_1"]) == ("=Ward", pytest.approx(1.5, abs=0.2))
    assert predictor(rows[1:], reasons=2)[0]["effect_1"] == second["effect_1"]
    assert "reason_4" not in predictor(rows, reasons=1000)[0]


def test_the_usual_category_is_no_reason_and_a_regression_says_which_rows_explain_it(cli):
    is_icu, table = np.arange(400) < 40, make_table()[["client", "noise", "dose"]]
    label = table.dose / 2 + 10 * is_icu + table.noise.to_numpy()[::-1] / 10
    table.assign(ward=np.where(is_icu, "icu", "general"), label=label).to_csv("a.csv", index=False)
    cli("fit --data.source a.csv --data.target number --method GLM --run_dir run")
    rows = [{"dose": 57, "ward": ward, "noise": 0} for ward in ("general", "icu")]
    general, icu = fb.Predictor("run")(rows, reasons=2)
    assert (general["reason_2"], general["effect_2"]) == ("ward", pytest.approx(-1, abs=0.05))
    assert (icu["reason_1"], icu["effect_1"]) == ("ward", pytest.approx(9, abs=0.05))
    output = cli("explain run")[1]
    assert "400 training rows" in output and "The model trained on them" in output


@pytest.mark.slow
def test_a_client_gets_the_explanation_of_the_model_that_adapt_kept(cli):
    """The outcome rises with the dose in the north and falls with it in the south."""
    table = make_table()
    slope = np.where(table.client == "north", 1, -1)
    table.assign(label=slope * (table.dose - 50) + table.label / 9).to_csv("a.csv", index=False)
    data = fb.FederatedData("a.csv", target="number", holdout=0.3)
    run = fb.FederatedTrainer("cpu", 1).fit(fb.Auto(trees=False), data, run_dir="run")
    fb.adapt(run)
    assert "give --client" in cli("explain run")[2]
    joint = {found.column: found for found in fb.explain(run).importances}
    adapted = fb.explain(run, client="south").importances[0]
    assert adapted.column == "dose" and adapted.low > 10 * abs(joint["dose"].importance)


def test_effects_follow_the_true_model(run):
    model = TrainedModel(run)
    dose, ward, *_ = explain_with_effects(model, load_run_data(model)).effects
    assert np.polyfit(dose.points, dose.curves["value"], 1)[0] == pytest.approx(0.5, abs=0.05)
    assert ward.names == ["a", "b", "c"]
    assert np.diff(ward.curves["value"]) == pytest.approx([1.5, 1.5], abs=0.2)


def regress_number(rows):
    rows.to_csv("rows.csv", index=False)
    data = fb.FederatedData("rows.csv", target="number")
    return fb.FederatedTrainer("cpu", 1, progress=False).fit(fb.GLM(), data, run_dir="run")


def test_an_effect_averages_over_both_arms_of_alternating_rows():
    x, is_treated = np.random.default_rng(0).normal(size=1000).round(3), np.arange(1000) % 2
    rows = pd.DataFrame({"arm": is_treated, "x": x, "label": 10 * is_treated + x + x[::-1] / 10})
    model = TrainedModel(regress_number(rows))
    effects = explain_with_effects(model, load_run_data(model)).effects
    (effect,) = (effect for effect in effects if effect.column == "x")
    assert effect.curves["value"] == pytest.approx(5 + np.array(effect.points), abs=0.6)


def test_a_columns_gaps_lend_no_weight_to_its_rarer_categories():
    wards = [*np.repeat(list("ABCDEFGH"), 60), *["icu"] * 20, *[None] * 500]
    rows = pd.DataFrame({"ward": wards, "x": np.random.default_rng(0).normal(size=1000).round(3)})
    rows["label"] = 10 * (rows.ward == "icu") + rows.x + rows.x.to_numpy()[::-1] / 10
    predict = fb.Predictor(regress_number(rows))
    usual, rare = predict([{"ward": "A", "x": 1}, {"ward": "icu", "x": 1}], reasons=1)
    assert usual["reason_1"] == "x"
    assert (rare["reason_1"], rare["effect_1"]) == ("ward", pytest.approx(10, abs=0.1))


def test_a_grid_shows_nothing_that_fewer_than_ten_rows_hold():
    values = np.r_[np.linspace(20.37, 79.61, 200), np.full(9, 5000.0), np.nan]
    assert choose_grid(Column("age"), values).tolist() == list(range(25, 80, 5))
    codes = np.repeat([0.0, 1.0, 2.0], [30, 9, 10])
    assert choose_grid(Column("ward", ["a", "b", "c"]), codes).tolist() == [0, 2]
    assert not len(choose_grid(Column("age"), np.arange(15.0)))


@pytest.mark.parametrize(("slope", "visits"), [(0, 1), (1, 1), (0, 5)])
def test_the_error_is_the_spread_of_importance_over_samples(slope, visits):
    """The model predicts x, and the outcome is slope · x plus noise. Visits repeat a row."""
    found, units = [], torch.arange(100).repeat_interleave(visits)
    for _ in range(300):
        x, noise = torch.randn(2, 100)[:, units]
        y, donors = slope * x + noise, torch.rand(2, len(x)).argsort(1)
        found.append(summarize_rises("x", (y - x[donors]) ** 2 - (y - x) ** 2, donors, units))
    spread = np.std([one.importance for one in found])
    assert np.mean([one.error for one in found]) == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize(("classes", "is_packed"), [(2, True), (3, False)])
def test_trees_give_the_outputs_of_a_whole_pass(classes, is_packed):
    blend = fb.Blend([5], classes, trees=7, depth=3, features=4, bins=16, is_packed=is_packed)
    blend.coding.copy_(torch.block_diag(torch.eye(3), torch.tensor([[1.0], [-0.5]])))
    blend.edges.copy_(torch.randn(4, 15).sort().values)
    blend.features.random_(1, 4)  # No tree looks at the first feature.
    blend.goes_right.random_(256 if is_packed else 2)
    blend.leaves.normal_()
    inputs = torch.randn(70, 5)
    probe = Probe(blend, inputs, classes)
    for slots in map(torch.tensor, ([0], [1, 2], [3, 4])):
        values = torch.randn(2, 70, len(slots))
        expected = [blend(inputs.index_copy(1, slots, cells)) for cells in values]
        torch.testing.assert_close(probe.outputs_with(slots, values), torch.stack(expected))
        thinned = probe.outputs_with(slots, values[:, ::3], torch.arange(0, 70, 3))
        torch.testing.assert_close(thinned, torch.stack(expected)[:, ::3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "explained"), [("classes", "p_yes"), ("survival", "risk"), ("labels", "p_any")]
)
def test_other_targets_are_explained(tmp_path, cli, kind, explained):
    run = fit(tmp_path, kind, fb.Auto(trees=kind == "classes"), client_test_share=0.1)
    explanation = fb.explain(run)
    assert [found.column for found in explanation.importances] == ["dose", "=Ward", "noise"]
    tested = run.figure("scored")
    assert explanation.rows_name.endswith(f"held-out and {tested:.0f} test rows")
    assert cli("predict", run.path, "--input train.csv --reasons 3")[0] == 0
    assert explained in {row["effect_on"] for row in read_rows("predictions.csv")}
    if kind == "classes":
        assert cli("report", run.path)[0] == 0
        assert "The effect of dose" in Path("report.html").read_text()


@pytest.mark.slow
def test_each_clients_own_network_explains_its_rows(tmp_path):
    run = fit(tmp_path, "classes", fb.FedAvg(fb.Plan(rounds=4)), "MLP", personal=["*bias"])
    assert fb.explain(run).importances[0].column == "dose"
    with pytest.raises(fb.UserError, match="its own network"):
        fb.explain(run, test="train.csv")
    assert fb.explain(run, test="train.csv", client="north").importances[0].column == "dose"


@pytest.mark.slow
def test_without_unseen_rows_the_remedy_works(tmp_path, cli):
    run = fit(tmp_path, holdout=0)
    status, _, error = cli("explain", run.path)
    assert (status, "--data.test" in error) == (2, True)
    make_table(seed=1).to_csv("new.csv", index=False)
    assert "400 test rows" in cli("explain", run.path, "--data.test new.csv")[1]


@pytest.mark.slow
def test_texts_are_refused(cli):
    write_reviews("reviews.csv")
    cli("fit --data.source reviews.csv --data.clients 2 --run_dir run")
    for command in ("explain run", "predict run --input reviews.csv --reasons 1"):
        status, _, error = cli(command)
        assert (status, "not texts or images" in error) == (2, True)


@pytest.mark.slow
def test_a_site_explains_on_its_own_rows_and_a_coordinator_has_none(cli):
    names = ["east", "north", "south"]
    for seed, name in enumerate(names):
        make_table(seed=seed).drop(columns="client").to_csv(f"{name}.csv", index=False)
    serve(list(map(site, names)), SECURE, method=fb.Auto(trees=False))
    held_out = load_run_data(TrainedModel.of("east")).clients["east"].holdout
    explanation = fb.explain("east")
    assert explanation.rows_name == f"{len(held_out)} held-out rows"
    assert [found.column for found in explanation.importances] == ["dose", "=Ward", "noise"]
    status, _, error = cli("explain coordinator")
    assert (status, "a site's folder" in error) == (2, True)
    assert "400 test rows" in cli("explain coordinator --data.test east.csv")[1]


@pytest.mark.slow
def test_a_patients_visits_count_once_in_a_test_file_too():
    make_table().assign(patient_id=np.arange(400) // 4).to_csv("train.csv", index=False)
    test = make_table(count=80, seed=1).assign(patient_id=1000 + np.arange(80) // 4)
    test.to_csv("test.csv", index=False)
    data = fb.FederatedData("train.csv", test="test.csv")
    model = TrainedModel(fb.FederatedTrainer("cpu", 1).fit(fb.Auto(trees=False), data))
    rows = draw_unseen_rows(model, load_run_data(model))
    assert rows.unit_count == model.description.held_out / 4 + 20
