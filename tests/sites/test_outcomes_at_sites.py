"""A number, a time to an event and several labels, between sites."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.cli.sites import build_method
from fedbeat.data.description.outcome import agree_on_outcome, count_outcomes
from fedbeat.settings import plain
from fedbeat.sites.classes import unite_tags
from fedbeat.sites.consent import Consent
from fedbeat.sites.site import introduce
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.targets.number.metrics import error_sums
from tests.runs import assert_same_weights, fit
from tests.sites.federations import NAMES
from tests.sites.test_absences import Network
from tests.sites.test_privacy import BOTH, METHOD, SECURE, TRAINER, Overheard, hello, serve

KINDS = ("number", "survival", "labels")
# The site east has these among its values or times, and no number near them.
PLANTED = (731.337, 913.713)
LINEAR = fb.Auto(trees=False)


def write_outcomes(kind, sizes=(30, 70, 80), event_codes=(0, 1)):
    """Write a file for each site and a test file. East's few numbers do not show their kind."""
    Path("all").mkdir()
    for seed, (name, size) in enumerate(zip((*NAMES, "test"), (*sizes, 40), strict=True)):
        random = np.random.default_rng(seed)
        rows = pd.DataFrame(random.normal(size=(size, 2)).round(2), columns=["a", "b"])
        values = (40 * np.exp(rows.a / 2 + random.normal(0, 0.2, size))).round(2)
        if name == "east":
            values = values.round(-1).clip(20, 60)
            values[:2] = PLANTED
        if kind == "labels":
            tags = {"hot": rows.a > 0, "wet": rows.b > 0, "rare": (rows.a > 1) & (name != "east")}
            rows["label"] = ["|".join(tag for tag in tags if tags[tag][at]) for at in range(size)]
        elif kind == "number":
            rows["label"] = values
        else:
            rows["time"], rows["event"] = values, np.take(event_codes, random.random(size) < 0.7)
        for folder in (".", "all")[: 1 if name == "test" else 2]:
            rows.to_csv(f"{folder}/{name}.csv", index=False)


def write_grades():
    pd.read_csv("east.csv").assign(label=[7, 8, 9] * 10).to_csv("east.csv", index=False)


def site(name, **options):
    data = fb.FederatedData(f"{name}.csv", **options)
    try:
        outcome = introduce(data, name, None)[1]
    except fb.UserError:
        outcome = None
    folder, consent = SiteFolder(Path(name).resolve(), name), Consent(None, None, Path(name, "log"))
    own = plain({"method": METHOD, "network": None})
    return Overheard(folder, outcome, data, TRAINER, own, [], build_method, consent)


def has_planted(texts, tensors, target):
    scaled = target.encode(list(map(str, PLANTED))).view(2, -1)[:, 0].double()
    secrets = torch.cat([torch.tensor(PLANTED, dtype=torch.float64), scaled])
    written = re.findall(r"\d+\.\d+", " ".join(texts))
    numbers = [torch.tensor(list(map(float, written)), dtype=torch.float64)]
    numbers += [tensor.flatten().double() for tensor in tensors if tensor.is_floating_point()]
    return torch.isclose(torch.cat(numbers)[:, None], secrets, rtol=2e-7, atol=0).any()


@pytest.mark.parametrize(
    ("kind", "privacy"),
    [
        pytest.param(kind, privacy, marks=[pytest.mark.slow] * (kind != "survival" or not privacy))
        for kind in KINDS
        for privacy in (SECURE, None)
    ],
)
def test_sites_without_flags_fit_the_simulations_model_and_send_no_value(kind, privacy):
    write_outcomes(kind)
    sites = list(map(site, NAMES))
    run = serve(sites, privacy, method=LINEAR, test="test.csv")
    data = fb.FederatedData("all", test="test.csv")
    simulated = fit(LINEAR, data, trainer={"privacy": privacy})
    assert run.data["description"]["outcome"]["kind"] == kind
    assert_same_weights("east", simulated)
    assert run.figure("calibrate/test_loss") == simulated.figure("calibrate/test_loss")
    predicted = [fb.Predictor(folder, "east")("test.csv") for folder in ("east", simulated)]
    assert predicted[0] == predicted[1]
    if kind != "labels":
        said = [json.dumps(reply.scalars) for reply in sites[0].said]
        stored = [path.read_bytes().decode("latin-1") for path in run.path.rglob("*.*")]
        tensors = [tensor for reply in sites[0].said for tensor in reply.tensors.values()]
        target = fb.Description.from_plain(run.data["description"]).target
        assert not has_planted([*said, *stored], tensors, target)
        assert has_planted([Path("east.csv").read_text()], [], target)


