"""What the report of one run says, and that it fits a phone and a sheet of A4."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedbeat as fb
from fedbeat.cli.main import main
from fedbeat.reports.clients import clients_section
from fedbeat.reports.evaluation import Evaluation, Scores
from tests.hospitals import patients
from tests.pages import QUIET, page_text
from tests.runs import fit

LONG_NAME = "Universitaetsklinikum_Schleswig_Holstein_Campus_Luebeck_Klinik_fuer_Kardiologie"
ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))
# The elements that reach past the page's right edge, or that hide a part of their content.
OVERFLOWING = """() => [...document.querySelectorAll("body *")]
  .filter(element => element.getBoundingClientRect().right > innerWidth + 1
                     || (element.clientWidth && element.scrollWidth > element.clientWidth + 1))
  .map(element => element.outerHTML.slice(0, 200))"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run and its report. At `registry`, all but three are ill, whatever their columns say."""
    folder, random = tmp_path_factory.mktemp("single"), np.random.default_rng(0)
    rows = patients(330, random).assign(client=["north", LONG_NAME] * 150 + ["registry"] * 30)
    rows.loc[300:, "label"] = ["no"] * 3 + ["yes"] * 27
    rows.loc[:4, ["age", "sex", "chol"]] = None
    rows.to_csv(folder / "train.csv", index=False)
    test = pd.concat([patients(170, random), rows[10:40].drop(columns="client")])
    test.to_csv(folder / "test.csv", index=False)
    data = fb.FederatedData(folder / "train.csv", folder / "test.csv")
    fit(fb.Auto(trees=False), data, run_dir=folder / "run")
    main(["report", str(folder / "run"), "--output", str(folder / "report.html")])
    return folder


@pytest.fixture
def text(folder):
    return page_text(folder / "report.html")


def test_the_printed_thresholds_reach_their_goals_in_predict(folder, cli):
    status, output, _ = cli("report", folder / "run", "--recall 0.93 --precision 0.8")
    assert status == 0 and "recall 93% of 'yes' on 200 test rows" in output
    goals = {metrics.recall_score: 0.93, metrics.precision_score: 0.8}
    labels = pd.read_csv(folder / "test.csv").label
    thresholds = re.findall(r"--threshold (\S+)", output)
    for (score, goal), threshold in zip(goals.items(), thresholds, strict=True):
        rows = fb.Predictor(folder / "run")(folder / "test.csv", threshold=float(threshold))
        reached = score(labels, [row["label"] for row in rows], pos_label="yes")
        assert reached >= goal and f"{reached:.1%}" in output
    assert f"recall 93% {thresholds[0]}" in page_text()


@pytest.mark.parametrize(
    ("flags", "message"), [("--recall 90", "0.9 means 90%"), ("--precision nan", "0.9 means 90%")]
)
def test_a_goal_that_is_no_share_is_refused(folder, cli, flags, message):
    status, _, error = cli("report", folder / "run", flags)
    assert status == 2 and message in error


def test_the_round_goals_are_tabulated_and_figures_name_their_rows(text):
    assert all(f"{name} {n}%" in text for name in ("recall", "precision") for n in (80, 90, 95, 99))
    assert "Thresholds for 'yes', on 200 test rows" in text
    assert "The plots are of the 200 test rows" in text
    assert "out-of-fold and held-out rows 330 " in text
    assert (
        "each client's out-of-fold and held-out rows. The figures at the top are of other" in text
    )


def test_a_client_below_guessing_is_flagged_above_all_else_without_its_small_count(text):
    assert text.index("At client registry, the model does worse") < text.index("Accuracy is")
    assert re.findall(r"(\w+) \(below guessing\)", text) == ["registry"]
    assert re.search(r"registry \(below guessing\) 30 [\d.]+% \(.{8,11}\) ", text)
    # The other clients' shares, with the total, would give the registry's away.
    assert "client rows accuracy AUROC" in text


@pytest.mark.parametrize(
    ("metric", "guess"), [("r2", 0), ("concordance", 0.5), ("mean_auroc", 0.5), ("auroc", 0.5)]
)
def test_every_targets_guess_is_known(folder, metric, guess):
    clients = {
        name: Scores("rows", {"scored": 50, "test_accuracy": 0.7, metric: guess + lead}, 1)
        for name, lead in {"better": 0.01, "equal": 0, "worse": -0.01}.items()
    }
    (alert,) = clients_section(fb.Run(folder / "run"), Evaluation(clients=clients)).alerts
    assert "client worse" in alert


def test_the_finding_that_matters_leads(text):
    findings = text.partition("single cells of the data. ")[2]
    assert findings.startswith("30 of 200 test samples are also in the training data")
    assert text.index("30 of 200 test samples") < text.index("Accuracy is")


def test_one_run_is_not_reported_as_a_comparison(text):
    assert not re.search("seed|(every|each) method", text)


def test_the_model_card_has_no_path_and_claims_no_privacy_that_the_run_lacks(folder, text):
    card = text.rpartition("Model card")[2]
    assert "age, sex, thalach, chol, cp" in card and "rows of train.csv, at 3 clients" in card
    assert "no differential privacy" in card and not re.search("secure|ε", card)
    assert "fedbeat predict run --input" in card and folder.name not in text


def test_a_comparison_names_its_data_and_its_noise(sites, cli):
    data = fb.FederatedData(**sites, noise=fb.Symmetric(0.3))
    runs = [fit(ONE_ROUND, data, "MLP", seed=seed, run_dir=f"r{seed}") for seed in (1, 2)]
    assert cli("report r1 r2")[0] == 0
    rate = np.mean([run.summary["noise_rate"] for run in runs])
    assert re.search(rf"{Path(sites['source']).name} \d+ \d+ Symmetric {rate:.1%}", page_text())
    assert cli("report r1")[0] == 0 and "Symmetric" in page_text() and "seed" not in page_text()
    assert "without simulated noise" in cli("report r1 --recall 0.9")[2]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_nothing_overflows_a_phone_or_a_sheet_of_a4(folder):
    from playwright.sync_api import sync_playwright

    a4_less_margins = int((210 - 2 * 15) / 25.4 * 96)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page()
        page.goto((folder / "report.html").as_uri())
        for media, width in (("screen", 375), ("print", a4_less_margins)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERFLOWING) == [], media
