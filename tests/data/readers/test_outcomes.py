import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from fedbeat.data.description.exchange import agree, describe, describe_shared, summarize_client
from fedbeat.data.description.overview import overview
from fedbeat.data.options import FederatedData, PrivateData
from fedbeat.data.pipeline import load, load_test, read_labelled
from fedbeat.data.readers.checks import require_classes
from fedbeat.data.simulation.splits import Dirichlet, DirichletByClass
from fedbeat.data.source import Source
from fedbeat.data.study.differences import differences_among_clients
from fedbeat.data.study.drafting import draft_schema
from fedbeat.data.study.mapping import Mappings
from fedbeat.data.verdicts.history import History
from fedbeat.errors import UserError
from fedbeat.settings import plain

RANDOM = np.random.default_rng(0)
VALUES = np.round(RANDOM.lognormal(3, 0.3, 120), 5)
EVENTS = RANDOM.integers(0, 2, 120)
TAGS = ["a|b", "a", "b", "", "b|c", "c"] * 20


def frame(**columns):
    size = len(next(iter(columns.values())))
    return pd.DataFrame({"x": np.random.default_rng(size).normal(size=size), **columns})


def write(path="d.csv", **columns):
    frame(**columns).to_csv(path, index=False)
    return path


def read(source, site=None, **options):
    return read_labelled(FederatedData(source, **options), site=site)


def outcomes(source):
    return [source.classes[position] if position >= 0 else None for position in source.y]


def described(source, **options):
    population = load(FederatedData(source, **{"holdout": 0, "clients": 1, **options}), 0)
    description = describe(population)
    return population.as_described(description), description


@pytest.mark.parametrize(
    ("labels", "target"),
    [
        (VALUES, "number"),
        (VALUES[:12], "number"),
        (np.round(RANDOM.normal(7.4, 0.06, 3000), 2), "number"),  # Few values, of many rows each.
        (RANDOM.integers(1, 365, 500), "number"),
        (RANDOM.exponential(10, 2000).astype(int), "number"),  # Days.
        (RANDOM.normal(60, 12, 3000).astype(int), "number"),  # Ages.
        (RANDOM.lognormal(5, 0.4, 3000).astype(int) * 1000, "number"),  # Prices.
        (np.arange(18, 91).repeat(8), "number"),  # Ages, as many of each.
        (np.arange(1, 41).repeat([40, 70, *np.geomspace(90, 2, 38).astype(int)]), "number"),
        ([f"${value:.2f}" for value in VALUES], "number"),
        (np.arange(100).repeat(8), "classes"),
        (np.arange(1000).repeat(2), "classes"),
        (np.arange(101, 141).repeat(8), "classes"),
        (np.arange(100).repeat(np.geomspace(100, 1, 100).astype(int)), "classes"),
        (np.round(RANDOM.uniform(100, 999, 40), 2).repeat(8), "classes"),  # Diagnoses.
        ([f"{code:04}" for code in range(0, 900, 7)], "classes"),
        ([0.5, 1, 1.5, 2] * 9, "classes"),
        (TAGS, "labels"),
        (["a|b", "b|c", "a|c"] * 3, "labels"),
        (["A|A", "A|G", "G|G"] * 3, "classes"),
        (["['a', 'b']", "['a']", "[]"] * 3, "labels"),
        (["animal|cat", "animal|dog", "plant|oak"] * 3, "classes"),
        (["(other)", "[x]", "plain"] * 3, "classes"),
    ],
)
def test_a_label_that_is_clearly_a_measurement_or_a_list_is_taken_as_one(labels, target):
    source = read(frame(label=labels))
    assert source.target == target
    assert (f"(--data.target {target})" in " ".join(source.notices)) == (source.target != "classes")


def test_many_numbers_that_are_taken_as_classes_get_a_notice_unless_the_option_says_so():
    table = frame(label=np.arange(1, 41).repeat(8))
    assert "give --data.target number" in " ".join(read(table).notices)
    assert not read(table, target="classes").notices


def test_the_option_and_a_stored_run_decide_the_target_but_no_cell_does_under_epsilon():
    assert read(frame(label=[1, 2, 3]), target="number").target == "number"
    assert len(read(frame(label=VALUES), target="classes").classes) == 120
    with pytest.raises(UserError, match=r"give --data\.target number"):
        read_labelled(PrivateData(frame(label=VALUES)))

    class Stored(History):
        schema = described(frame(label=[1, 2, 3] * 9), target="number")[1].schema

    data = FederatedData(frame(label=[1, 2] * 9))
    assert load(data, 0, history=Stored()).source.target == "number"


