"""Whole runs with secure sums, and all that reaches their server."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from fedbeat.data.description.exchange import describe
from fedbeat.data.pipeline import load
from fedbeat.federation.private.simulated import describe_simulation
from fedbeat.privacy.agreement import PrivacyAgreement
from tests.own import read_rows, write_patients, write_reviews, write_rows
from tests.runs import (
    Wiretap,
    assert_same_weights,
    fit,
    killed,
    small_fedbeat,
    small_fedmd,
    weights,
)
from tests.toys import Halving, Trimmed

SECURE = {"privacy": fb.Privacy(secure=True), "devices": 1}
ONE, TWO = (fb.Plan(rounds=each, batch_size=16, lr=0.03) for each in (1, 2))
SMALL = fb.Blueprint("SmallCNN", channels=[4], hidden=0)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (fb.FedAvg(TWO), {"clip": 0.3, "server_optimizer": "momentum", "steps": Halving()}),
        (fb.FedAvg(TWO), {"personal": "batch_norm"}),
        (fb.Calibrated(fb.JointTransition(ONE, ONE)), {}),
        (fb.SCAFFOLD(replace(TWO, momentum=0)), {}),
        (small_fedbeat(warmup=ONE, estimate=ONE, correct=ONE, threshold=0.0), {}),
    ],
    ids=["steps", "personal", "joint", "scaffold", "fedbeat"],
)
def test_the_weights_and_metrics_are_those_of_the_open_run(sites, method, options):
    data, options = fb.FederatedData(**sites), options | {"devices": 1}
    opened, secure = (fit(method, data, SMALL, trainer=options | own) for own in ({}, SECURE))
    torch.testing.assert_close(weights(secure), weights(opened), rtol=1e-3, atol=1e-3)
    for name in ("loss", "holdout_agreement", "test_accuracy", "extracted"):
        assert secure.figure(name) == pytest.approx(opened.figure(name), abs=0.01)
    assert secure.summary["privacy"] == {"epsilon": None, "delta": None, "secure": True}
    assert not any(stage["clients"] for stage in secure.summary["stages"].values())
    assert not [name for row in secure.metrics for name in row if name.startswith("client/")]
    own = read_rows(secure.path / "privacy/clients/north/metrics.csv")
    first = next(float(row["value"]) for row in own if row["name"] == "loss")
    assert first == pytest.approx(opened.metrics[0]["client/north/loss"])


def test_fedmd_reaches_the_same_consensus_with_hidden_sizes(sites):
    plans = dict.fromkeys(("public", "private", "collaborate", "digest"), ONE)
    method = small_fedmd(participants=[], consensus=fb.Consensus(weights="samples"), **plans)
    data, taps = fb.FederatedData(**sites, public=sites["test"]), (Wiretap(), Wiretap())
    for tap, options in zip(taps, ({"devices": 1}, SECURE), strict=True):
        run = fit(method, data, SMALL, tap, options)
    opened, secure = (tap.of("collaborate", "learn")[0][1].tensors for tap in taps)
    torch.testing.assert_close(secure, opened)
    sizes = run.data["description"]["sizes"].values()
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("write", [write_patients, write_reviews, None])
def test_the_description_is_the_open_one_but_for_the_sizes(write, sites):
    source = "own.csv" if write else sites["source"]
    write and write(source)
    population = load(fb.FederatedData(source, clients=3), 0)
    terms = PrivacyAgreement(SECURE["privacy"], list(population.clients))
    secure, opened = describe_simulation(population, terms, Path(), ""), describe(population)
    assert secure.size == opened.size
    assert [*secure.mean, *secure.deviation] == pytest.approx([*opened.mean, *opened.deviation])
    blank = {"sizes": {}, "mean": (), "deviation": (), "hides_sizes": True}
    blank["rules"] = opened.rules  # They stay with each party, and are not described.
    assert replace(secure, **blank) == replace(opened, **blank)


def test_what_one_site_sends_has_the_same_form_whatever_its_data():
    def sent_by_north(source):
        fit(
            fb.Auto(trees=False, correct=False),
            fb.FederatedData(source),
            None,
            tap := Wiretap(),
            SECURE,
        )
        forms = set()
        for _, task, client, _, reply in tap.messages:
            scalars = re.sub(r'"[0-9a-f]{32,}"', "KEY", json.dumps(reply.scalars))
            assert not re.search(r"\d", scalars)
            assert set(reply.tensors) <= {"narrow", "wide"}
            assert all(
                (each.abs() > 2**30).all() for name, each in reply.tensors.items() if name == "wide"
            )
            forms |= {(task, scalars)} if client == "north" else set()
        return forms

    write_patients("first.csv", count=90)
    rows = read_rows("first.csv")
    write_rows("second.csv", [r | {"dose": 7} if r["client"] == "north" else r for r in rows[9:]])
    assert sent_by_north("first.csv") == sent_by_north("second.csv")


def test_a_killed_run_and_one_on_two_processes_end_with_the_same_weights(sites):
    def run(callbacks=None, run_dir="killed", **options):
        method, data = fb.FedAvg(TWO), fb.FederatedData(**sites)
        return fit(method, data, SMALL, callbacks, SECURE | options, run_dir=run_dir)

    killed(run, "train", 2, "(metrics)")
    assert_same_weights(run(), whole := run(tap := Wiretap(), "whole", devices=2))
    assert len([reply for *_, reply in tap.of("train", "train") if reply.tensors]) == 2 * 4
    assert whole.figure("loss") > 0


def test_a_client_that_diverges_stops_the_run(sites):
    class Diverging(fb.Averaging):
        def train(self, client, message):
            reply, is_bad = (
                super().train(client, message),
                (client.name, client.round) == ("east", 1),
            )
            return replace(reply, tensors={n: t + 40 * is_bad for n, t in reply.tensors.items()})

    class Own(fb.FedAvg):
        def stages(self, description, network):
            return [Diverging(**vars(super().stages(description, network)[0]))]

    with pytest.raises(fb.UserError, match="east changed a weight by more than 32"):
        fit(Own(TWO), fb.FederatedData(**sites), SMALL, trainer=SECURE)


@pytest.mark.parametrize(
    ("method", "options", "data", "reason"),
    [
        (fb.FedCorr(), {}, {}, "use another method than FedCorr"),
        (fb.Pooled(), {}, {}, "cannot run under --trainer.privacy"),
        (fb.FedAvg(), {"merge": "median"}, {}, "trainer.merge cannot apply"),
        (fb.FedAvg(), {"steps": Trimmed()}, {}, "trainer.steps cannot apply"),
        (fb.FedAvg(), {"compress": "int8"}, {}, "trainer.compress cannot apply"),
        (fb.FedAvg(), {}, {"clients": 1}, "No sum can hide the part of a single client"),
        (fb.FedAvg(), {"privacy": {"secure": True, "colluding": 2}}, {}, "need from 4"),
        (fb.FedAvg(), {"privacy": {"colluding": 2}}, {}, "do nothing without"),
    ],
)
def test_what_needs_single_replies_is_refused(method, options, data, reason):
    data = fb.FederatedData("digits", samples_per_client=20, **{"clients": 3, **data})
    with pytest.raises(fb.UserError, match=reason):
        fit(method, data, trainer=SECURE | options)
