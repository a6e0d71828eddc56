"""Secure sums between sites that run in this process: their messages, restarts and model."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.data.description.columns import PartlyYesOrNo
from fedbeat.privacy import masks
from fedbeat.sites.address import Address
from fedbeat.sites.connection.listener import NoReply
from fedbeat.sites.coordinator import Coordinator
from fedbeat.sites.dry_run import LocalConnection
from fedbeat.sites.waiting import in_thread
from tests.hospitals import patients
from tests.own import read_rows, write_reviews, write_rows
from tests.runs import assert_same_weights, fit, weights
from tests.sites.test_privacy import SECURE, TRAINER, site

SIZES = {"east": 150, "north": 60, "south": 30}
TWO_ROUNDS = fb.FedAvg(fb.Plan(rounds=2, epochs=1))


@pytest.fixture(autouse=True)
def _tables():
    Path("all").mkdir()
    for seed, (name, size) in enumerate(SIZES.items()):
        patients(size, np.random.default_rng(seed)).to_csv(f"all/{name}.csv", index=False)


class Killed(BaseException):
    """Ends the coordinator, with no chance to tell the sites."""


class Connection(LocalConnection):
    def __init__(self, cohort, name):
        super().__init__(cohort.sites[name])
        self.cohort, self.name = cohort, name

    def ask(self, content):
        reply = super().ask(content) if self.is_open else None
        if self.is_open and self.name == "south":
            self.cohort.after_reply_of_south()
        if not self.is_open:
            reply = Future()
            reply.set_exception(NoReply("is away."))
        return reply


class Cohort:
    """Runs a coordinator and its sites. `faults` has a function by the number of south's reply."""

    def __init__(self, folder, names=tuple(SIZES), faults=None):
        self.folder, self.faults, self.replies = Path(folder), faults or {}, 0
        self.sites = {name: self.start_site(name) for name in names}
        self.connections = {}

    def start_site(self, name):
        return site(name, SECURE, self.folder / name, f"all/{name}.csv", categorical=None)

    def connect(self, name):
        self.connections[name] = Connection(self, name)
        return in_thread(partial(self.greet, self.connections[name]))

    def after_reply_of_south(self):
        self.replies += 1
        self.faults.get(self.replies, lambda cohort: None)(self)

    def cut_link(self):
        self.connections["south"].is_open = False
        return self.connect("south")

    def restart_site(self):
        self.sites["south"] = self.start_site("south")
        return self.cut_link()

    def kill_coordinator(self):
        raise Killed

    def serve(self, method, network=None, callbacks=None):
        @contextmanager
        def listen(*arguments):
            self.greet = arguments[-1]
            for name in self.sites:
                self.connect(name)
            yield

        coordinator = Coordinator(
            Address.parse("127.0.0.1:1"), len(self.sites), None, 60, 99, listen
        )
        trainer, data = TRAINER(privacy=SECURE, callbacks=callbacks), fb.FederatedData("unread")
        return coordinator.serve(trainer, method, data, network, 0, self.folder / "coordinator")

    def sent(self, name):
        return [row["kind"] for row in read_rows(self.folder / name / "privacy/sent.csv")]


@pytest.fixture
def mask_uses(monkeypatch):
    """How often each AES key was added, and how often it was subtracted."""
    uses = Counter()

    def apply_masks(summands, keys_and_signs, original=masks.apply_masks):
        uses.update(keys_and_signs)
        original(summands, keys_and_signs)

    monkeypatch.setattr(masks, "apply_masks", apply_masks)
    return uses


@pytest.mark.slow
def test_no_mask_is_used_twice_and_the_model_is_the_same_whoever_restarts(mask_uses):
    whole = Cohort("whole")
    expected = whole.serve(TWO_ROUNDS)
    first_sum = whole.sent("south").index("train: train") + 1

    class RestartingBetweenRounds:
        def on_round_end(self, row):
            cohort.restart_site().result()

    # Each strikes once the others have masked their answers, so those are asked for again.
    faults = {
        first_sum: Cohort.restart_site,
        first_sum + 9: Cohort.cut_link,
        first_sum + 29: Cohort.kill_coordinator,
    }
    cohort = Cohort("broken", faults=faults)
    with pytest.raises(Killed):
        cohort.serve(TWO_ROUNDS, callbacks=RestartingBetweenRounds())
    assert_same_weights(cohort.serve(TWO_ROUNDS), expected)
    sent = cohort.sent("east")
    assert sent.count("train: train") == 2 + 3 and sent.count("secure sum: offer") == 1 + 4
    assert set(mask_uses.values()) == {1}


