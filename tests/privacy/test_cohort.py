"""With secure sums, no two totals of a run differ by one site."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation.private.guard import Guard
from fedbeat.federation.private.sums import Sums
from fedbeat.sites.address import Address
from fedbeat.sites.coordinator import Coordinator
from tests.runs import Wiretap, fit, small_fedmd

SECURE = {"privacy": fb.Privacy(secure=True), "devices": 1}
ONE = fb.Plan(rounds=1, batch_size=16, lr=0.1, epochs=3)
SIZES = {"north": 150, "south": 120, "west": 100, "odd": 60}


def write_sites(odd_labels="sound"):
    """Two classes that lie apart. The site `odd` has them swapped, one for all, or only cases."""
    random = np.random.default_rng(0)
    client = np.repeat(list(SIZES), list(SIZES.values()))
    is_odd, truth = client == "odd", random.integers(2, size=len(client))
    truth = np.where(is_odd & (odd_labels == "registry"), 1, truth)
    x = random.normal(size=(len(client), 2)) + 3 * truth[:, None]
    given = {"reversed": 1 - truth, "one label": 1}.get(odd_labels, truth)
    if odd_labels == "one label":
        x[is_odd] = random.normal(size=(SIZES["odd"], 2))
    np.savez("sites.npz", x=x.astype("f4"), y=np.where(is_odd, given, truth), client=client)
    np.savez("public.npz", x=x[:40].astype("f4"), y=truth[:40])
    return "sites.npz"


@pytest.fixture
def totals(monkeypatch):
    """For each total that the server unmasks, its call and every site's terms before masking."""
    unmasked, parts = [], defaultdict(dict)

    def terms(self, call, *rest, original=Guard._summands):
        parts[self.name] = original(self, call, *rest)
        return parts[self.name]

    def total(self, call, *rest, original=Sums._secure_total):
        parts.clear()
        result = original(self, call, *rest)
        unmasked.append((call, dict(parts)))
        return result

    monkeypatch.setattr(Guard, "_summands", terms)
    monkeypatch.setattr(Sums, "_secure_total", total)
    return unmasked


def assert_every_site_is_in(totals):
    """A site that sends only zeros is not in a total, whatever its masks."""
    assert totals
    for call, parts in totals:
        assert set(parts) == set(SIZES), call
        if call.task == "vote_secretly":
            continue  # This counts the sites that contradict the others.
        has_part = set()
        for terms in parts.values():
            data = {name: each for name, each in terms.items() if name != "numbers"} or terms
            has_part.add(any(each.any() for each in data.values()))
        assert len(has_part) == 1, call


def test_a_registry_of_true_cases_is_in_every_total_and_stops_nothing(totals, caplog):
    data = fb.FederatedData(write_sites("registry"), holdout=0.2)
    fit(fb.Auto(trees=False, correct=False), data, trainer=SECURE)
    assert_every_site_is_in(totals)
    assert "Client odd" not in caplog.text


@pytest.mark.parametrize(
    ("method", "odd_labels"),
    [(fb.Auto(), "reversed"), (fb.Calibrated(fb.JointTransition(ONE, ONE)), "one label")],
)
def test_a_site_that_contradicts_the_others_stops_the_run(method, odd_labels, totals, caplog):
    data = fb.FederatedData(write_sites(odd_labels), holdout=0.2)
    with pytest.raises(fb.UserError, match="A site's labels contradict") as stop:
        fit(method, data, trainer=SECURE)
    assert_every_site_is_in(totals)
    assert totals[-1][0].task == "vote_secretly" and "odd" not in str(stop.value)
    assert caplog.text.count("Client ") == caplog.text.count("Client odd") == 1


def test_a_stopped_run_repeats_its_totals_and_goes_on_only_if_the_site_insists(totals, caplog):
    def start():
        totals.clear()
        method = fb.Auto(trees=False, correct=False)
        return fb.FederatedTrainer("cpu", **SECURE).fit(method, data, run_dir="run")

    def stopped_after():
        with pytest.raises(fb.UserError, match="contradict"):
            start()
        return [
            (call.task, [term.tolist() for terms in parts.values() for term in terms.values()])
            for call, parts in totals
            if call.stage == "learners"
        ]

    data = fb.FederatedData(write_sites("reversed"))
    first, again = stopped_after(), stopped_after()
    assert again and all(total in first for total in again)
    write_sites("sound")
    with pytest.raises(fb.UserError, match="run_dir"):
        start()
    assert not [call for call, _ in totals if call.stage == "learners"]

    write_sites("reversed")
    Path(re.search(r"empty file (\S+right)", caplog.text)[1]).touch()
    assert start().finished == ["learners", "blend"] and "insists on them" in caplog.text
    assert_every_site_is_in(totals)