@pytest.mark.parametrize(
    "labels", [[12, 31, 47, 12, 80], [1.5, 2.25], [*range(7, 70, 9), *"uvwx"]], ids=str
)
def test_a_site_does_not_take_rare_numbers_for_the_names_of_classes(labels):
    assert read(frame(label=labels)).target == "classes"
    with pytest.raises(UserError, match=r"--data\.target number\. If they are classes"):
        read(frame(label=labels), site="north")


@pytest.mark.parametrize(
    "cells", [["1.234,50", "7,25", "n/a"], ["1,234.5 kg", "7.25 kg", ""], ["€1234.5", "€7.25", "?"]]
)
def test_numbers_are_read_as_features_are_and_a_row_without_one_is_skipped(cells):
    source = read(write(label=cells), target="number")
    assert outcomes(source) == ["1234.5", "7.25", None]
    assert "Skipped, no label: line 4 of d.csv." in source.notices


def test_per_cents_keep_their_unit_and_are_not_compared_with_bare_numbers():
    source = read(write(label=["80%", "12.5%"]), target="number")
    assert (outcomes(source), source.unit, source.notices) == (["80", "12.5"], "%", ())


def test_a_copy_of_a_number_is_left_out_without_a_word_of_classes():
    notice = read(frame(label=VALUES, copy=VALUES), target="number").notices[-1]
    assert "'copy' gives the label away" in notice and "class" not in notice


def test_a_stored_float32_keeps_its_digits():
    frame(label=np.float32([24.45, 0.1])).to_parquet("d.parquet")
    assert outcomes(read("d.parquet", target="number")) == ["24.45", "0.1"]


@pytest.mark.parametrize("cell", ["high", "inf", "1e400", "2024-03-01"])
def test_a_cell_that_is_no_number_is_refused_with_its_line(cell):
    with pytest.raises(UserError, match=f"line 122 of d.csv has '{cell}'"):
        read(write(label=[*VALUES, cell]))


def test_test_data_in_another_unit_is_refused():
    train, test = ([f"{value} {unit}" for value in VALUES] for unit in ("kg", "lb"))
    with pytest.raises(UserError, match=r"amounts in kg, but line 2 of t\.csv"):
        described(write(label=train), test=write("t.csv", label=test))


@pytest.mark.parametrize(
    ("events", "options"),
    [
        ([1, 0, 1], {}),
        ([1.0, 0.0, 1.0], {}),
        ([True, False, True], {}),
        (["Yes", "no", "YES"], {}),
        (["Dead", "Alive", "dead"], {}),
        (["1:DECEASED", "0:LIVING", "1:DECEASED"], {}),
        ([2, 1, 2], {"event_value": 2}),
        ([0, 1, 0], {"event_value": 0}),
        (["Relapse", "none", "relapse"], {"event_value": "relapse"}),
    ],
)
def test_events_are_read_in_their_usual_codings_and_zero_times_are_kept(events, options):
    assert outcomes(read(write(time=[0, 2.5, 7], event=events), **options)) == ["0", "2.5+", "7"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"time": [1, 2], "event": [1, 2]}, {}, "'2' in line 3 of d.csv. Say which code"),
        ({"time": [1, 2], "event": [2, 2]}, {}, "Say which code"),
        ({"time": [1, 2], "event": [1, 2]}, {"event_value": 3}, "has only '1', '2'"),
        ({"time": [1, 2], "censored": [1, 0]}, {"event_column": "censored"}, "Say which code"),
        ({"time": [1, -1], "event": [1, 0]}, {}, "negative, but line 3 of d.csv has '-1'"),
        ({"time": [1, "soon"], "event": [1, 0]}, {}, "line 3 of d.csv has 'soon'"),
        ({"time": ["2024-01-02"] * 2, "event": [1, 0]}, {}, "holds dates"),
        ({"days": [1, 2], "event": [1, 0]}, {"target": "survival"}, "--data.time_column"),
        ({"time": [1, 2], "event": [1, 0]}, {"features": ["x", "time"]}, "is the outcome"),
        (
            {"time": [1, 2], "event": [1, 0]},
            {"target": "number", "event_value": 1},
            "survival only",
        ),
        ({"time": range(20), "event": [0] * 20}, {}, "No training row has an event"),
        ({"label": [{"a": 1, "b": 0}] * 2}, {"target": "labels"}, "line 2 of d.csv is an object"),
        ({"label": ['["a|b", "c"]'] * 2}, {}, "in line 2 of d.csv has a [|]"),
        ({"label": VALUES}, {"split": Dirichlet()}, "shares rows out by class"),
        ({"label": TAGS}, {"split": DirichletByClass()}, "shares rows out by class"),
    ],
)
def test_unclear_outcomes_and_options_are_refused(columns, options, message):
    with pytest.raises(UserError, match=message):
        described(write(**columns), **options)


