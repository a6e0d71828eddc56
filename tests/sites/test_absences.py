"""Sites that are killed, or fail, in the middle of a run. Only the slow trial has processes."""

import re
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import fedbeat as fb
from fedbeat.cli.sites import build_method
from fedbeat.errors import TemporaryError
from fedbeat.federation.protocol import Call
from fedbeat.methods.stages.auto import blending
from fedbeat.methods.stages.auto.learning import Learning
from fedbeat.privacy.masks import MASKED
from fedbeat.settings import plain
from fedbeat.sites.address import Address
from fedbeat.sites.connection.listener import NO_REPLY, NoReply
from fedbeat.sites.consent import Consent
from fedbeat.sites.coordinator import Coordinator
from fedbeat.sites.reply_summary import MEANINGS
from fedbeat.sites.roster import Roster
from fedbeat.sites.site import Site
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import from_bytes, to_bytes
from tests.frozen import WIDTH, Probe
from tests.hospitals import patients
from tests.own import read_rows
from tests.runs import assert_same_weights, fit
from tests.sites.federations import NAMES, config_of

TRAINER = partial(fb.FederatedTrainer, "cpu", 1, progress=False)
SECURE = fb.Privacy(secure=True)
SHORT = fb.Plan(rounds=2, batch_size=32, lr=0.03)
ONE_AT_A_TIME = threading.Lock()


@pytest.fixture(autouse=True)
def _tables():
    Path("all").mkdir()
    for at, name in enumerate(NAMES):
        rows = patients(60 + 11 * at, np.random.default_rng(at))
        for path in (f"{name}.csv", f"all/{name}.csv"):
            rows.to_csv(path, index=False)


@dataclass
class Network:
    """Three sites in this process, of which east can be killed.

    Args:
        kills: The moments at which east is killed, in order, each as (stage, round, task).
        unnoticed: Those at which it dies just after its reply, and is back for the next question.
        comes_back: Whether it is started again.
    """

    kills: list = field(default_factory=list)
    unnoticed: tuple = ()
    comes_back: bool = True
    sites: dict = field(default_factory=dict)
    asked: list = field(default_factory=list)
    allowed: tuple = ()
    order_sizes: list = field(default_factory=list)

    def serve(self, method, network=None, **options):
        address = Address.parse("127.0.0.1:1")
        coordinator = Coordinator(address, 3, None, 60, 9, self._listen)
        data = fb.FederatedData("unread")

        def wait_for(roster, names, count, seconds, original=Roster.wait_for):
            is_hopeless = not (self.comes_back or self.kills)
            return original(roster, names, count, 0 if is_hopeless else seconds)

        with patch.object(Roster, "wait_for", wait_for):
            return coordinator.serve(TRAINER(**options), method, data, network, 0, Path("run"))

    def start(self, name):
        data = fb.FederatedData(f"{name}.csv")
        folder, own = (
            SiteFolder(Path(name).resolve(), name),
            plain({"method": fb.Auto(), "network": None}),
        )
        consent = Consent(None, None, Path("ledger"))
        self.sites[name] = Site(
            folder, None, data, TRAINER, own, self.allowed, build_method, consent
        )
        return in_thread(partial(self._greet, Connection(self, name)))

    @contextmanager
    def _listen(self, *arguments):
        self._greet = arguments[-1]
        for name in NAMES:
            self.start(name)
        yield


@dataclass(eq=False)
class Connection:
    network: Network
    name: str
    key_name: str = ""
    is_open: bool = True
    asked_at: None = None

    def tell(self, content):
        pass

    def ask(self, content):
        network, message, future = self.network, from_bytes(content), Future()
        call = Call(*message.scalars.get("call", ["", "", 0, 0]))
        moment = (call.stage, call.round, call.task) if call.step in ("", MASKED) else ()
        network.asked.append((self.name, *moment))
        network.order_sizes.append((self.name, len(content)))
        dies = self.is_open and self.name == "east" and network.kills[:1] == [moment]
        if self.is_open:
            with ONE_AT_A_TIME:
                reply = to_bytes(network.sites[self.name].answer(message))
        if self.is_open and (moment in network.unnoticed or not dies):
            future.set_result(reply)
        else:
            future.set_exception(NoReply(NO_REPLY))
        if dies:
            self.is_open = False
            network.kills.pop(0)
            if network.comes_back:
                network.start(self.name).result(60)
        return future