@pytest.mark.slow
def test_under_epsilon_sites_take_the_outcome_and_its_bounds_from_the_schema():
    write_outcomes("survival")
    outcome = {"time": {"role": "time", "range": [0, 100]}, "event": {"role": "event"}}
    sites = list(map(site, NAMES))
    run = serve(sites, BOTH, method=LINEAR, schema={"columns": {**outcome, "a": {}, "b": {}}})
    assert run.data["description"]["outcome"]["times"][-1] <= 100
    assert {name for reply in sites[0].said for name in reply.tensors} == {"narrow", "wide"}
    assert fb.Predictor("east")("test.csv", times=[1]) == fb.Predictor(run)("test.csv", times=[1])


def test_a_small_site_names_no_class_before_the_kind_is_settled():
    write_outcomes("number")
    write_grades()
    assert introduce(fb.FederatedData("east.csv"), "east", None)[1].kind == "classes"
    east = site("east")
    greeting = east.answer(hello(None)).scalars
    settled = east.answer(fb.Message(scalars={"verb": "outcome", "target": "number"})).scalars
    assert set(greeting) == {"version", "name", "token", "target", "has_public"}
    assert settled == {"classes": []}


@pytest.mark.parametrize(
    ("name", "options", "terms", "cause"),
    [
        ("north", {}, {"target": "classes"}, "reads its outcome as number"),
        ("north", {}, {"target": "labels"}, "unlike the site itself"),
        ("east", {}, {"target": "labels"}, "may be measurements"),
        ("north", {"target": "number"}, {"target": "labels"}, "has --data.target number"),
        ("north", {}, {"target": "../number"}, "malformed"),
    ],
)
def test_a_coordinator_cannot_have_measurements_named(name, options, terms, cause):
    write_outcomes("number")
    write_grades()
    asked = site(name, **options)
    asked.answer(hello(None))
    reply = asked.answer(fb.Message(scalars={"verb": "outcome", **terms})).scalars
    assert list(reply) == ["mistake"] and cause in reply["mistake"]


@pytest.mark.parametrize("rows", [12, 70])
def test_a_schema_cannot_have_measurements_named(rows):
    """Twelve whole numbers do not show their kind, so the site has no reading of its own."""
    values = 101 + 37 * np.arange(rows)
    pd.DataFrame({"a": values % 5, "label": values}).to_csv("north.csv", index=False)
    schema = {"target": "classes", "columns": {"label": {"role": "label"}, "a": {}}}
    north = site("north")
    reply = north.answer(fb.Message(scalars={**hello(None).scalars, "schema": schema})).scalars
    assert list(reply) == ["mistake"]


def test_one_persons_rows_do_not_make_their_value_the_shared_centre():
    values = np.r_[np.full(30, PLANTED[0]), np.linspace(500, 1000, 40)]
    people = np.r_[np.zeros(30, int), 1:41]
    outcome = agree_on_outcome(
        "number", (), lambda question: count_outcomes(values, question["origin"], None, people)
    )
    assert outcome["centre"] % 16 == 0  # From 512 to 1024, the fixed bins are 16 wide.


@pytest.mark.parametrize("label", [3.1, 6000.1])
def test_the_sums_of_one_scored_row_show_its_label_only_to_a_quarter_of_the_spread(label):
    sums = error_sums(torch.zeros(1).double(), torch.tensor([label], dtype=torch.float64))
    assert sums["scaled_label"][0] == round(label)
    assert sums["scaled_squared_label"][0] == round(label) ** 2


def test_the_coordinators_code_of_the_event_holds_at_a_site_that_has_only_the_other():
    write_outcomes("survival", event_codes=(1, 2))
    pd.read_csv("east.csv").assign(event=1).to_csv("east.csv", index=False)
    sites = list(map(site, NAMES))
    serve(sites, SECURE, event_value=2)
    assert not sites[0].population().source.numbers_and_events[1].any()
    assert sites[1].population().source.numbers_and_events[1].any()


def test_tags_are_united_unless_one_site_spells_one_differently():
    assert unite_tags({"wet": 3, "hot": 2, "rare": 1}) == ["hot", "rare", "wet"]
    with pytest.raises(fb.UserError, match="'hot', 'Hot'"):
        unite_tags({"hot": 2, "Hot": 1})


@pytest.mark.slow
def test_a_small_site_that_is_killed_comes_back_and_reads_a_number_again():
    write_outcomes("number")
    kills = [("screen", 0, "mend"), ("learners", 1, "sum_up"), ("blend", 0, "weigh")]
    network = Network([*kills, ("calibrate", 1, "sum_up")])
    run = network.serve(LINEAR, privacy=SECURE)
    assert not network.kills
    assert_same_weights(run, fit(LINEAR, fb.FederatedData("all"), trainer={"privacy": SECURE}))


@pytest.mark.slow
def test_a_dry_run_shows_the_rounded_times_that_leave(cli):
    write_outcomes("survival")
    status, output, _ = cli(
        "join --dry_run true --name east --data.source east.csv --method.trees false"
    )
    assert status == 0 and "740.0 (1)" in output and "731" not in output.split("outcomes:")[1][:600]