def test_a_row_without_a_time_or_an_event_is_skipped():
    source = read(
        write(days=[1, "", 3], dead=[1, 1, "NA"]), time_column="days", event_column="dead"
    )
    assert outcomes(source) == ["1", None, None]
    assert [column.name for column in source.x.columns] == ["x"]


LISTS = [["b c", "a"], [], ["a"], ["é's"]]


@pytest.mark.parametrize(
    "cells",
    [
        LISTS,
        [{"choices": tags} for tags in LISTS],
        list(map(str, LISTS)),
        list(map(json.dumps, LISTS)),
        [str(np.array(tags)) for tags in LISTS],
        ["b c | a", "", "a|a", "é's"],
        ["b c; a", "", "a", "é's"],
        ["[b c, a]", "[]", "[a]", "[é's]"],
    ],
)
def test_tags_are_read_as_lists_or_as_text_and_a_row_may_have_none(cells):
    assert outcomes(read(frame(label=cells), target="labels")) == ["a|b c", "|", "a", "é's"]


@pytest.mark.parametrize("path", ["d.parquet", "d.jsonl"])
def test_stored_lists_are_tags(path):
    table = frame(label=LISTS)
    table.to_parquet(path) if "parquet" in path else table.to_json(
        path, orient="records", lines=True
    )
    assert outcomes(read(path)) == ["a|b c", "|", "a", "é's"]


def test_a_test_tag_that_training_lacks_is_left_out_also_at_the_coordinator(caplog):
    options = {"test": write("t.csv", label=["c|new", "", "a"])}
    population, description = described(write(label=TAGS), **options)
    alone = load_test(FederatedData("", **options), description, 0, torch.device("cpu"))
    expected = [[0, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert population.test.labels.tolist() == alone.test.labels.tolist() == expected
    assert "the training data lacks are left out, and their rows kept: 'new'" in caplog.text
    assert "3: a (40), b (60), c (40); 20 rows have none" in overview(population, description)


def agree_among(**sites):
    populations = {name: load(data, 0, site=name) for name, data in sites.items()}
    summaries = {name: summarize_client(site, name) for name, site in populations.items()}
    return agree(summaries, describe_shared(populations["north"]), lambda question: {})


def texts(**columns):
    return frame(**columns).drop(columns="x").assign(text="some words")


def test_sites_learn_the_tags_of_all():
    north, south = (FederatedData(texts(label=t), target="labels") for t in (["b|c"], ["a|b"]))
    assert agree_among(north=north, south=south).target.names == ["a", "b", "c"]


def test_sites_that_read_outcomes_differently_are_told_the_option():
    with pytest.raises(UserError, match=r"same --data\.target"):
        agree_among(
            north=FederatedData(texts(label=VALUES)), south=FederatedData(texts(label=[0, 1]))
        )
    with pytest.raises(UserError, match=r"same --data\.event_value"):
        agree_among(
            north=FederatedData(texts(time=[1, 2], event=[1, 2]), event_value=2),
            south=FederatedData(texts(time=[1, 2], event=[1, 1])),
        )


@pytest.mark.parametrize("columns", [{"label": VALUES}, {"time": VALUES, "event": EVENTS}])
def test_no_value_or_time_is_in_a_summary_or_the_description(columns):
    population = load(FederatedData(frame(**columns)), 0)
    description = describe(population)
    shared = [summarize_client(population, "0"), plain(description), population.profile()]
    assert not [value for value in VALUES if str(value) in json.dumps(shared)]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_numbers_are_scaled_by_about_their_median_and_deviation(offset):
    values = np.random.default_rng(1).normal(50, 10, 2000) + offset
    population, description = described(frame(label=values), test=frame(label=[offset + 70]))
    target = description.target
    assert (target.centre - offset, target.spread) == pytest.approx((50, 10), abs=1.5)
    assert population.test.labels.item() == pytest.approx(
        (offset + 70 - target.centre) / target.spread
    )


MARKS = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 1]])
ARRAYS = [
    ([1.5, 2, 3], "number", ["1.5", "2", "3"]),
    ([[4, 1], [2.5, 0], [0, 1]], "survival", ["4", "2.5+", "0"]),
    (MARKS, None, ["0|1", "|", "2"]),
]


@pytest.mark.parametrize(("y", "target", "expected"), ARRAYS)
def test_archives_and_datasets_hold_each_kind_of_outcome(y, target, expected):
    Path("clients").mkdir()
    np.savez("clients/a.npz", x=np.eye(3)[:2], y=y[:2])
    np.savez("clients/b.npz", x=np.eye(3)[2:], y=y[2:])
    dataset = torch.utils.data.TensorDataset(torch.eye(3), torch.tensor(y).float())
    assert outcomes(read("clients", target=target)) == expected
    assert outcomes(read(dataset, target=target)) == expected


