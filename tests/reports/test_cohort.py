from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog
from sklearn.metrics import roc_auc_score

import fedbeat as fb
from fedbeat.data.description.cohort import format_quartiles, pool_small
from fedbeat.data.inputs.tabular import Column
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.reports.breakdowns import unseen_client_section
from fedbeat.reports.cohort import cohort_section, find_hidden_cells
from fedbeat.reports.evaluation import Evaluation
from fedbeat.review.cohort import summarize
from fedbeat.review.evaluation import evaluate_run
from fedbeat.review.intervals import estimate_metrics
from fedbeat.targets.classes import Classes
from tests.privacy.test_small_counts import serve
from tests.runs import fit

SITES = ("east", "north", "south")


def patients(size=450):
    """Only south has `z`, and there it decides the label. North has three rows of ward b."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"client": np.repeat(SITES, size // 3), "x": random.normal(size=size)})
    is_south = rows.client == "south"
    rows["z"] = random.normal(size=size) * is_south
    rows["age"] = random.integers(20, 90, size)
    rows["ward"] = np.where(np.arange(size) % 3, "a", "b")
    rows.loc[rows.index[rows.client == "north"][9:], "ward"] = "a"
    signal = rows.z.where(is_south, rows.x) + 0.3 * random.normal(size=size)
    return rows.assign(label=np.where(signal > 0, "ill", "well"))


def cells_of(section):
    return {row[0]: row[1:] for row in section.tables[0].rows}


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    rows = patients()
    rows.assign(dose=rows.age.where(rows.index > 2)).to_csv(folder / "d.csv", index=False)
    data = fb.FederatedData(folder / "d.csv", holdout=0, ignore=["age"])
    run = fit(fb.Auto(trees=False, correct=False), data, run_dir=folder / "run")
    return run, evaluate_run(TrainedModel(run), subgroup="Age")


def test_the_run_stores_the_metrics_of_all_out_of_fold_predictions(simulated):
    run, _ = simulated
    rows = patients()
    assert run.figure("out_of_fold_scored") == 450
    assert run.arrays["out_of_fold_class_shares"][0] == pytest.approx((rows.label == "ill").mean())
    assert run.figure("out_of_fold_auroc") == pytest.approx(simulated[1].overall.metrics["auroc"])


def test_the_cohort_hides_a_small_count_and_those_that_would_give_it_away(simulated):
    cells, rows = cells_of(cohort_section(*simulated)), patients()
    ill = (rows.label == "ill").groupby(rows.client).sum()
    assert cells["rows"] == ["450", "150", "150", "150"]
    assert cells["Outcome: ill"][1:] == [f"{count} ({count / 150:.0%})" for count in ill]
    assert cells["ward: b"] == ["103 (23%)", "hidden", "hidden", "50 (33%)"]
    assert cells["ward: a"] == ["347 (77%)", "hidden", "hidden", "100 (67%)"]
    assert cells["x"][0] == "{1:z.1f} ({0:.1f} to {2:.1f})".format(
        *rows.x.quantile([0.25, 0.5, 0.75])
    ).replace("0.0 ", "0 ")


def test_a_few_gaps_are_counted_neither_in_the_cohort_nor_in_the_findings(simulated):
    assert cells_of(cohort_section(*simulated))["dose: missing"] == ["hidden"] * 4
    assert not [text for text in simulated[1].warnings if "gaps" in text]


def test_the_stored_cohort_has_no_count_under_ten_and_no_exact_value(simulated):
    stored = {part["name"]: part for part in simulated[0].data["description"]["cohort"]}
    assert stored["dose"]["counts"] == {"other or missing": 450}
    assert all(n == 0 or n >= 10 for part in stored.values() for n in part["counts"].values())
    assert [len(text.partition(".")[2]) <= 1 for text in stored["x"]["quartiles"]] == [True] * 3


def test_no_hidden_count_follows_from_the_cells_and_margins_that_are_shown():
    random, checked = np.random.default_rng(0), 0
    for _ in range(12):
        counts = random.choice([0, 1, 4, 9, 12, 30, 80], (4, 4))
        if min(*counts.sum(0), *counts.sum(1)) < 10:
            continue
        is_hidden = find_hidden_cells(counts)
        assert is_hidden[(counts > 0) & (counts < 10)].all()
        margins = np.vstack([np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))])
        bounds = [
            (0, None) if h else (n, n) for n, h in zip(counts.flat, is_hidden.flat, strict=True)
        ]
        for cell in np.eye(16)[is_hidden.ravel()]:
            least, minus_most = (
                linprog(sign * cell, A_eq=margins, b_eq=margins @ counts.ravel(), bounds=bounds).fun
                for sign in (1, -1)
            )
            assert -minus_most - least >= 10 - 1e-6
            checked += 1
    assert checked > 20


def test_a_small_rest_takes_in_the_smallest_level_and_rare_names_vanish():
    pooled = pool_small({"a": 50, "b": 12, "rare": 2}, rest=3)
    assert pooled == {"a": 50, "b, other or missing": 17}


def test_the_rows_of_one_person_count_once():
    values, people = np.repeat([0.0, 1.0, 2.0], 30), np.r_[np.arange(60), np.full(30, 99)]
    counts = summarize(Column("ward", ["a", "b", "c"]), values, people).counts
    assert counts == {"a": 30, "b, other or missing": 31}


@pytest.mark.parametrize(("rows", "shown"), [(19, 0), (39, 1), (40, 3)])
def test_a_quartile_has_ten_rows_on_either_side(rows, shown):
    assert len(format_quartiles(Column("x"), np.arange(rows) + 0.123, rows)) == shown


def test_a_subgroup_may_be_a_number_that_is_no_feature(simulated):
    ages, subgroups = patients().age, simulated[1].subgroups
    cuts = ages.quantile([0.25, 0.5, 0.75], "lower").tolist()
    sizes = pd.cut(ages, [0, *cuts, 99]).value_counts(sort=False)
    assert [row[1] for row in subgroups.rows] == list(map(str, sizes))
    assert subgroups.rows[0][0] == f"up to {cuts[0]}"


def test_an_interval_is_as_wide_for_copies_of_a_row_as_for_the_row():
    labels = torch.arange(400) // 20 % 2
    scores = labels + torch.randn(400)
    outputs = torch.stack([torch.zeros(400), scores], 1)
    once, copied = (
        estimate_metrics(Classes(2), outputs[rows], labels[rows], rows, 1)["auroc"]
        for rows in (torch.arange(400), torch.arange(400).repeat(5))
    )
    assert once[0] == pytest.approx(roc_auc_score(labels, scores), abs=0.002)
    assert copied == pytest.approx(once)
    assert once[2] - once[1] == pytest.approx(2 * 1.96 * 0.024, rel=0.4)  # Hanley and McNeil.


def test_a_client_with_a_rule_of_its_own_loses_it_when_never_seen(simulated):
    cells = cells_of(unseen_client_section(*simulated))
    seen, unseen = (float(cell.split()[0]) for cell in cells["south"][:2])
    assert seen > 0.8
    assert unseen == pytest.approx(0.5, abs=0.12)


def test_an_unknown_subgroup_is_refused_with_the_columns_that_exist(simulated, cli):
    status, _, error = cli("report", simulated[0].path, "--subgroup sex")
    assert status and "'sex', which is no column" in error and "ward" in error


@pytest.mark.slow
def test_under_secure_sums_a_site_has_its_column_and_the_coordinator_totals_alone(cli):
    Path("all").mkdir()
    for site, rows in patients().groupby("client"):
        rows.drop(columns="client").to_csv(f"all/{site}.csv", index=False)
    run = serve(fb.Privacy(secure=True))
    totals = cells_of(cohort_section(run, Evaluation()))
    ill = (patients().label == "ill").sum()
    assert totals["ward: b"] == ["103 (23%)"]
    assert totals["Outcome: ill"] == [f"{ill} ({ill / 450:.0%})"]
    assert "cannot tell" in unseen_client_section(run, Evaluation()).note
    assert "a coordinator has none" in cli("report coordinator --subgroup ward")[2]
    for site, cell in (("north", "hidden"), ("south", "50 (33%)")):
        evaluation = evaluate_run(TrainedModel.of(site), subgroup="age")
        assert cells_of(cohort_section(fb.Run(site), evaluation))["ward: b"] == ["103 (23%)", cell]
        assert len(evaluation.subgroups.rows) == 4
