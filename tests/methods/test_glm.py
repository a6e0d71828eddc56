"""Regression without a penalty. The expected figures are those of statsmodels and lifelines."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.federation.server import Server
from fedbeat.inference.run_data import load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.learners.glm import design
from fedbeat.runs.coefficients import Coefficients
from fedbeat.targets.survival.cox import score_residuals
from tests.runs import fit
from tests.sites.federations import NAMES
from tests.sites.test_outcomes_at_sites import site
from tests.sites.test_privacy import SECURE, serve

S = pd.DataFrame(
    {
        "time": [1, 1, 1, 2, 2, 3, 3, 4],
        "event": [1, 1, 0, 1, 1, 1, 0, 1],
        "x": [1, 1, 0, 1, 0, 0, 1, 0],
        "client": "north",
    }
)
NO_EVENTS = pd.DataFrame({"time": [2, 5, 5], "event": 0, "x": [1, 0, 1], "client": "south"})
LINE = pd.DataFrame({"label": [1, 3, 2, 5, 4, 6], "x": range(1, 7), "client": list("ababab")})
KINDS = ("classes", "number", "survival")


def regress(rows, privacy=None, **options):
    rows.to_csv("rows.csv", index=False)
    data = fb.FederatedData("rows.csv", **options)
    run = fit(fb.GLM(), data, trainer={"devices": 1, "privacy": privacy}, run_dir="run")
    return run, read_table("run")


def read_table(folder):
    return pd.read_csv(f"{folder}/coefficients.csv", index_col="term")


def figures(table, *terms):
    return table.loc[list(terms), ["estimate", "error"]].to_numpy().ravel().tolist()


def to_five_places(*expected):
    return pytest.approx(expected, abs=6e-6)


def levels(*counts):
    """Rows from tuples of a client, a level, its number of ill rows and of all rows."""
    rows = [(*names, int(row < ill)) for *names, ill, size in counts for row in range(size)]
    return pd.DataFrame(rows, columns=["client", "level", "label"])


def cohort(kind, size=240, classes=2):
    """Rows with a number far from zero, one with a long tail, a category, and three sites."""
    random = np.random.default_rng(0)
    a, b, ward = random.normal(size=size), random.lognormal(size=size), np.arange(size) % 4
    rows = pd.DataFrame({"a": 1e4 + a / 100, "b": b, "ward": np.array(list("ABCD"))[ward]})
    rows["client"] = np.repeat(NAMES, size // 3)
    risk = a - b / 4 + ward / 3
    if kind == "survival":
        times = random.exponential(np.exp(-risk))
        return rows.assign(time=times, event=(random.random(size) < 0.7).astype(int))
    latent = risk + random.logistic(size=size)
    return rows.assign(
        label=500 + latent if kind == "number" else np.digitize(latent, [0, 1][: classes - 1])
    )


def pooled_fit(rows, kind, groups=None):
    """Return estimates, errors and the intervals' ends, [terms, 4]."""
    x = pd.get_dummies(rows[["a", "b", "ward"]], drop_first=True, dtype=float)
    x["a"] = 100 * (x.a - 1e4)  # The other libraries cannot take it as it is.
    if kind == "survival":
        model = pytest.importorskip("lifelines").CoxPHFitter()
        x = x.join(rows[["time", "event", "client", *filter(None, [groups])]])
        options = {"precision": 1e-12, "r_precision": 1e-15}
        model.fit(x, "time", "event", strata="client", cluster_col=groups, fit_options=options)
        found = np.c_[model.params_, model.standard_errors_, model.confidence_intervals_]
        return found * np.array([100, 1, 1, 1, 1])[:, None]
    sm = pytest.importorskip("statsmodels.api")
    options = {"cov_type": "cluster", "cov_kwds": {"groups": rows[groups]}} if groups else {}
    if kind == "number":
        model = sm.OLS(rows.label, sm.add_constant(x).values).fit(use_t=True, **options)
    else:
        model = sm.MNLogit(rows.label.values, sm.add_constant(x).values).fit(disp=0, **options)
    ends = np.reshape(np.asarray(model.conf_int()), (-1, 2))
    found = np.c_[np.ravel(model.params, "F"), np.ravel(model.bse, "F"), ends].reshape(-1, 6, 4)
    return (found[:, 1:] * np.array([100, 1, 1, 1, 1])[:, None]).reshape(-1, 4)


