"""A stored run's data is read through its schema, and no longer by inference."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedbeat as fb
from fedbeat.data import pipeline
from fedbeat.data.inputs.tabular import EXACT, Column
from fedbeat.data.pipeline import load
from fedbeat.data.verdicts.history import History
from fedbeat.federation.private.coverage import require_covered_data, restrict_for_privacy
from fedbeat.settings import class_path, plain
from tests.own import read_rows, write_patients, write_rows
from tests.runs import fit

ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))


def schema_of(run):
    return fb.Description.from_plain(run.data["description"]).schema


def store(run, schema):
    facts = run.data
    facts["description"] |= plain(schema)
    (run.path / "data.json").write_text(json.dumps(facts))


@pytest.fixture
def run():
    write_patients("d.csv", count=120)
    rows = read_rows("d.csv")
    write_rows("d.csv", [{**row, "smokes": ("yes", "no")[n % 2]} for n, row in enumerate(rows)])
    return fit(ONE_ROUND, fb.FederatedData("d.csv", holdout=0.25), run_dir="run")


def test_new_rows_are_read_with_the_stored_gap_codes(run):
    row = {"dose": "120", "ward": "A", "smokes": "no"}
    with pytest.raises(fb.UserError, match="refused"):
        fb.Predictor(run).probabilities([{**row, "age": "refused"}])
    schema = schema_of(run)
    table_format = replace(schema.rules.table_format, gap_codes=["", "refused"])
    store(run, replace(schema, rules=replace(schema.rules, table_format=table_format)))
    coded, empty = fb.Predictor(run).probabilities([{**row, "age": a} for a in ("refused", "")])
    np.testing.assert_allclose(coded, empty)


def test_the_runs_own_rows_get_the_stored_types_and_the_stored_split(run):
    schema = schema_of(run)
    assert schema.columns[-1].type == "yes/no"
    by_chance = replace(schema.rules, holdout=replace(schema.rules.holdout, draw="chance"))
    store(run, replace(schema, columns=[Column("smokes", ["no", "yes"])], rules=by_chance))
    population = load(fb.FederatedData("d.csv", holdout=0.25), 0, history=History.of("run"))
    assert population.source.records.column("smokes")[0].categories == ["no", "yes"]
    assert [len(client.holdout) for client in population.clients.values()] == [10, 10, 10]


def test_far_values_shrink_only_beyond_a_linear_range():
    schema = fb.Schema("vector", [1], "ab", columns=[Column("x")], mean=[1.0], deviation=[2.0])
    raw = torch.tensor([[201.0]])
    assert schema.prepare(raw).item() == pytest.approx(2 * np.arcsinh(50))
    assert replace(schema, linear_range=None).prepare(raw).item() == 100


def test_an_exact_category_matches_no_other_spelling():
    assert Column("ward", ["A"]).positions(["a"]) == [0]
    assert np.isnan(Column("ward", ["A"], detail=EXACT).positions(["a"]))


def test_a_class_that_is_not_public_is_stored_and_found_without_its_module():
    (stage,) = fb.SCAFFOLD().stages(fb.Description("image", [1, 8, 8], "ab", {"a": 9}), None)
    module_class = stage.module.target
    assert module_class.__name__ not in fb.__all__
    assert class_path(module_class) == f"fedbeat.{module_class.__name__}"
    assert fb.Blueprint(class_path(module_class)).target is module_class


def test_an_update_is_not_compared_on_renumbered_rows_that_the_old_model_trained_on(run, cli):
    def held_out_rows():
        clients = load(fb.FederatedData("d.csv", holdout=0.25), 0).clients.values()
        return {row for client in clients for row in client.holdout.rows.tolist()}

    rows, before = read_rows("d.csv"), held_out_rows()
    write_rows("d.csv", [{**row, "id": rows[n - 1]["id"]} for n, row in enumerate(rows)])
    now = held_out_rows()
    output = cli("fit --init_from run --trainer.devices 1")[1]
    assert f"On {len(now & before)} held-out rows" in output
    assert f"leaves out {len(now - before)} held-out rows" in output

    Path("run/trained-rows.npy").unlink()
    _, output, error = cli("fit --init_from run --trainer.devices 1")
    assert "The new one is" not in output and "is not known" in error


def write_images(first, count=12):
    """Write grey images of 6×6 pixels, after one of the given mode and side."""
    mode, side = first
    for number in range(count):
        path = Path("images", "ab"[number % 2], f"{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.new("L", (6, 6), 10 * number) if number else Image.new(mode, (side, side))
        image.save(path)
    return fb.FederatedData("images", clients=2, classes=["a", "b"], image_size=8)


@pytest.mark.parametrize("first", [("L", 6), ("RGB", 6), ("L", 7)])
@pytest.mark.parametrize("has_encoder", [False, True])
def test_under_epsilon_no_image_decides_how_the_others_are_decoded(first, has_encoder, monkeypatch):
    if has_encoder:  # An encoder enlarges small images itself, so they would keep their size.
        monkeypatch.setattr(pipeline, "_encoder_size", lambda *_: 8)
    data = restrict_for_privacy(write_images(first), fb.Privacy(epsilon=1), {})
    population = load(data, 0)
    require_covered_data(data, population)
    assert population.source.x.shape == (12, 8, 8, 3)
    assert (population.source.x[1] == 20).all()


def test_under_epsilon_images_whose_shape_was_inferred_are_refused():
    data = write_images(("L", 6))
    with pytest.raises(fb.UserError, match="no image may decide"):
        require_covered_data(data, load(data, 0))


def test_a_runs_own_images_are_decoded_to_the_stored_shape():
    fit(ONE_ROUND, write_images(("L", 6)), run_dir="run")
    data = write_images(("RGB", 6))
    assert load(data, 0).source.x.shape == (12, 8, 8, 3)
    assert load(data, 0, history=History.of("run")).source.x.shape == (12, 8, 8, 1)
