"""A ledger that a release kept still counts what was spent. Each site in it spent ε = 2 of 2.5."""

import math
import re
import signal
import threading
from pathlib import Path

import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian

import fedbeat as fb
from tests.own import read_rows, write_rows
from tests.releases import record
from tests.releases.archives import LEDGER, stored_runs, unpack
from tests.releases.commands import TIMEOUT_SECONDS, free_address, started

SPENT_BY_ROW = stored_runs({"spent-north"})
SPENT_BY_GROUP = stored_runs({"spent-south"})
# All of a stored run's releases, as one. 0.2.0 planned them by Rényi's bound, and 0.3.0 exactly.
STORED_NOISE = {"0.2.0": 2.151, "0.3.0": get_sigma_gaussian(record.SPENT, 1e-5)}
OVER_THE_LIMIT = f"exceed its ε of {record.LIMIT}"


@pytest.fixture
def join(cli):
    """Join a new run as a site of the ledger. Returns the exit status and the error output."""
    # A site waits for its coordinator without end, also for one that has crashed.
    ctrl_c = threading.Timer(TIMEOUT_SECONDS, signal.raise_signal, [signal.SIGINT])

    def join(name, source, epsilon=record.SPENT, site=None):
        _, site_flags, declared = record.SPENDERS[name]
        shared = f"--address {free_address()} --trainer.threads 1 {record.UNMASKED}"
        asked = f"{declared} --trainer.privacy.epsilon {epsilon}"
        limits = f"--ledger {LEDGER} --trainer.privacy.epsilon {record.LIMIT}"
        own = f"--name {site or name.split('-')[1]} --data.source {source} {site_flags}"
        with started(f"serve --sites 1 --run_dir new-coordinator {asked} {shared}"):
            status, _, error = cli("join --run_dir new", own, limits, shared)
        return status, " ".join(error.split())

    ctrl_c.start()
    yield join
    ctrl_c.cancel()


def assert_refused(status, error):
    assert (status, OVER_THE_LIMIT in error) == (2, True), error


def spent_on_the_data(site_folder):
    """Return the ε of all runs on a site's data, as its record gives it."""
    text = Path(site_folder, "privacy/record.txt").read_text("utf-8")
    return float(re.search(r"it\sis\sε\s=\s(\d+\.\d+)", text)[1])


def with_other_values(rows, column):
    return [{**row, column: float(row[column]) + 0.123} for row in rows]


def strangers(rows):
    return [
        {**row, "id": f"new-{row['id']}", "age": 61 + number % 7}
        for number, row in enumerate(with_other_values(rows, "dose"))
    ]


@pytest.mark.parametrize(("release", "name"), SPENT_BY_ROW)
@pytest.mark.slow
def test_the_same_rows_are_known_under_another_path_and_site_name(release, name, join):
    unpack(release)
    write_rows("copy.csv", [{**row, "client": "west"} for row in read_rows("north.csv")])
    assert_refused(*join(name, "copy.csv", site="west"))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), SPENT_BY_ROW)
def test_the_same_path_is_known_with_other_rows(release, name, join):
    unpack(release)
    write_rows("north.csv", strangers(read_rows("north.csv")))
    assert_refused(*join(name, "north.csv"))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), SPENT_BY_ROW)
def test_the_same_ids_are_known_with_other_values(release, name, join):
    unpack(release)
    write_rows("later.csv", with_other_values(read_rows("north.csv"), "dose"))
    assert_refused(*join(name, "later.csv"))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), SPENT_BY_GROUP)
def test_the_same_patients_are_known_in_later_visits(release, name, join):
    unpack(release)
    write_rows("later.csv", with_other_values(read_rows("visits-south.csv"), "pulse"))
    assert_refused(*join(name, "later.csv"))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), SPENT_BY_ROW)
def test_what_is_left_can_be_spent_and_adds_to_what_was(release, name, join):
    unpack(release)
    status, error = join(name, "north.csv", epsilon=1)
    assert status == 0, error
    # Gaussian releases compose as one whose 1/noise is the root of the sum of squares.
    together = 1 / math.hypot(1 / STORED_NOISE[release], 1 / get_sigma_gaussian(1, 1e-5))
    assert spent_on_the_data("new") == pytest.approx(get_epsilon_gaussian(together, 1e-5), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), SPENT_BY_ROW)
def test_other_data_has_a_budget_of_its_own(release, name, join):
    unpack(release)
    write_rows("other.csv", strangers(read_rows("north.csv")))
    status, error = join(name, "other.csv")
    assert status == 0, error
    assert spent_on_the_data("new") == pytest.approx(record.SPENT, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), stored_runs({"spending-east"}))
def test_a_stopped_run_resumes_and_spends_only_the_rest(release, name):
    unpack(release)
    record.spend(name, shared="")  # A run goes on as it began, without a new flag.
    assert fb.Run(name).summary["finished"]
    whole_plan = get_epsilon_gaussian(STORED_NOISE[release], 1e-5)
    assert spent_on_the_data(name) == pytest.approx(whole_plan, abs=0.003)