def absences():
    rows = read_rows("run/absences.csv")
    assert {row["client"] for row in rows} == {"east"}
    return [(row["stage"], int(row["round"]), row["round_counted"] == "True") for row in rows]


def assert_record_explains_every_sum(site):
    """Each kind of reply with tensors, from Auto's stages, is put in plain words in the record."""
    record = "".join(Path(site, "privacy/record.txt").read_text().split())
    lines = read_rows(f"{site}/privacy/sent.csv")
    with_tensors = {line["kind"] for line in lines if re.search(r"\[|tensors", line["content"])}
    kinds = {kind for kind in with_tensors if re.match(r"(learners|blend): ", kind)}
    assert {
        "learners: sum_up",
        "learners: sum_classes",
        "blend: weigh",
        "blend: hand_over",
    } <= kinds
    for kind in kinds:
        meaning = MEANINGS.get(kind) or MEANINGS[kind.partition(": ")[2]]
        assert "".join(meaning.split()) in record


def scores_of(run):
    """Every stage's figures, but for its time and bytes."""
    return {
        (stage, name): value
        for stage, figures in run.summary["stages"].items()
        for name, value in figures.items()
        if name != "seconds" and "bytes" not in name
    }


@pytest.mark.parametrize("privacy", [None, SECURE], ids=["open", "secure"])
@pytest.mark.slow
def test_auto_is_the_same_although_a_site_is_killed_in_every_stage(privacy, caplog, monkeypatch):
    monkeypatch.setattr(blending, "MIN_EVIDENCE", -1e9)  # So that `blend` has rounds.
    undisturbed = fit(
        fb.Auto(), fb.FederatedData("all"), trainer={"privacy": privacy, "devices": 1}
    )
    vote = "vote_secretly" if privacy else "vote"
    kills = [("learners", 1, "sum_up"), ("learners", 1, vote), ("learners", 2, "sum_up")]
    kills += [("blend", 0, "weigh"), ("blend", 1, "sum_up")]
    kills += [("blend", blending.BRIEF.rounds + 1, "hand_over")]
    network = Network(list(kills), unnoticed=(("learners", 2, "sum_up"), ("blend", 0, "weigh")))
    run = network.serve(fb.Auto(), privacy=privacy)
    assert not network.kills
    assert_same_weights(run, undisturbed)
    assert_same_weights("east", undisturbed)
    assert scores_of(run) == scores_of(undisturbed)
    assert absences() == [(stage, round, False) for stage, round, _ in kills]
    assert "for east to come back" in caplog.text
    assert "Traceback" not in caplog.text and "left out of round" not in caplog.text
    assert_record_explains_every_sum("east")


def test_so_is_auto_with_a_network():
    kills = [("warmup", 0, "doubt"), ("warmup", 2, "train"), ("balance", 1, "share")]
    kills += [
        ("joint", 1, "validate"),
        ("joint", 3, "hand_over"),
        ("calibrate", 1, "score_candidates"),
    ]
    method, options = fb.Auto(warmup=SHORT, joint=SHORT), {"server_optimizer": "momentum"}
    run = Network(list(kills)).serve(method, fb.Blueprint("MLP"), **options)
    assert absences() == [(stage, round, False) for stage, round, _ in kills]
    assert_same_weights(run, fit(method, fb.FederatedData("all"), "MLP", trainer=options))


@pytest.mark.parametrize("privacy", [None, SECURE], ids=["open", "secure"])
def test_frozen_weights_reach_a_site_once_each_time_that_it_starts(privacy):
    method, options = fb.Auto(warmup=SHORT, joint=SHORT), {"privacy": privacy}
    network = Network([("joint", 2, "train")], allowed=("tests.frozen.Probe",))
    run = network.serve(method, fb.Blueprint(Probe), **options)
    simulated = fit(method, fb.FederatedData("all"), Probe, trainer=options)
    assert_same_weights(run, simulated)
    assert_same_weights("east", simulated)
    # The head has two rows of WIDTH floats. The batch norm and `scale` alone have five.
    large = [name for name, size in network.order_sizes if size > 4 * 5 * WIDTH]
    assert sorted(large) == ["east", "east", "north", "south"]


