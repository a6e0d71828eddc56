"""Clients that answer together give the same run as clients that answer one by one."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fedbeat.methods.stages.blend import blending, mixture, trees
from fedbeat.methods.stages.blend.likelihood import Labels

import fedbeat as fb
from fedbeat.federation.client import cohort
from fedbeat.federation.message import ROWS
from tests.runs import Wiretap, assert_same_weights, figures_by_round, fit

ONE = {"devices": 1, "threads": 1}


def write_crowd(kind, classes, seed):
    """Workers with 1 to 40 rows each. The largest gives one label to everything."""
    random = np.random.default_rng(seed)
    client = np.repeat(np.arange(12), [45, 1, 2, *random.integers(3, 40, 9)])
    true = random.integers(classes, size=len(client))
    x = np.eye(classes)[true] @ random.normal(size=(classes, 5)) + random.normal(
        size=(len(true), 5)
    )
    rows = pd.DataFrame(x).add_prefix("x")
    if kind == "text":
        words = (3 * x + 100 * np.arange(5)).astype(int)
        rows = pd.DataFrame({"text": [" ".join(f"w{word}" for word in own) for own in words]})
    label = np.where(random.random(len(true)) < 0.2, 0, true) * (client > 0)
    rows.assign(label=label, client=client).to_csv("crowd.csv", index=False)
    return fb.FederatedData("crowd.csv")


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(blending, "EVIDENCE", -math.inf)
    monkeypatch.setattr(blending, "MOST_ROUNDS", 1)
    monkeypatch.setattr(trees, "MOST_ROUNDS", 1)


@pytest.mark.parametrize(
    ("kind", "classes", "seed"), [("table", 2, 0), ("table", 5, 1), ("text", 3, 3)]
)
def test_weights_metrics_and_bytes_do_not_depend_on_cohorts(
    short, monkeypatch, kind, classes, seed
):
    data = write_crowd(kind, classes, seed)
    apart = fit(fb.Auto(), data, callbacks=[Wiretap()], trainer=ONE, run_dir="apart")
    together = fit(fb.Auto(), data, trainer=ONE, run_dir="together")
    monkeypatch.setattr(cohort, "MOST_MEMBERS", 5)
    spread = fit(fb.Auto(), data, trainer={"devices": 2, "threads": 1}, run_dir="spread")
    for run in (together, spread):
        assert_same_weights(apart, run)
        assert figures_by_round(apart) == figures_by_round(run)
        assert fb.audit(apart).rows == fb.audit(run).rows


def test_a_client_is_sent_only_its_own_terms_once_it_has_named_them(short):
    tap = Wiretap()
    fit(fb.Auto(correct=False), write_crowd("text", 2, 0), callbacks=[tap], trainer=ONE)
    first, second = [each for each in tap.of("linear", "slope") if each[0] == "2"][:2]
    whole, own = first[1].tensors["weights"], first[2].tensors["weights" + ROWS]
    assert len(own) < len(whole) / 4
    assert second[1].tensors.keys() == {"weights", "weights" + ROWS}
    assert second[1].tensors["weights" + ROWS].equal(own)


def test_a_cohort_is_limited_in_rows_and_a_large_client_is_alone():
    sizes = {"a": 20_000, "b": 9000, "c": 7000, "d": 400, "e": 3}
    described = SimpleNamespace(sizes=sizes, num_classes=2)
    assert cohort.in_cohorts(list(sizes), described, 9) == [["a"], ["b", "c"], ["d", "e"]]


@pytest.mark.parametrize("seed", range(18))
def test_a_mixtures_slope_is_exactly_the_sum_of_the_clients(seed):
    torch.manual_seed(seed)
    classes, sizes = (
        (2, 3, 5, 10, 17, 40)[seed % 6],
        torch.randint(1, 4 + seed % 5 * 9, [9]).tolist(),
    )
    own = {"shares": torch.rand(2), "bias": torch.randn(classes), "own_shares": torch.rand(1)}
    if seed >= 6:
        noise = torch.randn((1,) if seed < 12 else (classes, classes))
        own |= {"noise": noise, "spread": torch.rand(1)}

    def slope(sizes, candidates, shifts, labels, is_trusted):
        given = Labels(labels, sizes, labels >= 0, is_trusted)
        return mixture.slope(own, candidates, given, shifts).tensors["slope"]

    count = sum(sizes)
    rows = torch.randn(count, 2, classes), torch.randn(count, classes)
    rows += torch.randint(classes, [count]), torch.rand(count) < 0.1
    apart = zip(([size] for size in sizes), *(each.split(sizes) for each in rows), strict=True)
    assert slope(sizes, *rows).equal(sum(slope(*each) for each in apart))
