"""Which data a site's ledger knows again, and what runs on it cost together."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import fedbeat as fb
from fedbeat.data.pipeline import read_labelled
from fedbeat.privacy import data_identity as marking
from fedbeat.privacy.accountant import Budget, epsilon_of
from fedbeat.privacy.data_identity import identify_data
from fedbeat.privacy.ledger import Ledger
from fedbeat.privacy.options import Withheld
from tests.hospitals import patients

BUDGET, RELEASE = Budget(3, 1e-5), (40.0, 1.0)
GROUPED = {"group_column": "patient_id"}
IGNORED = {"ignore": ["patient_id"], "find_groups": False}
FEATURES = ["age", "sex", "thalach", "chol", "cp"]


def visits(seed=0, count=400):
    """Four rows for each of the patients 1, 2 and so on."""
    rows = patients(count, np.random.default_rng(seed))
    return rows.assign(patient_id=1 + np.arange(count) // 4)


def marks_of(rows, path, site="east", **options):
    Path(path).parent.mkdir(exist_ok=True)
    rows.to_csv(path, index=False)
    data = fb.FederatedData(path, **options)
    return identify_data(site, data, read_labelled(data))


def begin(run, rows, path=None, site="east", **options):
    ledger = Ledger(Path("ledger"), run)
    ledger.register(marks_of(rows, path or f"{run}.csv", site, **options))
    return ledger


def spend(ledger, release=RELEASE, limit=None):
    ledger.spend("", 1, release, {}, BUDGET, limit)
    return ledger


def is_charged(ledger):
    return bool(ledger.releases()[1])


@pytest.mark.parametrize("seed", range(12))
def test_the_same_rows_are_known_under_any_other_path_order_columns_unit_and_site_name(seed):
    random, rows = np.random.default_rng(seed), visits().assign(weight=np.arange(400) * 0.37 % 9)
    ledgers = []
    for run in ("first", "second"):
        dropped = random.choice([*FEATURES, "weight"], random.integers(2), replace=False)
        kept = rows.drop(columns=dropped).sample(frac=random.uniform(0.5, 1), random_state=random)
        kept = kept.assign(**{f"{run}_{n}": random.random(len(kept)) for n in range(seed % 3)})
        shuffled = kept[random.permutation(kept.columns)]
        ledgers.append(begin(run, shuffled, site=run, **random.choice([GROUPED, IGNORED])))
    spend(ledgers[0])
    assert is_charged(ledgers[1])


@pytest.mark.parametrize("seed", range(8))
def test_strangers_with_the_same_ids_and_some_of_the_same_columns_are_not_charged(seed):
    random = np.random.default_rng(seed)
    shared = list(random.choice(FEATURES, 1 + seed % 5, replace=False))
    for number, site in enumerate(["east", "north"]):
        count = int(random.choice([60, 400, 3000]))
        rows = visits(2 * seed + number, count)[[*shared, "patient_id", "label"]]
        rows = rows.assign(id=np.arange(count), **{f"only_{site}": random.random(count)})
        ledger = spend(begin(site, rows, site=site, **GROUPED))
    assert not is_charged(ledger)


@pytest.mark.parametrize("before", [GROUPED, IGNORED, {"id_column": "patient_id"}, {}])
@pytest.mark.parametrize("after", [GROUPED, IGNORED])
def test_other_measurements_of_the_same_patients_are_known_by_their_ids(before, after):
    rows = visits().drop_duplicates("patient_id")
    spend(begin("vitals", rows[["patient_id", "thalach", "label"]], **before))
    assert is_charged(begin("labs", rows[["patient_id", "chol", "label"]], **after))


def test_empty_ids_link_nothing():
    for seed, run in enumerate(["first", "second"]):
        rows = visits(seed).assign(patient_id=[f"{run}{n}" if n < 9 else "" for n in range(400)])
        ledger = spend(begin(run, rows, **GROUPED))
    assert not is_charged(ledger)


def test_a_path_keeps_its_budget_whatever_it_holds_and_so_does_the_folder_around_it():
    spend(begin("first", visits(0)[["chol", "label"]], "data/all.csv"))
    assert is_charged(begin("second", visits(1)[["age", "label"]], "data/all.csv"))
    folder = fb.FederatedData("data")
    ledger = Ledger(Path("ledger"), "third")
    ledger.register(identify_data("east", folder, read_labelled(folder)))
    assert is_charged(ledger)


def test_coarse_columns_are_known_by_their_counts():
    rows = visits(count=3000)[["age", "sex", "label"]]
    spend(begin("first", rows))
    assert is_charged(begin("second", rows.assign(weight=np.arange(3000) * 0.37 % 9)))


def test_a_sample_of_a_large_tables_cells_is_enough(monkeypatch):
    monkeypatch.setattr(marking, "STORED_ROWS", 300)
    rows = visits(count=3000).drop(columns="patient_id")
    spend(begin("first", rows))
    assert is_charged(begin("second", rows[:600].drop(columns="sex")))
    assert not is_charged(begin("third", visits(1, 3000)[["age", "chol", "thalach", "label"]]))


def test_a_start_with_another_file_neither_frees_the_first_nor_charges_the_second():
    first, other = (visits(seed).drop(columns="patient_id") for seed in range(2))
    spend(begin("run", first, "first.csv"))
    begin("run", other, "other.csv")  # It is refused before any release.
    assert is_charged(begin("again", first)) and not is_charged(begin("unrelated", other))
    spend(begin("run", other, "other.csv"))
    assert is_charged(begin("again", first)) and is_charged(begin("unrelated", other))


def test_runs_that_begin_at_once_count_together():
    most = BUDGET.noise_for(0.6), 1.0
    first, second = begin("first", visits(), **GROUPED), begin("second", visits(), **GROUPED)
    spend(first, most, BUDGET)
    with pytest.raises(Withheld):
        spend(second, most, BUDGET)


def test_a_run_by_rows_costs_a_group_once_for_each_of_its_rows():
    spend(begin("rows", visits(), **IGNORED), (40.0, 0.5))
    by_groups = spend(begin("groups", visits(), **GROUPED), (30.0, 1.0))
    assert by_groups.releases() == ([(30, 1)], [(40 / 4, 1 - 0.5**4)])
    assert Ledger(Path("ledger"), "rows").releases() == ([(40, 0.5)], [(30, 1)])


def test_a_later_run_by_rows_cannot_break_the_limit_for_groups():
    spend(begin("groups", visits(), **GROUPED), (BUDGET.exact.noise_for(0.5), 1.0))
    by_rows = begin("rows", visits(), **IGNORED)
    # The cost grows with the square of the sensitivity: 16 times for four rows.
    small, large = ((BUDGET.exact.noise_for(share / 16), 1.0) for share in (0.45, 0.55))
    for release, fits in ((small, True), (large, False)):
        assert by_rows.has_room(Budget(epsilon_of([release], 1e-5), 1e-5), BUDGET, True) == fits
    with pytest.raises(Withheld):
        spend(by_rows, large, BUDGET)


@pytest.mark.parametrize("is_one_run", [True, False])
@pytest.mark.parametrize("order", [1, -1], ids=["sampled last", "sampled first"])
def test_one_sampled_release_ends_the_exact_bound_for_all_on_the_data(order, is_one_run):
    """By the exact bound both would fit, even if the sampled one took all rows."""
    earlier, later = [(BUDGET.exact.noise_for(0.95), 1.0), (1000.0, 0.5)][::order]
    ledger = spend(begin("first", visits()), earlier, BUDGET)
    with pytest.raises(Withheld):
        spend(ledger if is_one_run else begin("second", visits()), later, BUDGET)


def test_a_run_is_let_in_only_if_it_fits_by_the_bound_that_will_count_it():
    """Two Gaussian releases of ε = 2 have ε = 2.95 exactly, and over 3 by Rényi's bound."""
    two = Budget(2, 1e-5)
    spend(begin("first", visits()), (two.exact.noise_for(1.0), 1.0))
    second = begin("second", visits())
    assert second.has_room(two, BUDGET, is_full_batch=True)
    assert not second.has_room(two, BUDGET, is_full_batch=False)
    spend(begin("sampled", visits()), (1000.0, 0.5))
    assert not second.has_room(two, BUDGET, is_full_batch=True)