def test_an_open_average_goes_on_without_a_site_and_records_that():
    Network([("train", 2, "train")]).serve(fb.FedAvg(fb.Plan(rounds=3)))
    assert absences() == [("train", 2, True)]
    away = fb.Availability(absences=[fb.Absence("east", 2, 2)])
    data = fb.FederatedData("all", availability=away)
    assert_same_weights("run", fit(fb.FedAvg(fb.Plan(rounds=3)), data))


def test_the_best_round_is_chosen_by_scores_from_the_same_sites(monkeypatch):
    def validate(self, client, message):
        """All weights are equally good, and east's labels are the easy ones."""
        return fb.Message(scalars={"score": int(client.name == "east"), "held_out": 1})

    monkeypatch.setattr(fb.Averaging, "validate", validate)
    network = Network([("train", 2, "train")], comes_back=False)
    run = network.serve(fb.FedAvg(fb.Plan(rounds=3), keep_best=True))
    assert run.figure("chosen_round") == 3  # A tie goes to the later round.


@pytest.mark.parametrize(
    ("method", "options"),
    [(fb.FedAvg(SHORT), {"privacy": SECURE}), (fb.FedAvg(SHORT), {"min_replies": 3})],
    ids=["secure", "min_replies"],
)
def test_the_others_are_not_asked_alone_and_the_run_resumes_later(method, options):
    network = Network([("train", 2, "train")], comes_back=False)
    with pytest.raises(TemporaryError, match="Waited 60 s for east"):
        network.serve(method, **options)
    assert network.asked.count(("north", "train", 2, "train")) == 1
    assert network.sites["north"].outcome is None
    run = Network().serve(method, **options)
    assert_same_weights(run, fit(method, fb.FederatedData("all"), trainer=options))


def test_a_site_that_drops_out_of_a_round_again_and_again_stops_the_run():
    network = Network([("learners", 1, "sum_classes")] * 9)
    with pytest.raises(fb.UserError, match="failed 5 times for want of east"):
        network.serve(fb.Auto())
    assert len(network.kills) == 4


def test_a_clients_error_stops_auto_at_once(monkeypatch, caplog):
    def vote(self, client, message, original=Learning.vote):
        assert client.name != "east", "a private word"
        return original(self, client, message)

    monkeypatch.setattr(Learning, "vote", vote)
    with pytest.raises(fb.UserError, match=r"(?s)Client east raised an error.*a private word"):
        fit(fb.Auto(), fb.FederatedData("all"), trainer={"devices": 1})
    with pytest.raises(fb.UserError, match="Client east failed: its own output has the error"):
        (network := Network()).serve(fb.Auto())
    assert network.asked.count(("east", "learners", 1, "vote")) == 1
    assert "Client east failed" in str(network.sites["north"].outcome)


# A site that gets SIGKILL in the middle of a stage's third exchange.
DYING = """
import os, signal, fedbeat.cli.main as cli
from fedbeat.federation.transport.worker import Worker
answer = Worker.answer
def dying(self, call, *rest):
    reply = answer(self, call, *rest)
    if call.stage == {stage!r} and call.exchange == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return reply
Worker.answer = dying
cli.main()
"""


@pytest.mark.slow
def test_auto_outlives_a_process_that_is_killed_in_each_stage(federation):
    federation.opt_out()
    stages = ["learners", "blend"]
    federation.serve(config_of(fb.Auto()), "--sites", 3)

    def join(name, **options):
        federation.join(name, "--name", name, "--data.source", f"{name}.csv", **options)

    join("north")
    join("south")
    for stage in stages:
        join("east", program=("-c", DYING.format(stage=stage)))
        federation.finish("east", status=-9)
    join("east")
    federation.finish()
    assert [row["stage"] for row in read_rows("coordinator/absences.csv")] == stages
    assert "waiting for east" in federation.said("north")
    assert "Traceback" not in federation.everything()
    assert_same_weights("east", fit(fb.Auto(), fb.FederatedData("all")))
