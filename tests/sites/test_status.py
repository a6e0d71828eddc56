"""`fedbeat status`, and the parties as services."""

import json
import logging
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.federation.absences import StillAbsent
from fedbeat.settings import plain
from fedbeat.sites import attendance, status
from fedbeat.sites.attendance import AttendanceBoard
from fedbeat.sites.connection.dialing import Route
from fedbeat.sites.connection.reconnecting import answer_coordinator
from fedbeat.sites.keys import make_keys
from fedbeat.sites.status import STATUS_FILE, Activity, Presence, publish_status, read_status
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import to_bytes
from tests.own import write_patients
from tests.runs import ROOT, finish, start
from tests.sites.federations import LIMIT, free_port
from tests.sites.peers import Echo, free_address, serving, wait_until

RUN = Path("run")


class Link:
    """Stands in for a site's connection."""

    is_open, asked_at = True, None

    def tell(self, content):
        pass


def test_a_running_party_shows_its_stage_and_its_waits_without_torch():
    now = time.time()
    presence = Presence({"north": now - 3600}, {"south": now - 600}, {"south": now - 120})
    program = """
import sys, fedbeat.cli.main as cli
cli.main(["status", "run"])
assert not {"torch", "numpy"} & set(sys.modules)
"""
    with publish_status(RUN, "The coordinator", Activity("learners", 2, now - 7200, presence)):
        output = finish(start(program=("-c", program)))
    assert re.sub(r"\d{4}-[\d-]+ [\d:]+ \((\d:\d\d):\d\d ago\)", r"\1", output).splitlines()[
        1:
    ] == [
        "Stage: learners (round 2), since 2:00",
        *("Connected:", "  north  since 1:00"),
        *("Away:", "  south  since 0:10"),
        *("Waiting for:", "  south  since 0:02"),
    ]


@pytest.mark.parametrize(
    ("error", "exit_status", "words"),
    [
        (None, 0, "finished at"),
        (KeyboardInterrupt(), 1, "was stopped at"),
        (fb.UserError("No such column."), 1, "with an error: No such column."),
    ],
)
def test_the_status_says_how_a_party_has_ended(cli, error, exit_status, words):
    try:
        with publish_status(RUN, "Site north", Activity(presence=Presence({"south": 1.0}))):
            if error:
                raise error
    except BaseException as raised:
        assert raised is error
    code, output, _ = cli("status run")
    assert code == exit_status and words in output and "south" not in output


def test_a_process_that_is_gone_or_frozen_does_not_pass_for_running(cli):
    with publish_status(RUN, "Site north", Activity("blend", 3)):
        running = json.loads((RUN / STATUS_FILE).read_text())
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    for changes, words in (
        ({"pid": ended.pid}, "is gone"),
        ({"time": time.time() - 60}, "has been silent"),
        ({"pid": ended.pid, "host": "another"}, "is running"),
    ):
        (RUN / STATUS_FILE).write_text(json.dumps(running | changes))
        code, output, _ = cli("status run")
        assert words in output and "blend (round 3)" in output and code == (words != "is running")
    (RUN / STATUS_FILE).write_text("[]")
    assert "is damaged" in cli("status run")[2] and "has no status" in cli("status other")[2]


def test_the_coordinator_knows_whom_it_waits_for():
    board, north, south = AttendanceBoard(), Link(), Link()

    def wait():
        board.refresh()
        return board.activity.presence.describe_wait().removeprefix("The run is waiting for ")

    board.expect([], 2)
    board.add(north, "north")
    assert wait() == "1 more site."
    board.expect(["north", "south"], 2)
    assert wait() == "south."
    board.add(south, "south")
    board.activity.enter("train", 1)
    south.asked_at = time.time() + LIMIT
    assert wait() == ""
    south.asked_at = time.time() - attendance.LATE_SECONDS - 1
    assert wait() == "south's reply."
    assert board.activity.presence.awaited == {"south": south.asked_at}
    south.is_open = False
    assert wait() == "" and list(board.activity.presence.away) == ["south"]  # An open average.
    board.needed = ["south"]
    assert wait() == "south."