def test_times_and_events_may_be_named_arrays_or_keys():
    np.savez("d.npz", x=np.eye(2), time=[3, 4], event=[True, False])
    items = [{"x": np.ones(2), "time": time, "event": time == 3} for time in (3, 4)]
    assert outcomes(read("d.npz")) == outcomes(read(items)) == ["3", "4+"]


def test_a_table_among_images_may_hold_times_and_events():
    Path("scans").mkdir()
    for name in "ab":
        Image.new("L", (4, 4)).save(f"scans/{name}.png")
    Path("scans/labels.csv").write_text("file,time,event\na.png,3,1\nb.png,4,0\n")
    assert outcomes(read("scans")) == ["3", "4+"]


def test_public_data_has_the_targets_labels_or_none():
    options = {"source": frame(time=VALUES, event=EVENTS)}
    population, description = described(**options, public=frame(time=[5, 6], event=[0, 1]))
    assert population.public.labels.tolist() == [[5, 0], [6, 1]] and not description.public_classes
    unlabelled = described(frame(label=VALUES), public=frame(label=["a", "b"]), public_labels=False)
    assert not unlabelled[0].public.targets


def test_copies_of_an_outcome_are_left_out_but_a_good_predictor_is_not():
    close = VALUES + np.random.default_rng(2).normal(0, 0.5, 120)
    source = read(frame(label=VALUES, again=VALUES, log=np.log(VALUES), close=close))
    assert source.giveaways == ("again",)
    assert "settles the label on its own: 'log'." in " ".join(source.notices)
    status = np.where(EVENTS, "dead", "alive")
    assert read(frame(time=VALUES, event=EVENTS, status=status)).giveaways == ("status",)
    assert read(frame(label=TAGS, has_c=["c" in cell for cell in TAGS])).giveaways == ("has_c",)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"label": VALUES}, {}),
        ({"label": TAGS}, {}),
        ({"days": VALUES, "event": EVENTS + 1}, {"time_column": "days", "event_value": 2}),
    ],
)
def test_a_drafted_schema_reads_the_same_outcomes_without_other_options(columns, options):
    data = FederatedData(write(**columns), **options)
    population = load(data, 0)
    Path("s.yaml").write_text(draft_schema(data, population).as_yaml())
    again = FederatedData("d.csv", schema="s.yaml")
    assert outcomes(load(again, 0).source) == outcomes(population.source)
    if columns.get("label") is not TAGS:
        low, high = again.study.outcome_range
        assert low < VALUES.min() and VALUES.max() < high


@pytest.mark.parametrize(
    ("columns", "mapping", "expected"),
    [
        ({"grams": [1500, 20]}, {"label": {"from": "grams", "scale": 0.001}}, ["1.5", "0.02"]),
        ({"time": [1, 2], "event": [1, 2]}, {"event": {"values": {1: 0, 2: 1}}}, ["1+", "2"]),
        ({"label": ["A|b", "A", "b|d"]}, {"label": {"values": {"A": "c"}}}, ["b|c", "c", "b|d"]),
    ],
)
def test_a_mapping_scales_a_number_recodes_an_event_and_renames_a_tag(columns, mapping, expected):
    Path("m.yaml").write_text(yaml.safe_dump({"columns": mapping}))
    target = "number" if "grams" in columns else None
    assert outcomes(read(write(**columns), mapping="m.yaml", target=target)) == expected


def test_a_client_whose_numbers_are_in_another_unit_is_named_and_stops_nothing():
    clients = np.array(["a", "b", "c"] * 40)
    data = FederatedData(frame(label=VALUES * np.where(clients == "c", 1000, 1), client=clients))
    (found,) = differences_among_clients(data, read_labelled(data), Mappings())
    assert (found.client, found.column, found.stops) == ("c", "label", False)


@pytest.mark.parametrize(
    ("labels", "is_refused"),
    [
        ([0, 1, 3, 4, 4], False),  # A small site lacks one of five grades.
        ([101, 205, 310, 777] * 10, False),
        ([110, 115, 120, 125] * 10 + [213], True),  # One patient's blood pressure.
        ([143, 97, 210, 165, 97], True),
        ([0.5, 1.5, 2.5, 0.5], True),
    ],
)
def test_a_site_sends_a_few_codes_as_classes_but_no_rare_measurements(labels, is_refused):
    source = Source("site.csv", np.zeros((len(labels), 1)), None, ()).with_labels(np.array(labels))
    with pytest.raises(UserError, match="like a quantity") if is_refused else nullcontext():
        require_classes(source, is_certain=False, is_site=True)