def test_a_run_that_renyis_bound_let_in_may_go_on_beside_a_sampled_one():
    spend(begin("sampled", visits()), (1000.0, 0.5))
    assert not begin("new", visits()).has_room(BUDGET, BUDGET, is_full_batch=True)
    begun = spend(begin("begun", visits()))
    assert begun.has_room(BUDGET, BUDGET, is_full_batch=True, allows_exact_bound=False)
    assert not begun.has_room(BUDGET, BUDGET, is_full_batch=True)


def test_a_run_cannot_change_its_unit():
    spend(begin("run", visits(), **IGNORED))
    with pytest.raises(fb.UserError, match=r"began with --data\.group_column null"):
        begin("run", visits(), **GROUPED)


@pytest.mark.parametrize(("key", "noise"), [("patient_id", 40), ("id", 10)])
def test_an_entry_with_rows_and_ids_in_one_set_is_known_and_keeps_its_unit(key, noise):
    """Release 0.2 wrote those, with the groups if it had any."""
    rows = visits().assign(id=1 + np.arange(400))
    marks = marks_of(rows, "old.csv", **GROUPED)
    spend(Ledger(Path("ledger"), "old"))
    with closing(sqlite3.connect("ledger")) as tables, tables:
        hashes = np.union1d(marks.rows, marks.ids[key]).tobytes()
        tables.execute("INSERT INTO runs VALUES (?, ?, ?)", ["old", marks.path, hashes])
    wider = rows.assign(weight=np.arange(400) * 0.37 % 9)
    assert begin("new", wider, **GROUPED).releases()[1] == [(noise, 1)]
    assert not is_charged(begin("stranger", visits(1), site="north", **GROUPED))