def effects(table):
    return table[~table.index.str.endswith("intercept")].to_numpy()


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        pytest.param(S, {}, (0.79056, 0.91861), id="ties"),
        pytest.param(S.drop(columns="client"), {}, (0.79056, 0.91861), id="no clients"),
        pytest.param(S.assign(x=10 * S.x), {}, (0.07906, 0.09186), id="units"),
        pytest.param(S.assign(event=S.event + 1), {"event_value": 2}, (0.79056, 0.91861), id="2"),
        pytest.param(S.assign(time=S.time - 1), {}, (0.79056, 0.91861), id="zeros"),
        pytest.param(pd.concat([S, NO_EVENTS]), {}, (0.79056, 0.91861), id="no events"),
    ],
)
def test_cox_names_efrons_rule_and_has_its_figures(rows, options, expected):
    run, table = regress(rows, target="survival", **options)
    assert list(table.columns) == ["estimate", "error", "low", "high"]
    assert figures(table, "x") == to_five_places(*expected)
    assert "Efron" in Coefficients.of(run).title


def test_levels_that_are_absent_at_a_site_have_one_reference():
    north, south = [("n", "a", 5, 20), ("n", "b", 4, 10)], [("s", "b", 6, 10), ("s", "c", 15, 20)]
    run, table = regress(levels(*north, *south))
    expected = -1.09861, 0.51640, 1.09861, 0.68313, 2.19722, 0.73030
    assert figures(table, "intercept", "level=b", "level=c") == to_five_places(*expected)
    result = Coefficients.of(run)
    assert "'1' against '0'" in result.title and "level=a" in result.notes[0]
    chances = fb.Predictor(run).probabilities([{"level": name} for name in "abc"])[:, 1]
    assert chances == pytest.approx([0.25, 0.5, 0.75], abs=1e-6)


def test_a_separated_level_is_named_and_the_others_stay_right(monkeypatch, caplog):
    for module in ("data.description.small_counts", "data.description.columns"):
        monkeypatch.setattr(f"fedbeat.{module}.MIN_COUNT", 5)
    monkeypatch.setattr(design, "MIN_COUNT", 5)
    _, table = regress(levels(("n", "a", 5, 20), ("n", "b", 10, 20), ("s", "c", 6, 6)))
    assert table.loc["level=c"].isna().all()
    assert "Separation, and so no estimate: level=c." in caplog.text
    expected = -1.09861, 0.51640, 1.09861, 0.68313
    assert figures(table, "intercept", "level=b") == to_five_places(*expected)


def test_separation_at_one_site_is_no_fault():
    _, table = regress(levels(("n", "a", 5, 20), ("n", "b", 10, 10), ("s", "b", 0, 10)))
    assert figures(table, "level=b") == to_five_places(1.09861, 0.68313)


def test_complete_separation_gives_no_estimate_and_no_score():
    rows = pd.DataFrame({"x": np.r_[1:7, 8:14] / 3, "z": [1, 2, 4] * 4, "label": [0] * 6 + [1] * 6})
    run, table = regress(rows)
    assert table.isna().all(axis=None) and len(table) == 3
    assert run.figure("out_of_fold_agreement") is None


def test_a_copy_of_a_column_is_named_and_intervals_use_t(caplog):
    _, table = regress(LINE.assign(copy=LINE.x), target="number", features=["x", "copy"])
    assert table.loc["copy"].isna().all() and "Collinear, and so left out: copy." in caplog.text
    assert figures(table, "x") == to_five_places(0.88571, 0.23212)
    half_width = (table.high - table.estimate) / table.error
    assert half_width["x"] == pytest.approx(2.776445)  # With 4 degrees of freedom.


def test_of_two_flags_that_sum_to_one_the_second_is_left_out():
    rows = LINE.assign(x=[0, 0, 0, 1, 1, 1], other=[1, 1, 1, 0, 0, 0])
    _, table = regress(rows, target="number")
    assert table.estimate.tolist() == pytest.approx([2, 3, np.nan], nan_ok=True)


