"""The deployment guide works word for word, with each party in a folder of its own."""

import re
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest

import fedbeat as fb
from fedbeat.privacy.accountant import epsilon_of
from fedbeat.privacy.ledger import Ledger
from fedbeat.sites.site_folder import SiteFolder
from tests.hospitals import patients
from tests.own import read_rows
from tests.runs import ROOT, finish, start
from tests.sites.federations import NAMES, free_port

pytestmark = pytest.mark.slow


def guide():
    """Return each step's commands, as pairs of a party and its arguments, for the loopback."""
    text = (ROOT / "docs/sites.md").read_text().replace(":9092", f":{free_port()}")
    text = re.sub(r"0\.0\.0\.0|hub\.example\.org", "127.0.0.1", text)
    return [
        [(name, line.replace("north", name)) for name in NAMES]
        if line.endswith("# at each site")
        else [("hub", line)]
        for line in re.findall(r"^ +fedbeat (.*)", text, re.MULTILINE)
    ]


def run_each(cli, step, fingerprint=""):
    """Run a step at each of its parties, and return the last one's output."""
    for party, line in step:
        with chdir(party):
            status, output, error = cli(
                *shlex.split(line.replace("FINGERPRINT", fingerprint), True)
            )
        assert status == 0, error
    return output


def exchange_keys(cli, rows):
    """Give each site its data, take the first three steps, and return the other steps."""
    make, assemble, confirm, *others = guide()
    Path("hub").mkdir()
    for name in NAMES:
        Path(name).mkdir()
        patients(rows, np.random.default_rng(ord(name[0]))).to_csv(
            f"{name}/{name}.csv", index=False
        )
    run_each(cli, make)
    for name in NAMES:
        shutil.copy(f"{name}/keys/{name}.pub", "hub")
    fingerprint = run_each(cli, assemble).split()[-1]
    for name in NAMES:
        shutil.copy("hub/keys/roster.json", name)
    run_each(cli, confirm, fingerprint)
    return others


def launch(party, line):
    return start(*shlex.split(line, comments=True), cwd=party)


@contextmanager
def running(commands):
    processes = [launch(*command) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def test_the_steps_give_a_secure_run_with_signed_keys(cli):
    dry_run, serve, joins, *uses = exchange_keys(cli, rows=40)
    assert "totals over all 3 sites" in run_each(cli, dry_run[:1])
    with running(serve + joins) as processes, ThreadPoolExecutor(4) as readers:
        list(readers.map(finish, processes))
    for step in uses:
        run_each(cli, step[:1])
    assert len(read_rows("east/predictions.csv")) == len(read_rows("east/audit.csv")) == 40
    record = Path("east/run/privacy/record.txt").read_text()
    assert "totals over all 3 sites" in record and "were signed by the sites" in record


def test_so_they_do_under_epsilon_although_a_site_is_killed(cli):
    _, serve, joins, *_ = exchange_keys(cli, rows=3000)
    page = (ROOT / "docs/privacy.md").read_text()
    added = dict(re.findall(r"^\| `(serve|join)` \| `(.*)` \|", page, re.MULTILINE))
    commands = [
        (party, line.replace(" ", f" {added[line.split()[0]]} ", 1))
        for party, line in serve + joins
    ]
    with running(commands) as processes, ThreadPoolExecutor(4) as readers:
        next(line for line in processes[1].stdout if "Training" in line)
        while processes[0].poll() is None and not any(Path("hub/run").glob("*/last.ckpt")):
            time.sleep(0.02)
        processes[1].kill()
        processes[1] = launch(*commands[1])
        coordinator_output, *_ = readers.map(finish, processes)
    assert "for east" in coordinator_output
    assert 2.99 < fb.Run("hub/run").summary["privacy"]["epsilon"] <= 3
    for name in NAMES:
        token = SiteFolder(Path(name, "run"), name).token
        releases, _ = Ledger(Path.home() / ".fedbeat/ledger.sqlite", token).releases()
        assert 2.99 < epsilon_of(releases, 1e-5) <= 3
    test = patients(500, np.random.default_rng(9))
    assert np.mean([row["label"] for row in fb.Predictor("north/run")(test)] == test.label) > 0.75
