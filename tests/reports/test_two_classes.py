"""The Brier score and the positive class."""

import json
import shutil
import tarfile
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.reports.terminal import print_run
from fedbeat.review.evaluation import evaluate_run
from fedbeat.targets.class_metrics import ranking_counts
from fedbeat.targets.ranking import positive_class
from tests.own import read_rows, write_rows
from tests.runs import ROOT, fit


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_the_brier_score_is_that_of_scikit_learn(classes):
    logits, labels = torch.randn(50, classes), torch.arange(50) % classes
    total, count = ranking_counts(logits, labels)["brier"]
    expected = metrics.brier_score_loss(labels, logits.double().softmax(1))
    assert float(total) / count == pytest.approx(expected, rel=1e-5)


def test_a_class_that_is_rare_only_in_the_few_held_out_rows_is_not_the_positive_one():
    shares = {"holdout_class_shares": [0.3, 0.7], "out_of_fold_class_shares": [0.48, 0.52]}
    assert positive_class(shares) == 1


@pytest.mark.parametrize(
    "test_share, positive", [(0.1, "ill"), pytest.param(0.6, "well", marks=pytest.mark.slow)]
)
def test_every_report_and_the_terminal_name_one_positive_class(cli, capsys, test_share, positive):
    """The clients' own rows would choose the other class, as a site's may."""
    random = np.random.default_rng(0)
    for name, share in (("d.csv", 0.7 - test_share), ("test.csv", test_share)):
        is_ill = random.random(200) < share
        rows = [{"x": random.normal(ill), "label": "ill" if ill else "well"} for ill in is_ill]
        write_rows(name, rows)
    data = fb.FederatedData("d.csv", test="test.csv", clients=1, holdout=0.5)
    run = fit(fb.FedAvg(fb.Plan(rounds=1, epochs=3)), data, run_dir="r")
    print_run(run)
    assert f"the positive class is '{positive}'" in capsys.readouterr().out

    (holdings,) = load(data, 0).clients.values()
    rows, label = holdings.holdout.rows.numpy(), ["ill", "well"].index(positive)
    scores = fb.Predictor(run).probabilities("d.csv")[rows, label]
    expected = metrics.average_precision_score(holdings.holdout.labels == label, scores)
    own_rows = evaluate_run(TrainedModel(run)).overall
    assert own_rows.curve_classes == [label]
    assert own_rows.metrics["average_precision"] == pytest.approx(expected, abs=0.1)

    shutil.copytree("r", "site")
    facts = Path("site/data.json")
    facts.write_text(facts.read_text().replace('"simulation"', '"site"'))
    for folder, rows in (("r", "test rows"), ("site", "held-out rows at this site")):
        assert cli("report", folder)[0] == 0
        page = unescape(Path("report.html").read_text("utf-8"))
        assert f"The positive class is '{positive}'" in page and rows in page
        assert f"Thresholds for '{positive}'" in page


def test_a_stored_brier_score_is_halved_once_and_only_for_two_classes(cli):
    with tarfile.open(ROOT / "tests/releases/0.2.0.tar.xz") as archive:
        archive.extractall(filter="data")
    checked = set()
    for path in Path().glob("*/summary.json"):
        run = fb.Run(path.parent)
        num_classes = len(run.data["description"]["classes"])
        factor = 0.5 if num_classes == 2 else 1
        for stage, stored in json.loads(path.read_text())["stages"].items():
            for name in stored.keys() & {"brier", "holdout_brier"}:
                assert run.figure(f"{stage}/{name}") == factor * stored[name]
                assert run.details(stage)["overall"][name] == factor * stored[name]
                checked.add(num_classes)
        for stored, row in zip(read_rows(run.path / "metrics.csv"), run.metrics, strict=True):
            assert all(row[n] == factor * float(stored[n]) for n in row if n.endswith("brier"))
    assert 2 in checked
    before = fb.Run("table").figure("holdout_brier")
    assert cli("fit --run_dir table --trainer.devices 1")[0] == 0
    assert fb.Run("table").figure("holdout_brier") == before > 0