def test_an_open_run_still_outvotes_that_site(totals):
    method = fb.Auto(trees=False, correct=False)
    run = fit(method, fb.FederatedData(write_sites("reversed")), trainer={"devices": 1})
    assert run.summary["stages"]["blend"]["clients"]["odd"]["outvoted"] == 1


def test_so_it_is_in_fedmd_and_under_epsilon(totals):
    plans = dict.fromkeys(("public", "private", "collaborate", "digest"), replace(ONE, epochs=1))
    data = fb.FederatedData(write_sites(), public="public.npz", holdout=0.2)
    fit(small_fedmd(participants=[], **plans), data, "MLP", trainer=SECURE)
    data = fb.FederatedData("sites.npz", classes=["0", "1"])
    both = SECURE | {"privacy": fb.Privacy(secure=True, epsilon=3)}
    fit(fb.FedAvg(replace(ONE, participation=0.5)), data, trainer=both)
    assert_every_site_is_in(totals)


HALF = replace(ONE, participation=0.75)
EXCLUDING = [
    (fb.FedAvg(HALF), {}, {}, "set --method.train.participation 1"),
    (fb.Calibrated(fb.JointTransition(ONE, HALF)), {}, {}, "--method.method.joint.participation 1"),
    (fb.FedMD([fb.Participant("MLP", weight=0.0)]), {}, {}, "participants a weight above 0"),
    (fb.FedCorr(), {}, {}, "use another method than FedCorr"),
    (fb.FedNoRo(), {}, {}, "use another method than FedNoRo"),
    (fb.FedELC(), {}, {}, "use another method than FedELC"),
    (fb.RHFL(), {}, {}, "use another method than RHFL"),
    (fb.FedAvg(ONE), {}, {"min_replies": 3}, "leave out --trainer.min_replies"),
    (fb.Auto(), {"availability": fb.Availability(0.1)}, {}, "leave out --data.availability"),
]


@pytest.mark.parametrize(("method", "data", "trainer", "remedy"), EXCLUDING)
def test_an_option_that_leaves_a_site_out_is_refused_at_the_start(method, data, trainer, remedy):
    options, tap = fb.FederatedData(write_sites(), **data), Wiretap()
    with pytest.raises(fb.UserError, match=remedy):
        fit(method, options, None, tap, SECURE | trainer)
    assert not tap.messages
    if not data:  # Real sites have no simulated absences.
        coordinator = Coordinator(Address.parse("127.0.0.1:1"), 4, None, 9, 9, listen=None)
        with pytest.raises(fb.UserError, match=remedy):
            coordinator.serve(
                fb.FederatedTrainer("cpu", **SECURE | trainer),
                method,
                options,
                None,
                0,
                Path("run"),
            )


@dataclass(frozen=True)
class Excluding(fb.Averaging):
    how: str = ""

    def round(self, server, state):
        return self.average(server, state, server.clients[self.how == "asks fewer" :])

    def train(self, client, message):
        reply = super().train(client, message)
        if client.name == "odd" and self.how == "sends zeros":
            return fb.Message(message.tensors, {"count": 0})
        if client.name != "odd":
            client.report("of_the_others", len(client.train))
        return reply


@dataclass(frozen=True)
class Own(fb.Method):
    how: str

    def stages(self, description, network):
        module = fb.Blueprint(fb.NoisyClassifier, network=fb.network_for(description, network))
        return [Excluding("train", ONE, module, how=self.how)]


@pytest.mark.parametrize(
    ("how", "reason"),
    [("asks fewer", "asks 3 of the 4 clients"), ("sends zeros", "odd has no samples or no weight")],
)
def test_a_stage_that_leaves_a_site_out_gets_no_total(how, reason, totals):
    with pytest.raises(fb.UserError, match=reason):
        fit(Own(how), fb.FederatedData(write_sites()), trainer=SECURE)
    assert not [call for call, _ in totals if call.stage == "train"]


def test_a_metric_that_a_site_lacks_is_not_summed(caplog):
    run = fit(Own("reports less"), fb.FederatedData(write_sites()), trainer=SECURE)
    assert "loss" in run.metrics[0] and "of_the_others" not in run.metrics[0]
    assert "Only some clients measure of_the_others" in caplog.text


def test_a_site_with_no_held_out_rows_does_not_cost_the_run_its_scores(caplog):
    x = torch.arange(63.0)[:, None].numpy()
    np.savez("few.npz", x=x, y=np.arange(63) % 2, client=np.repeat(list("abc"), [31, 31, 1]))
    data = fb.FederatedData("few.npz", holdout=0.2)
    opened, secure = (fit(fb.FedAvg(ONE), data, trainer=each) for each in ({"devices": 1}, SECURE))
    assert secure.figure("holdout_scored") == opened.figure("holdout_scored") > 0
    assert "Only some clients" not in caplog.text
