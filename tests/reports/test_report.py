import json
import re
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fedbeat as fb
from fedbeat.reports.terminal import print_run
from tests.own import write_patients
from tests.runs import fit, small_fedbeat, small_fedmd

HOSTILE = "<script>$\\frac$"


def texts_in_plots(page):
    drawings = map(b64decode, re.findall(r'base64,([^"]+)"', page))
    return {text for svg in drawings for text in ElementTree.fromstring(svg).itertext()}


def test_the_page_has_every_part_needs_nothing_else_and_keeps_names_as_text(cli, sites):
    arrays = dict(np.load(sites["source"]))
    arrays["client"] = np.where(arrays["client"] == "north", HOSTILE, arrays["client"])
    arrays["y"] = np.where(arrays["y"] == 0, "<b>&", arrays["y"].astype(str))
    np.savez("odd.npz", **arrays)
    data = fb.FederatedData("odd.npz", noise=fb.Symmetric(0.2), test_share=0.2, public_share=0.2)
    methods = {f"{HOSTILE}1": small_fedbeat(threshold=0.1), "FedMD": small_fedmd()}
    comparison = fb.compare(methods, {HOSTILE: data}, run_dir="all", seeds=[1, 2], workers=1)
    Path("all").rename("moved")
    assert cli("report moved --output out/page.html")[0] == 0
    page = Path("out/page.html").read_text()
    assert len(re.findall("<h2", page)) == 6
    assert f"{100 * fb.Comparison.open('moved').scores(HOSTILE)['FedMD'].value.mean:.1f} ±" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert {HOSTILE, "<b>&", "estimated T", "true T", "collaborate"} <= texts_in_plots(page)
    assert not comparison.failed


def test_loose_runs_are_grouped_by_their_options_and_the_band_spans_the_seeds(cli, sites):
    data = fb.FederatedData(**sites)
    short, long = fb.FedAvg(fb.Plan(rounds=1)), fb.FedAvg(fb.Plan(rounds=2))
    runs = [
        fit(method, data, "MLP", seed=seed, run_dir=name)
        for name, method, seed in (("a", long, 1), ("b", long, 2), ("c", short, 1))
    ]
    assert cli("report a b c")[0] == 0
    page = Path("report.html").read_text()
    assert re.findall(r'<th scope="row">(.*?)<', page)[:2] == ["FedAvg (a)", "FedAvg (c)"]

    axes = fb.plots.curves(
        fb.compare([long], data, "MLP", run_dir="d", seeds=[1, 2], workers=1)
    ).axes[0]
    last = [100 * run.test_accuracy for run in runs[:2]]
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(np.mean(last))
    x, y = axes.collections[0].get_paths()[0].vertices.T
    assert np.ptp(y[x == 2]) == pytest.approx(2 * np.std(last, ddof=1))


def test_a_run_that_is_unfinished_and_has_no_test_data_or_truth_is_still_drawn(cli, sites):
    data = fb.FederatedData(sites["source"])
    for stage in ("warmup", "extract"):
        fit(small_fedbeat(threshold=0.1), data, run_dir="run", stage=stage)
    assert cli("report run")[0] == 0
    page = Path("report.html").read_text()
    assert "not finished" in page
    assert {"held-out agreement (%)", "threshold τ"} <= texts_in_plots(page)


def test_auto_is_reported_and_a_client_that_any_stage_outvoted_is_named(cli, capsys):
    write_patients("d.csv", count=150)
    run = fit(fb.Auto(), fb.FederatedData("d.csv"), run_dir="r")
    assert cli("report r")[0] == 0
    page = Path("report.html").read_text("utf-8")
    assert re.search(r"Accuracy is [\d.]+% on 150 out-of-fold and held-out rows", page)
    assert "estimated T" in texts_in_plots(page)

    stored = Path("r/summary.json").read_text("utf-8")
    for stage in ("learners", "blend"):
        summary = json.loads(stored)
        summary["stages"][stage]["clients"].setdefault("north", {})["outvoted"] = 1
        Path("r/summary.json").write_text(json.dumps(summary))
        print_run(run)
        assert "left out of training and scoring: north." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("report nowhere", "not a run folder"), ("report . --output data.npz", "must end in .html")],
)
def test_mistakes_are_explained(cli, arguments, message):
    status, _, error = cli(arguments)
    assert (status, message in error) == (2, True)
