"""`export --inputs columns` gives what `predict` does, from raw columns."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

import fedbeat as fb
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.rules import ReadingRules
from fedbeat.data.study.mapping import ColumnMapping, Mappings, SiteMapping
from fedbeat.inference.export_columns import RawColumns
from fedbeat.inference.export_trees import fill_tree_operators
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.number import Number
from tests.own import write_rows


def model_of(node):
    """A model of one node, from `input` to `output`."""
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, None)] for n in ("input", "output")
    ]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph([node], "test", *ends)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def raw_columns(*columns, client=None, **fields):
    return RawColumns.of(fb.Schema("vector", [1], [], columns=columns, **fields), client)


def slots(column, cells, **fields):
    model = model_of(helper.make_node("Identity", ["input"], ["output"]))
    raw_columns(column, **fields).prepend_to(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {column.name: np.array(cells)})[0]


@pytest.mark.parametrize(("fallback", "unlisted"), [(None, [0, 0, 0]), ("b", [0, 1, 0])])
def test_gaps_and_unseen_categories_share_the_pool_or_its_fallback(fallback, unlisted):
    column = Column("ward", ["a", "b", "c"], fallback=fallback)
    assert slots(column, ["a", "", "new", "nan"]).tolist() == [[1, 0, 0], *[unlisted] * 3]


def test_a_category_matches_in_any_case_and_spacing_unless_that_is_ambiguous():
    names = ["St. Mary (east)", "Zürich", "ab", "AB", "007", "12", "yes"]
    cells = [
        " st.  MARY (East) ",
        "ZÜRICH",
        "AB",
        "7",
        "012",
        "12.0",
        "True",
        "Ab",
        "StX Mary (east)",
    ]
    assert (
        slots(Column("x", names), cells).tolist()
        == np.eye(8, 7)[[0, 1, 3, 4, 5, 5, 6, 7, 7]].tolist()
    )


def test_yes_and_no_are_taken_as_words():
    values = slots(Column("smokes", type="yes/no"), ["Yes", "no", "1", " fAlse", "", "NA"])
    np.testing.assert_array_equal(values[:, 0], [1, 0, 1, 0, np.nan, np.nan])


def test_a_large_number_keeps_its_last_digits_and_a_declared_code_is_a_gap():
    rules = ReadingRules(study={"columns": {"stamp": {"gaps": ["-9", "999", "refused"]}}})
    values = slots(Column("stamp", origin=1.7e12), [1.7e12 + 0.25, -9, 999, np.nan], rules=rules)
    np.testing.assert_array_equal(values[:, 0], [0.25, np.nan, np.nan, np.nan])


def test_each_column_that_is_not_taken_raw_is_named_with_what_to_give():
    columns = [Column(name) for name in ("age", "glucose", "low")]
    columns += [Column("seen", type="date"), Column("weight", type="amount", detail="kg")]
    mapping = SiteMapping(
        {"glucose": ColumnMapping("sugar", scale=18), "age": ColumnMapping(accept=True)}
    )
    fields = {"rules": ReadingRules(mappings=Mappings(by_client={"north": mapping}))}
    fields["outcome"] = target_to_plain(Number())
    advice = raw_columns(*columns, Column.hashed("ward"), **fields).not_raw
    assert list(advice) == ["glucose", "low (input)", "seen", "weight", "ward"]
    assert "north" in advice["glucose"] and "'sugar', multiply by 18" in advice["glucose"]
    assert "1970" in advice["seen"] and "kg" in advice["weight"] and "CRC-32" in advice["ward"]
    assert "glucose" not in raw_columns(*columns, client="south", **fields).not_raw


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_tree_operator_reaches_the_same_leaves_for_any_sets_of_bins(is_packed):
    forest = fb.Blend([3], 4, trees=20, depth=3, features=3, bins=16, is_packed=is_packed)
    forest.edges[:] = torch.arange(15)
    forest.features.random_(3)
    forest.goes_right.random_(256 if is_packed else 2)
    forest.goes_right[::3, ::2] = 0  # Nodes that are not split.
    forest.leaves.normal_()
    operator = "TreeEnsembleRegressor"
    model = model_of(
        helper.make_node(operator, ["input"], ["output"], domain="ai.onnx.ml", forest=0)
    )
    fill_tree_operators(model, [forest])
    features = torch.randint(-2, 32, (200, 3)) / 2  # Half of them lie on an edge.
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (sums,) = session.run(None, {"input": features.numpy()})
    np.testing.assert_allclose(sums, forest.sum_leaves(features), atol=1e-5)


@pytest.mark.slow
def test_the_exported_file_agrees_with_predict_and_needs_no_locale(cli, caplog):
    random, count = np.random.default_rng(0), 400
    ward = random.choice(["East", "North", "West"], count).astype(object)
    ward[:12] = [f"rare{row % 3}" for row in range(12)]
    table = {
        "Ward Name": ward,
        "input": 1.7e9 + random.normal(size=count).round(3),
        "Zip": random.choice(["01", "02", "10"], count),
        "Seen": np.datetime64("2020-01-01") + random.integers(300, size=count),
    }
    table["label"] = (ward == "North") ^ (table["input"] > 1.7e9)
    write_rows(
        "rows.csv",
        [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)],
    )
    assert (
        cli("fit --data.source rows.csv --data.clients 2 --trainer.devices 1 --run_dir run")[0] == 0
    )
    status, output, errors = cli("export run --output model.onnx --inputs columns")
    assert status == 0 and "'Seen' raw" in output + errors + caplog.text
    assert list(json.loads(Path("model.json").read_text())["not_raw"]) == ["Seen"]
    onnx.checker.check_model("model.onnx", full_check=True)
    content = Path("model.onnx").read_bytes()
    assert b"TreeEnsembleRegressor" in content and b"StringNormalizer" not in content

    new = {name: cells[:8].copy() for name, cells in table.items() if name != "label"}
    new["Ward Name"][:] = ["", "unseen", "rare0", "East", "North", " north", "West", "North"]
    new["input"][-1] = np.nan
    write_rows(
        "new.csv", [dict(zip(new, row, strict=True)) for row in zip(*new.values(), strict=True)]
    )
    feed = new | {"Seen": new["Seen"].astype(float)}
    (exported,) = onnxruntime.InferenceSession(content).run(["probabilities"], feed)
    np.testing.assert_allclose(exported, fb.Predictor("run").probabilities("new.csv"), atol=1e-5)
