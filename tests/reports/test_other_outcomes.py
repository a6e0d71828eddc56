"""What a user sees of a number, a time to an event and several labels after training."""

import json
import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import fedbeat as fb
from fedbeat.reports.comparison import Comparison
from fedbeat.reports.gallery import Suspect
from fedbeat.reports.metric_names import format_metric
from fedbeat.reports.outcomes import number
from fedbeat.reports.scores import Entry
from fedbeat.reports.table_formats import to_markdown
from fedbeat.reports.terminal import print_run
from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import FORMAT_VERSION
from fedbeat.targets.kinds import KINDS
from tests import wandb_records
from tests.own import read_rows, write_rows
from tests.runs import fit

OTHER_KINDS = ["number", "survival", "labels"]


def write_outcomes(path, kind, count, is_test=False):
    """South's numbers are five times as noisy as north's. No test row has the label `rare`."""
    random, rows = np.random.default_rng(count), []
    for position in range(count):
        x, client = random.normal(), ["north", "south"][position % 2]
        row = {"x": round(x, 3), "client": client}
        if kind == "number":
            noise = random.normal(0, 100 if client == "north" else 500)
            row["label"] = round(50_000 + 2_000 * x + noise)
        elif kind == "survival":
            time = random.exponential(500 * np.exp(-x))
            row |= {"time": min(int(time) + 1, 1000), "event": int(time < 1000)}
        else:
            has = {"up": x > -0.5, "far": x > 0.5, "rare": not is_test and random.random() < 0.1}
            row["label"] = "|".join(name for name in has if has[name])
        rows.append(row)
    write_rows(path, rows)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("outcomes"), {}
    for kind in OTHER_KINDS:
        source, test = folder / f"{kind}.csv", folder / f"{kind}_test.csv"
        write_outcomes(source, kind, 500)
        write_outcomes(test, kind, 120, is_test=True)
        data = fb.FederatedData(source, test=test, target=kind)
        runs[kind] = fit(fb.Auto(trees=False), data, run_dir=folder / kind)
    return runs


def inputs_of(run):
    return run.config["data"]["test"]


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def test_every_kind_of_target_has_a_headline():
    assert HEADLINES.keys() == KINDS.keys()


def test_a_number_gets_its_own_clients_interval_and_the_summary_its_rmse(runs):
    run = runs["number"]
    given, predictor = read_rows(inputs_of(run)), fb.Predictor(run)
    rows = predictor(inputs_of(run))
    assert list(rows[0]) == ["value", "low", "high"]
    rmse = metrics.root_mean_squared_error(column(given, "label"), column(rows, "value"))
    assert run.headline == ("rmse", pytest.approx(rmse, rel=1e-3))
    assert run.summary["headline"] == run.headline._asdict() and run.test_accuracy is None
    widths = column(rows, "high") - column(rows, "low")
    assert widths[1::2].mean() > 2 * widths[::2].mean()
    assert fb.Predictor(run, "south")([{"x": given[1]["x"]}])[0] == pytest.approx(rows[1])
    assert predictor([{"x": 0, "client": "elsewhere"}]) == predictor([{"x": 0}])


@pytest.mark.parametrize("times", ["365 730", "365,730", "[365, 730]", "365 --times 730.0 365"])
def test_survival_is_given_at_the_times_however_they_are_listed(runs, cli, times):
    run = runs["survival"]
    assert cli("predict", run.path, "--input", inputs_of(run), "--times", times)[0] == 0
    rows = read_rows("predictions.csv")
    assert list(rows[0]) == ["risk", "survival_365", "survival_730"]
    assert (column(rows, "survival_365") >= column(rows, "survival_730")).all()
    by_risk = column(rows, "survival_365")[column(rows, "risk").argsort()]
    assert (np.diff(by_risk) <= 0).all() and by_risk[0] > by_risk[-1]


def test_labels_are_joined_by_bars_and_their_probabilities_are_one_array(runs, cli):
    run = runs["labels"]
    predictor = fb.Predictor(run)
    low, high = predictor([{"x": -2}, {"x": 2}], threshold=0.5)
    assert (low["label"], high["label"]) == ("", "far|up")
    assert cli("predict", run.path, "--input", inputs_of(run), "--probabilities true")[0] == 0
    rows = read_rows("predictions.csv")
    written = np.column_stack([column(rows, f"p_{name}") for name in ("far", "rare", "up")])
    np.testing.assert_allclose(predictor.probabilities(inputs_of(run)), written, atol=1e-6)


@pytest.mark.parametrize(
    "kind, flags, message",
    [
        ("number", "--probabilities true", "--probabilities does not apply"),
        ("survival", "--threshold 0.5", "It takes --times"),
        ("labels", "--times 5", "--times does not apply"),
        ("survival", "--times 1y", "takes numbers"),
        ("survival", "--times -5", "from 0 up"),
        ("survival", "--times nan", "from 0 up"),
    ],
)
def test_an_option_that_does_not_suit_the_target_is_refused(runs, cli, kind, flags, message):
    status, _, error = cli("predict", runs[kind].path, "--input", inputs_of(runs[kind]), flags)
    assert status == 2 and message in error and not Path("predictions.csv").exists()