def test_only_a_gap_in_a_used_column_drops_a_row_and_all_rows_are_predicted():
    rows = pd.concat([LINE, pd.DataFrame({"label": [9], "client": ["b"]})])
    rows["unused"] = [1, None, 2, None, 5, 3, 4]
    run, table = regress(rows, target="number", ignore=["unused"])
    assert figures(table, "x") == to_five_places(0.88571, 0.23212)
    by_client = run.details("regression")["clients"]
    assert {name: counts["left_out"] for name, counts in by_client.items()} == {"a": 0, "b": 1}
    values = [row["value"] for row in fb.Predictor(run)("rows.csv")]
    assert len(values) == 7 and values[:6] == pytest.approx(0.4 + 0.885714 * LINE.x, abs=1e-4)


def test_a_category_that_gaps_make_rare_enters_no_sum_alone():
    rows = levels(("n", "a", 5, 20), ("n", "b", 10, 30), ("s", "secret", 6, 12))
    rows["x"] = np.r_[np.arange(51) % 7, [np.nan] * 11]
    run, table = regress(rows)
    assert table.index.tolist() == ["intercept", "level=b", "x"]
    result = Coefficients.of(run)
    assert "on 50 rows" in result.title and "gap are left out: 11." in result.notes[1]
    assert "hold are left out: 1." in result.warnings[0]
    assert run.figure("left_out") == 12


def test_the_rows_of_a_rare_level_are_left_out_and_change_no_estimate(caplog):
    run, table = regress(levels(("n", "a", 5, 20), ("n", "b", 10, 20), ("s", "secret", 6, 6)))
    assert table.index.tolist() == ["intercept", "level=b"]
    expected = -1.09861, 0.51640, 1.09861, 0.68313
    assert figures(table, "intercept", "level=b") == to_five_places(*expected)
    assert "hold are left out: 6." in caplog.text and "categories of level" in caplog.text
    assert "secret" not in str(Coefficients.of(run))


def test_a_level_that_is_rare_once_other_rows_are_left_out_goes_too():
    rows = levels(("n", "a", 5, 20), ("n", "b", 10, 20), ("n", "c", 5, 10))
    run, table = regress(rows.assign(ward=["x"] * 49 + ["y"]))
    assert run.figure("left_out") == 10
    assert table.index.tolist() == ["intercept", "level=b"]
    assert figures(table, "level=b") == to_five_places(1.09861, 0.68313)


def test_rare_categories_share_a_level_and_gaps_do_not():
    rare = [("s", name, 3, 4) for name in "xyz"]
    run, table = regress(levels(("n", "a", 5, 20), *rare).assign(x=1.0).pipe(_with_gaps))
    assert table.estimate["level=(other)"] == pytest.approx(np.log(9))
    assert fb.Predictor(run).probabilities([{"level": "y", "x": 1}])[0, 1] == pytest.approx(0.75)


def _with_gaps(rows):
    return pd.concat([rows, rows[:15].assign(level=None)])