def test_two_sites_fit_the_model_of_a_plain_simulation_and_set_up_only_once():
    Path("all/north.csv").unlink()
    cohort = Cohort("sites", ["east", "south"])
    run = cohort.serve(fb.Auto(trees=False))
    assert_same_weights(run, fit(fb.Auto(trees=False), fb.FederatedData("all")))
    sent = Counter(cohort.sent("south"))
    once = "hello", "enlist", "secure sum: offer", "secure sum: agree", "describe", "brief"
    assert [sent[kind] for kind in once] == [1] * len(once)
    assert sent["(description): classes"] == sent["(description): account"] == 2
    assert sent["learners: (metrics)"] == sum(row["stage"] == "learners" for row in run.metrics)


def test_a_column_that_is_yes_or_no_at_only_some_sites_becomes_categories_at_all():
    for name, answers in (("east", "YNC"), ("north", "YN"), ("south", "N")):
        table = pd.read_csv(f"all/{name}.csv")
        table.assign(face=np.resize(list(answers), len(table))).to_csv(
            f"all/{name}.csv", index=False
        )
    cohort = Cohort("sites", faults={45: Cohort.restart_site})
    run = cohort.serve(fb.Auto(trees=False))
    assert cohort.sent("south").count("hello") == 2
    assert_same_weights(run, fit(fb.Auto(trees=False), fb.FederatedData("all")))


def test_a_site_reads_no_column_as_categories_that_it_has_set_aside(monkeypatch):
    def clash(*arguments):
        raise PartlyYesOrNo(["surname"])

    for name in SIZES:
        table = pd.read_csv(f"all/{name}.csv")
        table["surname"] = [f"{name} family {row}" for row in table.index]
        table.to_csv(f"all/{name}.csv", index=False)
    monkeypatch.setattr("fedbeat.sites.admission.describe_privately", clash)
    with pytest.raises(fb.UserError, match="no feature at this site"):
        Cohort("sites").serve(TWO_ROUNDS)


def write_texts():
    write_reviews("reviews.csv")
    rows = [{"text": row["text"], "label": row["label"]} for row in read_rows("reviews.csv")]
    for name, part in zip(SIZES, np.split(rows, [len(rows) // 2, len(rows) * 5 // 6]), strict=True):
        write_rows(f"all/{name}.csv", list(part))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "texts", "network"])
def test_secure_sites_of_unequal_size_fit_the_model_of_a_plain_simulation(kind):
    if kind == "texts":
        write_texts()
    # With `epochs` open, the number of passes follows from the mean size.
    plan = fb.Plan(rounds=2, epochs=None)
    method, network = fb.Auto(warmup=plan, joint=plan), None
    if kind == "network":
        network = fb.Blueprint("MLP", dropout=0.2)
    at_sites = Cohort("sites").serve(method, network)
    simulated = fit(method, fb.FederatedData("all"), network, trainer={"devices": 1})
    tolerance = 1e-4 if network else 0
    torch.testing.assert_close(weights(at_sites), weights(simulated), rtol=0, atol=tolerance)


def test_a_site_that_is_back_before_the_next_question_of_the_description_is_enlisted_again(caplog):
    def restart_unnoticed(cohort):
        closed = Connection(cohort, "south")
        closed.is_open = False
        cohort.connections["south"].ask = closed.ask
        cohort.sites["south"] = cohort.start_site("south")
        cohort.connect("south")
        while caplog.text.count("Site south has come") < 2:
            time.sleep(0.01)

    caplog.set_level(logging.INFO, "fedbeat")
    cohort = Cohort("sites", ["east", "south"], faults={4: restart_unnoticed})
    assert cohort.serve(fb.FedAvg(fb.Plan(rounds=1))).finished == ["train"]
    assert cohort.sent("east").count("secure sum: offer") == 2
