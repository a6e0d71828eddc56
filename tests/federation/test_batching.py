"""Clients that answer together give the same run as clients that answer one by one."""

import math

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.description import Description
from fedbeat.federation.client import batching
from fedbeat.federation.message import ROWS
from fedbeat.methods.stages.auto import blending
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
    monkeypatch.setattr(blending, "MIN_EVIDENCE", -math.inf)
    monkeypatch.setattr(blending, "THOROUGH", blending.THOROUGH._replace(rounds=1))


@pytest.mark.parametrize(
    ("kind", "classes", "seed"),
    [
        ("table", 2, 0),
        pytest.param("table", 5, 1, marks=pytest.mark.slow),
        pytest.param("text", 3, 3, marks=pytest.mark.slow),
    ],
)
def test_weights_metrics_and_bytes_do_not_depend_on_cohorts(
    short, monkeypatch, kind, classes, seed
):
    data = write_crowd(kind, classes, seed)
    apart = fit(fb.Auto(), data, callbacks=[Wiretap()], trainer=ONE, run_dir="apart")
    together = fit(fb.Auto(), data, trainer=ONE, run_dir="together")
    monkeypatch.setattr(batching, "MAX_MEMBERS", 5)
    spread = fit(fb.Auto(), data, trainer={"devices": 2, "threads": 1}, run_dir="spread")
    for run in (together, spread):
        assert_same_weights(apart, run)
        assert figures_by_round(apart) == figures_by_round(run)
        assert fb.audit(apart).rows == fb.audit(run).rows


def test_a_client_is_sent_only_its_own_terms_once_it_has_named_them(short):
    """Each client has 24 rows with words of its own, so that those words are not rare."""
    rows = [
        {"text": f"w{client}a w{client}b {label}", "label": label, "client": client}
        for client in range(8)
        for label in ["good", "bad"] * 12
    ]
    texts = pd.DataFrame(rows)
    texts["text"] += [f" n{index}" for index in range(len(texts))]  # Equal texts count once.
    texts.to_csv("texts.csv", index=False)
    tap = Wiretap()
    fit(fb.Auto(correct=False), fb.FederatedData("texts.csv"), callbacks=[tap], trainer=ONE)
    name = "linear/weights"
    visits = [
        (sent.tensors, reply.tensors)
        for client, sent, reply in tap.of("learners", "sum_up")
        if client == "2" and name in reply.tensors
    ]
    (first_sent, first_reply), (second_sent, _) = visits[:2]
    own_rows = first_reply[name + ROWS]
    assert len(own_rows) < len(first_sent[name]) / 2
    assert second_sent[name + ROWS].equal(own_rows)
    assert len(second_sent[name]) == len(own_rows)


def test_a_cohort_is_limited_in_rows_and_a_large_client_is_alone():
    sizes = {"a": 20_000, "b": 9000, "c": 7000, "d": 400, "e": 3}
    described = Description("vector", [1], ["no", "yes"], sizes)
    assert batching.batch_clients(list(sizes), described, 9) == [["a"], ["b", "c"], ["d", "e"]]