@pytest.mark.slow
@pytest.mark.parametrize("groups", [None, "family"])
@pytest.mark.parametrize("kind", KINDS)
def test_estimates_errors_and_intervals_are_those_of_pooled_rows(kind, groups, monkeypatch):
    rows, trips, aggregate = cohort(kind, classes=3), [], Server.aggregate
    monkeypatch.setattr(Server, "aggregate", lambda *a, **k: trips.append(1) or aggregate(*a, **k))
    rows = rows.assign(family=np.arange(len(rows)) // 5) if groups else rows
    _, table = regress(rows, target=kind, group_column=groups)
    assert effects(table) == pytest.approx(pooled_fit(rows, kind, groups), rel=1e-5)
    assert len(trips) <= 15


@pytest.mark.slow
def test_cox_names_a_level_without_events_and_a_column_that_only_tells_the_client():
    rows = cohort("survival").assign(size=lambda rows: rows.client.str.len() * 1.5)
    rows.loc[rows.ward == "D", "event"] = 0
    _, table = regress(rows)
    assert table.index[table.estimate.isna()].tolist() == ["ward=D", "size"]
    rest = rows[rows.ward != "D"]  # At the limit, those rows are never at risk.
    x = pd.get_dummies(rest.drop(columns="size").assign(a=rest.a - 1e4), columns=["ward"])
    model = pytest.importorskip("lifelines").CoxPHFitter()
    model.fit(x.drop(columns="ward_A"), "time", "event", strata="client")
    expected = np.c_[model.params_, model.standard_errors_]
    assert table.dropna().to_numpy()[:, :2] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_sites_with_secure_sums_all_get_the_table_of_pooled_rows(kind):
    rows = cohort(kind)
    for name in NAMES:
        rows[rows.client == name].drop(columns="client").to_csv(f"{name}.csv", index=False)
    serve(list(map(site, NAMES)), SECURE, method=fb.GLM(), target=kind)
    assert effects(read_table("east")) == pytest.approx(pooled_fit(rows, kind), rel=1e-5)
    assert read_table("east").equals(read_table("coordinator"))
    assert json.loads(Path("east/data.json").read_text())["description"]["held_out"] == 0
    assert len(fb.Predictor("east")("east.csv")) == 80


@pytest.mark.slow
def test_the_risk_is_the_log_hazard_ratio_and_the_curves_are_near_the_truth(cli):
    rows = cohort("survival", 1500).assign(event=1)
    run, table = regress(rows)
    new = [{"a": 1e4, "b": b, "ward": "A"} for b in (0, 4, 40)]
    predicted = pd.DataFrame(fb.Predictor(run)(new, times=[1]))
    assert predicted.risk.diff()[1:].tolist() == pytest.approx(
        np.r_[4, 36] * table.estimate["b"], 1e-4
    )
    assert predicted.survival_1.tolist() == pytest.approx(np.exp(-np.exp([0, -1, -10])), abs=0.06)
    assert cli("audit run --output audit.csv")[0] == cli("report run --output r.html")[0] == 0
    assert "Hazard ratios with 95% intervals" in Path("r.html").read_text()


def test_score_residuals_with_ties_follow_efrons_rule_event_by_event():
    x, times, is_event = S.x.to_numpy(float), S.time.to_numpy(float), S.event.to_numpy(bool)
    expected = np.zeros(len(S))
    for time in set(times[is_event]):
        is_tied = is_event & (times == time)
        for gone in np.arange(is_tied.sum()) / is_tied.sum():
            weights = np.exp(x) * ((times >= time) - gone * is_tied)
            chances = weights / weights.sum()
            expected += (is_tied / is_tied.sum() - chances) * (x - chances @ x)
    assert score_residuals(x[:, None], times, is_event, np.ones(1))[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (LINE.assign(text=list("abcdef"), label=[0, 1] * 3), {}, "no texts or images"),
        (LINE.assign(label=["a|b", "a", "b"] * 2), {"target": "labels"}, "several labels"),
        (LINE, {"target": "number", "privacy": fb.Privacy(epsilon=1)}, "ε cannot cover it"),
        (LINE[:2], {"target": "number"}, "2 rows are too few for 2"),
        (S.assign(event=S.event + 1), {"target": "survival"}, "event_value"),
    ],
)
def test_what_cannot_be_fitted_is_refused(rows, options, message):
    with pytest.raises(fb.UserError, match=message):
        regress(rows, **options)


def test_a_linear_models_out_of_fold_values_are_those_of_refits_without_each_fold():
    rows = cohort("number", 30).drop(columns=["client", "ward"])
    run, _ = regress(rows)
    model = TrainedModel(run)
    folds = (load_run_data(model).fold_draws * 5).long().numpy()
    x, expected = np.c_[np.ones(30), rows.a - 1e4, rows.b], np.zeros(30)
    for fold in set(folds):
        is_out = folds == fold
        expected[is_out] = x[is_out] @ np.linalg.lstsq(x[~is_out], rows.label[~is_out])[0]
    outputs = model.read_checkpoint("regression", "0")["out_of_fold"][:, 0].double().numpy()
    assert model.target.centre + model.target.spread * outputs == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_terminal_shows_the_table_with_its_counts_and_no_control_character(cli):
    rows = levels(("n", "a", 5, 20), ("n", "b\x1bc", 10, 20), ("s", None, 1, 2))
    rows.assign(x=1).to_csv("rows.csv", index=False)
    status, output, _ = cli("fit --method GLM --data.source rows.csv --trainer.devices 1")
    result = output[output.index("Logistic regression") :]
    assert status == 0 and "left out: 2 at client s." in result and "\x1b" not in result
    assert re.search(r"level=b c +1.099 +0.6831 +3 +0.7864 to 11.44", result)