@pytest.mark.parametrize(
    "kind, expected",
    [
        ("number", ["RMSE", "MAE", "R²", "90% intervals hold"]),
        ("survival", ["concordance is", "Brier score"]),
        ("labels", ["mean average precision is", "None of these rows has 'rare'"]),
    ],
)
def test_fit_and_test_print_the_same_result_and_name_the_rows(runs, cli, capsys, kind, expected):
    print_run(runs[kind])
    after_fit = capsys.readouterr().out
    status, after_test, _ = cli("test", runs[kind].path)
    result = after_test[after_test.index("On 120 test rows, ") :]
    assert status == 0 and result in after_fit and all(part in result for part in expected)
    assert not re.search("accura|class", after_fit, re.IGNORECASE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, expected",
    [("number", "Residuals"), ("survival", "Kaplan-Meier curves"), ("labels", "undefined")],
)
def test_the_report_has_the_targets_results_by_client_and_no_word_of_classes(
    runs, cli, kind, expected
):
    assert cli("report", runs[kind].path)[0] == 0
    page = Path("report.html").read_text("utf-8").partition("<body>")[2]
    text = unescape(re.sub("<[^>]*>", " ", page))
    assert expected in text and "north" in text and "south" in text
    assert not re.search(r"(?i:accura|class)|\bT\b", text)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_the_export_has_named_outputs_that_equal_the_predictions(runs, kind):
    import onnxruntime

    fb.export(runs[kind], "model.onnx", "south")
    about, values = json.loads(Path("model.json").read_text()), [-1.5, 0.25, 2.0]
    names = [output["name"] for output in about.get("outputs") or [about["output"]]]
    inputs = np.array(values, np.float32)[:, None] - about["preprocessing"]["columns"][0]["origin"]
    exported = onnxruntime.InferenceSession("model.onnx").run(names, {"input": inputs})
    predictor, rows = fb.Predictor(runs[kind], "south"), [{"x": value} for value in values]
    if kind == "labels":
        expected = {"probabilities": predictor.probabilities(rows)}
    else:
        expected = {name: column(predictor(rows), name) for name in predictor(rows)[0]}
    assert names == list(expected)
    np.testing.assert_allclose(exported, list(expected.values()), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_wandb_gets_the_targets_headline_and_no_accuracy():
    write_outcomes("rows.csv", "number", 200)
    data = fb.FederatedData("rows.csv", target="number")
    fit(fb.FedAvg(fb.Plan(rounds=1)), data, trainer={"logger": True}, run_dir="run")
    logged = wandb_records.keys("run")
    assert "result/holdout_rmse" in logged and not any("accuracy" in name for name in logged)


def test_a_comparison_of_numbers_ranks_the_lowest_rmse_first():
    entries = []
    for method, rmse in {"high": 9.0, "low": 4.0, "middle": 5.5}.items():
        description = {"outcome": {"kind": "number"}, "client_tests": False}
        stages = {"train": {"rmse": rmse, "clients": {}}}
        files = {
            "summary.json": {"finished": True, "yardsticks": [], "stages": stages},
            "data.json": {"clients": {}, "description": description},
        }
        Path(method).mkdir()
        for name, content in files.items():
            Path(method, name).write_text(json.dumps({"format_version": FORMAT_VERSION, **content}))
        entries.append(Entry(method, "", 1, Path(method)))
    tables = to_markdown(Comparison("numbers", entries).tables())
    assert "| low | **4.00** |" in tables and "| low | −1.50 to middle |" in tables
    assert "| high | +5.00 to low |" in tables and "lower is better" in tables


def test_an_error_keeps_its_digits_in_any_unit():
    shown = [format_metric("holdout_rmse", value) for value in (0.000123456, 1.23456, 123456.7)]
    assert shown == ["0.000123", "1.23", "123,457"]


def test_residuals_in_uneven_bins_are_drawn_as_even_bars():
    """The 64 rows are spread evenly from -4 to 4, so each of 8 bars holds an eighth."""
    edges, counts = [-99, -4, -1, 0, 1, 4, 99], [0, 24, 8, 8, 24, 0]
    (chart,) = number.charts({"residual_edges": edges, "residual_counts": counts}, [])
    (bars,) = chart.series
    assert bars.x == pytest.approx(range(-4, 5)) and bars.y == pytest.approx([12.5] * 8)


@pytest.mark.parametrize(
    ("suggested", "caption"), [("24", "240 → 24"), ("240", "240"), ("", "240")]
)
def test_the_gallery_has_an_arrow_only_where_another_outcome_is_suggested(suggested, caption):
    assert Suspect({"label": "240", "suggested": suggested}, "a sample").caption == caption
