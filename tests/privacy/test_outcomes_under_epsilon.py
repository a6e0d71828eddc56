"""A number, a time to an event and several labels, under differential privacy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.federation.job import Job
from fedbeat.federation.launching import launch
from fedbeat.federation.private.coverage import require_covered_data, restrict_for_privacy
from fedbeat.federation.private.describing import DescriptionResponder
from fedbeat.federation.protocol import Call
from fedbeat.privacy.outcomes import count_between, make_up_outcomes
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.labels import Labels
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival
from tests.privacy.test_differential import ONE, Recording, private
from tests.runs import fit

TAGS = ["cold", "hot", "wet"]
TARGETS = {
    "number": Number(40.0, 10.0),
    "survival": Survival([20.0, 40.0, 90.0], [0.2, 0.4, 0.5]),
    "labels": Labels(TAGS),
}
EPSILON = fb.Privacy(epsilon=3)


def table(kind, size, seed=0):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(random.normal(size=(size, 2)), columns=["a", "b"])
    values = 40 * np.exp(rows.a / 2 + random.normal(0, 0.2, size))
    if kind == "labels":
        has_tag = np.stack([rows.a < -1, rows.a > 0, rows.b > 0], 1)
        return rows.assign(label=["|".join(np.compress(marks, TAGS)) for marks in has_tag])
    if kind == "number":
        return rows.assign(label=values)
    return rows.assign(time=values, event=(random.random(size) < 0.7).astype(int))


def options_for(kind, rows, **options):
    rows.to_csv("own.csv", index=False)
    options = {"classes": TAGS if kind == "labels" else None, "clients": 1} | options
    return restrict_for_privacy(fb.FederatedData("own.csv", target=kind, **options), EPSILON, {})


@pytest.mark.parametrize("method", [fb.Auto(), fb.FedAvg(ONE)], ids=["linear", "network"])
@pytest.mark.parametrize("kind", TARGETS)
def test_one_group_however_extreme_moves_each_release_by_at_most_one(kind, method):
    rows = table(kind, 24).assign(patient=np.arange(24) // 2)
    rows.loc[:3, "a"] = [3e38, -1e20, 30, -30]
    if kind != "labels":
        rows.loc[:5, rows.columns[2]] = [3e38, 0, 1e-30, 1e12, 1e30, 1e30]
    data = options_for(kind, rows, group_column="patient")
    population, target = load(data, 0), TARGETS[kind]
    description = fb.Description(
        "vector",
        [2],
        population.classes,
        {"0": 24},
        outcome=target_to_plain(target),
        columns=population.source.records.columns,
        mean=[0, 0],
        deviation=[1, 1],
        releases=[[9, 1]],
    )
    job = Job.prepare(method, data, None, 0, {}, population, description)
    (stage,) = job.stages
    server = type("Server", (), {"description": description, "seed": 0})
    state = stage.start(server)
    point = torch.randn(state.point.shape, generator=torch.Generator().manual_seed(0))
    no_transition = {"table/values": torch.empty(0)}
    questions = {
        "slope": fb.Message({"weights": point, "point": point, **no_transition}),
        "sum_calibration": stage.model(server, replace(state, average=point)),
    }

    def releases(kept):
        def only_kept(whole):
            ((name, held),) = whole.clients.items()
            return name, replace(whole, clients={name: replace(held, train=held.train[kept])})

        name, described = only_kept(job.population)
        fewer = replace(job, population=described)
        worker = launch(fb.FederatedTrainer("cpu", 1), fewer, Path(), Recording())[0]
        replies = [
            worker.answer(Call(stage.name, task, 1, 1), name, message)
            for task, message in questions.items()
        ]
        if kind != "labels":
            responder = DescriptionResponder(lambda _: Recording(), (), only_kept(population)[1])
            edges = fb.Message(scalars={"edges": [1, 30, 50, 100]})
            replies.append(responder.answer(Call("", "outcomes", 0, 1), name, edges))
        return [reply.tensors["sum"].double() for reply in replies]

    whole = releases(torch.arange(24))
    torch.testing.assert_close(releases(torch.arange(24).flip(0)), whole, rtol=0, atol=1e-4)
    changes = torch.tensor(
        [
            [(total - part).norm() for total, part in zip(whole, fewer, strict=True)]
            for fewer in (releases(torch.arange(24) // 2 != group) for group in range(5))
        ]
    )
    assert (changes <= 1 + 1e-4).all() and (changes.amax(0) > 0.05).all()


def noised_counts(values, is_uncensored, noise):
    def measure(task, scalars, shape):
        edges = torch.tensor(scalars["edges"], dtype=torch.float64)
        counts = count_between(edges, values, is_uncensored, torch.ones(len(values)))
        return counts + noise * torch.randn(shape, generator=random), noise

    random = torch.Generator().manual_seed(0)
    return measure


@pytest.mark.parametrize("declared", [None, (0, 1e6)])
def test_made_up_times_are_spread_as_the_real_ones(declared):
    times = torch.from_numpy(stats.expon.ppf(np.arange(4000) / 4000, scale=300))
    is_event = torch.arange(4000) % 4 > 0
    made_up, events = make_up_outcomes(noised_counts(times, is_event, 10), declared, True)
    assert stats.ks_2samp(made_up, times).statistic < 0.05 and made_up.min() >= 0
    assert events.mean() == pytest.approx(0.75, abs=0.04)


def test_values_are_clipped_to_declared_bounds_which_few_rows_need():
    values, is_uncensored = torch.linspace(-50, 500, 200).double(), torch.ones(200, dtype=bool)
    for noise in (1, 1000):
        made_up, _ = make_up_outcomes(noised_counts(values, is_uncensored, noise), (0, 90), False)
        assert 0 <= made_up.min() < made_up.max() <= 90
    with pytest.raises(fb.UserError, match="the `range` of their column"):
        make_up_outcomes(noised_counts(values, is_uncensored, 1000), None, False)


def test_an_interval_holds_nine_tenths_of_the_errors_unless_the_noise_hides_them():
    errors = torch.from_numpy(stats.norm.ppf(np.arange(1, 2000) / 2000, scale=0.5)).float()
    target = TARGETS["number"]
    totals = target.bounded_terms(torch.zeros(len(errors), 1), errors).sum(0).double()
    half_widths = target.calibrated_from_noised(totals, 10).half_widths
    assert half_widths[0] == pytest.approx(10 * 0.5 * 1.645, rel=0.05)
    assert target.calibrated_from_noised(totals, 500).half_widths is None


def test_tags_must_be_declared():
    with pytest.raises(fb.UserError, match="names of the labels would leak"):
        options_for("labels", table("labels", 20), classes=None)


def test_one_cell_cannot_decide_how_the_other_outcomes_are_read():
    def read(kind, cells, **options):
        data = options_for(kind, table("number", len(cells)).assign(label=cells), **options)
        population = load(data, 0)
        require_covered_data(data, population)
        return [population.source.classes[position] for position in population.source.y]

    indicators, tags = ["[0, 1, 1]", "[1, 0, 0]"] * 10, {"classes": ["0", "1", "2"]}
    assert read("labels", [*indicators, "[2]"], **tags) == ["1|2", "0"] * 10 + ["2"]
    with pytest.raises(fb.UserError, match=r"--data\.decimal|'1,5'"):
        read("number", [*(f"{number}.234" for number in range(1, 21)), "1,5"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "metric", "least"),
    [("number", "r2", 0.6), ("survival", "concordance", 0.8), ("labels", "micro_f1", 0.8)],
)
def test_the_linear_model_learns_within_its_epsilon(kind, metric, least):
    table(kind, 1000, seed=1).to_csv("test.csv", index=False)
    data = options_for(kind, table(kind, 3000), test="test.csv")
    run = fit(fb.Auto(), data, trainer=private())
    assert run.figure(f"linear/{metric}") > least
    assert 2.9 < run.summary["privacy"]["epsilon"] <= 3
    assert len(fb.Predictor(run)("test.csv")) == 1000
    if kind == "number":
        assert run.figure("linear/coverage") == pytest.approx(0.9, abs=0.05)
