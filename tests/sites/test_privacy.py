"""What a site lets out, and what it refuses. All but the slow trials run in one process."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.cli.sites import build_method
from fedbeat.federation.protocol import Call
from fedbeat.methods.stages.outvoting import set_insistence
from fedbeat.privacy.exposure import who_learns_what
from fedbeat.privacy.ledger import Ledger
from fedbeat.privacy.noise import Bounded
from fedbeat.reports.evaluation import Evaluation
from fedbeat.reports.single_run import single_run_sections
from fedbeat.reports.terminal import print_run
from fedbeat.settings import plain
from fedbeat.sites.address import Address
from fedbeat.sites.consent import Consent
from fedbeat.sites.coordinator import Coordinator
from fedbeat.sites.dry_run import connect_in_process
from fedbeat.sites.site import Site, introduce
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.wire import version
from tests.hospitals import patients
from tests.own import read_rows
from tests.pages import page_text
from tests.runs import assert_same_weights, fit
from tests.sites.federations import NAMES, SLOWLY, config_of

SECURE, BOTH = fb.Privacy(secure=True), fb.Privacy(secure=True, epsilon=3)
METHOD = fb.FedAvg(fb.Plan(rounds=1))
TRAINER = partial(fb.FederatedTrainer, "cpu", 1, progress=False)


@pytest.fixture(autouse=True)
def _tables():
    Path("all").mkdir()
    for at, name in enumerate(NAMES):
        rows = patients(100 + 11 * at, np.random.default_rng(at))
        rows.loc[0, "cp"] = f"rare-{name}"
        for path in (f"{name}.csv", f"all/{name}.csv"):
            rows.to_csv(path, index=False)


class Overheard(Site):
    def answer(self, message):
        self.said = [*getattr(self, "said", ()), reply := super().answer(message)]
        return reply


def site(name, limits=None, folder=None, source=None, **options):
    data = fb.FederatedData(source or f"{name}.csv", **{"categorical": ["cp"], **options})
    # A site's thread may outlive a refused run, and must not write into the next test's folder.
    folder, ledger = Path(folder or name).resolve(), Path("ledger").resolve()
    own, consent = plain({"method": METHOD, "network": None}), Consent(limits, None, ledger)
    classes = introduce(data, name, limits)[1]
    return Overheard(
        SiteFolder(folder, name), classes, data, TRAINER, own, [], build_method, consent
    )


def serve(sites, privacy, folder="coordinator", method=METHOD, **options):
    address = Address.parse("127.0.0.1:1")
    coordinator = Coordinator(address, len(sites), None, 9, 9, partial(connect_in_process, sites))
    data = fb.FederatedData("unread", **options)
    return coordinator.serve(TRAINER(privacy=privacy), method, data, None, 0, Path(folder))


def hello(privacy):
    return fb.Message(scalars={"verb": "hello", "version": version(), "privacy": plain(privacy)})


@pytest.mark.parametrize("privacy", [SECURE, BOTH], ids=["secure", "both"])
def test_no_word_or_number_of_a_sites_data_reaches_the_coordinator(privacy):
    sites = [site(name, privacy) for name in NAMES]
    run = serve(sites, privacy, classes=["no", "yes"] if privacy.epsilon else None)
    said = json.dumps([reply.scalars for reply in sites[0].said])
    clear = re.sub(r'"[0-9a-f]{32,}"|"version": "[^"]*"|"shared": {[^}]*}[^}]*}', "", said)
    assert "rare" not in said and "typical" not in said and not re.findall(r"\d.{20}", clear)
    assert {name for reply in sites[0].said for name in reply.tensors} == {"narrow", "wide"}
    stored = "".join(path.read_text() for path in run.path.glob("*.json"))
    assert "rare-east" not in stored

    lines, record = read_rows("east/privacy/sent.csv"), Path("east/privacy/record.txt").read_text()
    assert [int(line["bytes"]) for line in lines] == [reply.nbytes for reply in sites[0].said]
    assert {line["kind"] for line in lines if line["protection"] == "IN THE CLEAR"} == {
        "hello",
        "describe",
    }
    if privacy.epsilon:
        assert "train: slope (10 sent" in record.partition("noised and masked")[2]
        assert f"spent ε = {run.summary['privacy']['epsilon']:.3f} of 3" in " ".join(record.split())
    else:
        assert "which encode the weights' change, count" in " ".join(record.split())
        data = fb.FederatedData("all", categorical=["cp"])
        assert_same_weights(run, fit(METHOD, data, trainer={"privacy": privacy}))


@pytest.mark.parametrize(
    ("asked", "flag"),
    [
        (None, "secure true --trainer.privacy.epsilon 3"),
        (fb.Privacy(epsilon=3), "secure true"),
        (fb.Privacy(True, 3.1), "epsilon 3"),
        (fb.Privacy(True, 3, delta=1e-3), "delta 1e-05"),
        (fb.Privacy(True, 3, colluding=0), "colluding 1"),
    ],
)
def test_a_site_refuses_a_run_that_asks_for_more(asked, flag):
    own = site("east", BOTH)
    assert f"--trainer.privacy.{flag}," in own.answer(hello(asked)).scalars["mistake"]
    assert "out of turn" in own.answer(fb.Message(scalars={"verb": "describe"})).scalars["mistake"]


def test_a_site_counts_its_budget_across_runs_on_the_same_data(monkeypatch):
    monkeypatch.setattr("fedbeat.methods.auto.PRIVATE_ROUNDS", 1)

    def run(number, method):
        sites = [site(name, fb.Privacy(epsilon=3), f"{name}{number}") for name in NAMES]
        serve(sites, fb.Privacy(epsilon=2), f"coordinator{number}", method, classes=["no", "yes"])

    run(1, fb.Auto())
    with pytest.raises(fb.UserError, match="With earlier runs on this data"):
        run(0, METHOD)  # A network may sample rows, and then Rényi's bound counts both runs.
    run(2, fb.Auto())  # Two of ε = 2 compose to less than 3, by the exact bound.
    assert re.search(r"it is\sε\s=\s2\.9", Path("east2/privacy/record.txt").read_text())
    with pytest.raises(fb.UserError, match="With earlier runs on this data"):
        run(3, fb.Auto())
    assert not Ledger(Path("ledger"), SiteFolder(Path("east3"), "east").token).releases()[0]


def serve_east(number, source="east.csv", folder=None, **options):
    """Run at ε = 2 with one site, whose limit of 2.5 has room for one such run."""
    east = site("east", fb.Privacy(epsilon=2.5), folder or f"east{number}", source, **options)
    try:
        serve([east], fb.Privacy(epsilon=2), f"coordinator{number}", classes=["no", "yes"])
    except fb.UserError as error:
        raise (east.outcome or error) from None


@pytest.mark.slow
def test_the_same_patients_get_no_second_budget_by_another_file_or_unit_or_a_refused_start():
    rows = pd.read_csv("east.csv").assign(patient_id=np.arange(100) // 4)
    rows.to_csv("visits.csv", index=False)
    rows.iloc[::-1, ::-1].assign(weight=rows.chol / 3.3).to_csv("wider.csv", index=False)
    pd.read_csv("north.csv").assign(patient_id=range(900, 1011)).to_csv("other.csv", index=False)
    serve_east(1, "visits.csv", group_column="patient_id")
    with pytest.raises(fb.UserError, match="state of another run"):
        serve_east(2, "other.csv", "east1", group_column="patient_id")
    with pytest.raises(fb.UserError, match=r"With earlier runs on this data.*2\.5\. Give"):
        serve_east(3, "wider.csv", group_column="patient_id")
    with pytest.raises(fb.UserError, match="counts once for each of its rows"):
        serve_east(4, "wider.csv", ignore=["patient_id"], find_groups=False)
    serve_east(5, "north.csv")


def test_a_run_does_not_go_on_without_its_ledger():
    serve_east(1)
    Path("ledger").unlink()
    with pytest.raises(fb.UserError, match="Give the --ledger that the run began with"):
        serve_east(2, folder="east1")


@pytest.mark.slow
def test_a_stored_share_of_noise_is_never_summed_with_other_folders_new_shares():
    serve([site(name, BOTH) for name in NAMES], BOTH, "first", classes=["no", "yes"])
    sites = [site(name, None, name if name == "east" else f"new-{name}") for name in NAMES]
    with pytest.raises(fb.UserError, match="has shared noise with other folders"):
        serve(sites, BOTH, "second", classes=["no", "yes"])


def test_a_site_that_has_not_agreed_to_secure_sums_adds_all_of_the_noise():
    terms = BOTH, NAMES, SiteFolder(Path("east"), "east")
    deviations = []
    for limits in (BOTH, fb.Privacy(epsilon=3)):
        guard = Consent(limits, None, Path("ledger")).make_guard(*terms)
        reply = Bounded({"sum": torch.zeros(20_000)})
        noised = guard._noised(Call("s", "t", 1, 1, noise=9.0), fb.Message(), lambda *_, r=reply: r)
        deviations.append(float(noised["sum"].std()))
    assert deviations == pytest.approx([9 / 2**0.5, 9], rel=0.03)


@pytest.mark.parametrize(
    ("own", "asked", "reason"),
    [
        ({"classes": ["no", "maybe"]}, {}, "has declared other --data.classes"),
        ({}, {"group_column": "patient"}, "Give this site its --data.group_column too"),
    ],
)
def test_the_coordinator_and_a_site_must_mean_the_same_guarantee(own, asked, reason):
    with pytest.raises(fb.UserError, match=reason):
        serve([site(name, BOTH, **own) for name in NAMES], BOTH, classes=["no", "yes"], **asked)


def test_a_folder_that_has_spent_its_budget_serves_no_other_run_and_keeps_its_record():
    method = fb.FedAvg(fb.Plan(rounds=4))
    serve([site(name, BOTH) for name in NAMES], BOTH, "first", method, classes=["no", "yes"])
    record = Path("east/privacy/record.txt").read_text()
    site("east", BOTH).answer(hello(None))
    assert Path("east/privacy/record.txt").read_text() == record
    with pytest.raises(fb.UserError, match="folder is that of another run"):
        serve([site(name, BOTH) for name in NAMES], BOTH, "second", method, classes=["no", "yes"])


@pytest.mark.parametrize("protection", ["IN THE CLEAR", "MASKED", "NOISED"])
def test_a_dry_run_shows_what_would_leave_and_keeps_nothing(cli, protection):
    kinds = ["common"] * 30 + ["few"] * 9 + ["single"]
    rows = {"kind": kinds, "dose": [4, 8] * 20, "label": ["no", "no", "yes", "yes"] * 10}
    pd.DataFrame(rows).to_csv("own.csv", index=False)
    before, join = set(Path().rglob("*")), "join --dry_run true --name east --data.source own.csv"
    join += " --data.holdout 0 --method FedAvg --method.train.rounds 1"
    if protection == "IN THE CLEAR":
        join += " --trainer.privacy.secure false"
    elif protection == "NOISED":
        join += ' --trainer.privacy.epsilon 3 --data.classes ["no","yes"]'
        assert "--data.categorical" in cli(join)[2]
    status, output, error = cli(join, "--data.categorical [kind]")
    assert status == 0 and set(Path().rglob("*")) == before, error
    parts = {part.partition(":")[0]: " ".join(part.split()) for part in output.split("\n\n")}
    assert parts.keys() & {"MASKED", "NOISED"} == {protection} - {"IN THE CLEAR"}
    assert ("common" in parts["IN THE CLEAR"]) == (protection == "IN THE CLEAR")
    shown = parts[protection]
    if protection == "NOISED":
        assert "rows or groups sum: 40 " in shown and "(30)" not in output
    else:
        assert "named, with their counts of rows kind: common (30) " in shown
        assert "bring them to 10 kind: few (9), single (1) " in shown
        assert "dose: 4 (20), 8 (20) " in shown and "train, train" in shown


def test_a_dry_run_explains_the_losses_by_which_a_site_is_judged(cli):
    rounds = "--method.warmup.rounds 1 --method.train.rounds 1"
    join = "join --dry_run true --name east --data.source east.csv --trainer.privacy.secure false"
    output = " ".join(cli(f"{join} --method FedNoRo {rounds} --network MLP")[1].split())
    assert "warmup, class_losses: which labels occur, and the model's mean loss" in output


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [SECURE, None])
def test_a_site_reports_its_own_figures_and_a_coordinator_what_it_has_seen(privacy, cli):
    rows = pd.read_csv("south.csv")  # Nearly all are ill there, whatever their columns say.
    rows.assign(label=["no"] * 3 + ["yes"] * (len(rows) - 3)).to_csv("south.csv", index=False)
    run = serve([site(name, privacy) for name in NAMES], privacy, method=fb.Auto(trees=False))
    trained = 100 + 111 + 122 - run.data["description"]["held_out"]
    status, output, _ = cli("report coordinator --recall 0.9")
    assert status == 0 and f"on {trained} out-of-fold rows, use predict --threshold" in output
    text = page_text()
    assert f"on {trained} out-of-fold rows. That" in text
    assert ("totals alone: sums were secure" in text) == bool(privacy)
    assert ("south (below guessing)" in text) == (" east " in text) == (not privacy)

    assert cli("report east")[0] == 0
    own_rows, text = len(read_rows("east.csv")), page_text()
    assert f"held-out rows at this site {own_rows} " in text and "south" not in text
    assert f"out-of-fold rows of all sites {trained} " in text


@pytest.mark.parametrize(
    ("count", "privacy", "learnt"),
    [(2, SECURE, "totals over all 2 sites"), (3, None, "reads each site's replies one by one")],
)
def test_the_record_and_the_report_say_who_learns_what(count, privacy, learnt, caplog):
    serve([site(name, privacy) for name in NAMES[:count]], privacy)
    record = " ".join(Path("east/privacy/record.txt").read_text().split())
    *_, section = single_run_sections(fb.Run("east"), Evaluation())
    for text in (record, " ".join(section.topics["Privacy"])):
        assert learnt in text and "Totals and the model can still reveal single rows" in text
        assert ("each can subtract its own part" in text) == (count == 2)
    assert caplog.text.count("each can subtract its own part") == (3 if count == 2 else 0)
    assert caplog.text.count("This run has no secure sums") == (0 if privacy else count)


@pytest.mark.slow
def test_a_secure_run_outlives_a_killed_site_and_a_killed_coordinator(federation):
    Path("west.npz").write_bytes(Path("east.npz").read_bytes())
    config = config_of(fb.FedAvg(fb.Plan(rounds=12))) | {"trainer": {"privacy": {"secure": True}}}
    federation.serve(config, "--sites", 4, *SLOWLY)
    for name in (*NAMES, "west"):
        federation.join(name, "--name", name)
    federation.until("west", "train, round 2")
    federation.kill("west")
    federation.until("coordinator", "for west to come back")
    federation.kill("coordinator")
    federation.serve(config, "--sites", 4)
    federation.join("west", "--name", "west")
    federation.finish()
    assert_same_weights("west", "coordinator")
    assert len(fb.Run("coordinator").metrics) == 12


@pytest.mark.slow
def test_a_site_with_swapped_labels_is_told_and_the_run_stops_until_it_insists(caplog):
    def write(swapped):
        for at, name in enumerate(NAMES):
            y = np.arange(100) % 2
            x = np.random.default_rng(at).normal(3 * y[:, None], size=(100, 2))
            np.savez(f"{name}.npz", x=x, y=1 - y if name == swapped else y)

    def start_all():
        sites[:] = [site(name, SECURE, source=f"{name}.npz", categorical=None) for name in NAMES]
        return serve(sites, SECURE, method=fb.Auto(trees=False, correct=False))

    sites = []
    write(swapped=NAMES[1])
    for _ in range(2):
        with pytest.raises(fb.UserError, match="A site's labels contradict") as stop:
            start_all()
        assert not any(name in str(stop.value) for name in NAMES)
        assert all("labels contradict" in str(each.outcome) for each in sites)
    assert set(re.findall(r"Client (\w+) seems", caplog.text)) == {NAMES[1]}
    sent = [read_rows(f"{name}/privacy/sent.csv") for name in NAMES]
    seen = [[(row["kind"], row["protection"], row["bytes"]) for row in rows[-4:]] for rows in sent]
    assert seen[0] == seen[1] == seen[2]

    set_insistence(Path(NAMES[1]), NAMES[1], True)
    assert start_all().finished == ["learners", "blend"]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_site_that_has_given_one_sum_gives_none_to_other_sites(is_restarted, monkeypatch):
    def stop(*_):
        raise fb.UserError("Stopped after the first sum.")

    monkeypatch.setattr("fedbeat.sites.admission.classes_from_counts", stop)
    sites = [site(name, SECURE) for name in NAMES]
    with pytest.raises(fb.UserError, match="after the first sum"):
        serve(sites, SECURE)
    sites = [site(name, SECURE) for name in NAMES] if is_restarted else sites
    with pytest.raises(fb.UserError, match="has given sums together with east, north, south"):
        serve(sites[:2], SECURE)
    with pytest.raises(fb.UserError, match="after the first sum"):
        serve([site(name, SECURE) for name in NAMES], SECURE)


@pytest.mark.parametrize("asked", [SECURE, None], ids=["not yet enlisted", "refused"])
def test_the_record_claims_no_terms_before_they_are_agreed(asked):
    site("east", SECURE).answer(hello(asked))
    record = " ".join(Path("east/privacy/record.txt").read_text().split())
    assert "No terms of a run were agreed" in record and "not secure" not in record


def test_a_site_makes_an_exception_only_for_the_run_that_it_began_unmasked(cli):
    def restarted():
        east = site("east")
        limits, run_id = fb.Privacy(secure=True, colluding=2), fb.Run("east").data["run_id"]
        east._consent = Consent(limits, None, Path("ledger"), run_id)
        return east

    serve([site("east")], None)
    for asked, flag in ((None, "secure true"), (SECURE, "colluding 2")):
        (reason,) = restarted().answer(hello(asked)).scalars.values()
        assert flag in reason
    assert "one by one" in " ".join(Path("east/privacy/record.txt").read_text().split())

    agreement = json.loads(Path("coordinator/sites.json").read_text())
    Path("coordinator/sites.json").write_text(json.dumps({**agreement, "served": []}))
    serve([east := restarted()], None)
    assert east.outcome is True
    brief = fb.Message(scalars={"verb": "brief", "id": "another"})
    assert "no secure sums" in east.answer(brief).scalars["mistake"]

    join = "join --dry_run true --name east --data.source east.csv --run_dir east --method FedAvg"
    status, output, error = cli(join, "--method.train.rounds 1")
    assert status == 0 and "one by one" in output and "MASKED" not in output, error


def test_nothing_claims_for_a_stored_run_what_its_release_did_not_do(capsys):
    serve([site(name, SECURE) for name in NAMES[:2]], SECURE)
    for path in map(Path, ("coordinator/sites.json", "coordinator/data.json", "east/data.json")):
        stored = {**json.loads(path.read_text()), "format_version": 2}
        path.write_text(json.dumps({**stored, "served": []}))
    *_, section = single_run_sections(fb.Run("east"), Evaluation())
    print_run(fb.Run("coordinator"))
    serve([site(name, SECURE) for name in NAMES[:2]], SECURE)
    record = " ".join(Path("east/privacy/record.txt").read_text().split())
    for text in (record, " ".join(section.topics["Privacy"]), capsys.readouterr().out):
        assert "may have left some clients out" in text
        assert not re.search("over all|is not named|No rarer", text)


def test_the_words_on_epsilon_give_its_factor():
    assert "about 20.1 times" in who_learns_what(BOTH, 3, {})[-1]
    assert "about 2.69e+43 times" in who_learns_what(fb.Privacy(epsilon=100), 3, {})[-1]


@pytest.mark.slow
def test_under_epsilon_the_coordinators_report_says_why_it_has_no_counts(cli):
    run = serve([site(name, BOTH) for name in NAMES], BOTH, classes=["no", "yes"])
    assert not run.data["description"]["cohort"]
    assert cli("report coordinator")[0] == 0
    text = page_text()
    assert "no site sends any metric" in text and "outside the run's ε" in text
    assert cli("report east")[0] == 0 and "are of other rows" not in page_text()