def test_a_site_learns_whom_the_run_waits_for_and_sends_nothing_for_that(caplog):
    caplog.set_level(logging.INFO, "fedbeat")
    site, activity, board = Echo(), Activity(), AttendanceBoard()
    board.expect(["north", "south"], 2)
    with serving(address := free_address()) as nodes:
        in_thread(lambda: answer_coordinator(site, Route.of(address, None, False), activity))
        board.add(node := nodes.get(timeout=LIMIT), "north")
        board.refresh()
        node.ask(to_bytes(fb.Message())).result(LIMIT)
        assert list(activity.presence.connected) == [status.COORDINATOR, "north"]
        assert activity.presence.awaited == board.activity.presence.awaited
        assert caplog.text.count("The run is waiting for south.") == 2
        assert site.answered == 1 and node.asked_at is None
    wait_until(lambda: list(activity.presence.awaited) == [status.COORDINATOR])
    site.outcome = True


def test_a_log_line_has_no_control_codes(cli, capsys):
    cli("status nowhere")
    logging.getLogger("fedbeat").warning("a\x1b[2J\rb")
    assert capsys.readouterr().err == "warning: a [2J b\n"


def unit(command):
    return (ROOT / f"deploy/fedbeat-{command}.service").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("command", ["serve", "join"])
def test_systemd_finds_no_fault_in_the_units(command):
    path = Path(f"fedbeat-{command}.service").absolute()
    path.write_text(unit(command).replace("/opt/fedbeat/bin/fedbeat", sys.executable))
    verdict = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert verdict.returncode == 0 and path.name not in verdict.stderr, verdict.stderr


@pytest.mark.slow
def test_the_units_commands_stop_on_sigterm_and_resume(cli):
    address, processes = f"127.0.0.1:{free_port()}", []
    make_keys(Path("keys"), ["north"], ["127.0.0.1"])
    Path("keys/north").rename("keys/site")
    write_patients("keys/north.csv", count=60)
    Path("keys/serve.yaml").write_text(json.dumps({"method": plain(fb.FedAvg(fb.Plan(rounds=1)))}))

    def launch(command, *flags):
        line = re.search(r"^ExecStart=\S+ (.*)", unit(command).replace("\\\n", ""), re.M)[1]
        line = re.sub(r"--address \S+", f"--address {address}", line)
        line = line.replace("/etc/fedbeat", "keys").replace("/var/lib/fedbeat/", "")
        processes.append(start(*shlex.split(line), "--trainer.privacy.secure", "false", *flags))
        return processes[-1]

    def until(run, words):
        def has_words():
            assert processes[-1].poll() is None, processes[-1].stdout.read()
            return words in cli("status", run)[1]

        wait_until(has_words)

    try:
        site = launch("join")
        until("site", "Waiting for:\n  the coordinator")
        site.send_signal(signal.SIGSTOP)
        coordinator = launch("serve")
        until("coordinator", "Waiting for:\n  north")
        coordinator.terminate()
        clean_stop = int(re.search(r"SuccessExitStatus=(\d+)", unit("serve"))[1])
        assert finish(coordinator, clean_stop).endswith("The same command resumes the run.\n")
        assert read_status(Path("coordinator")).state == status.STOPPED
        site.send_signal(signal.SIGCONT)
        for output in map(finish, [launch("serve"), site]):
            assert all(map(str.isprintable, output.split("\n"))) and output.endswith("\n")
        assert {read_status(Path(run)).state for run in ("site", "coordinator")} == {"finished"}
    finally:
        for process in processes:
            process.kill()


def test_a_site_that_stays_away_gives_a_status_that_systemd_restarts(cli, monkeypatch):
    def serve(*_):
        raise StillAbsent("Waited in vain.")

    monkeypatch.setattr("fedbeat.cli.serve.main", serve)
    assert cli("serve")[0] == 75
    assert re.findall(r"ExitStatus=(.*)", unit("serve")) == ["2", "143"]
