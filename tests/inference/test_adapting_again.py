"""An update keeps what the earlier run had, or says what it lacks."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.cli.update_output import finish_site_update
from fedbeat.runs.choices import choices_of, kept_model
from tests.hospitals import patients, write_hospitals
from tests.own import read_rows
from tests.runs import fit

LINEAR = fb.Auto(trees=False, correct=False)
PLAN = fb.Plan(rounds=1, max_steps=1)


@pytest.fixture
def adapted():
    """A run that keeps another model for `va`, whose patients are far sicker."""
    write_hospitals(Path("sites"))
    Path("sites/hungarian.csv").unlink()
    patients(200, np.random.default_rng(1), sicker=4).to_csv("new.csv", index=False)
    run = fit(LINEAR, fb.FederatedData("sites"), run_dir="first")
    assert fb.adapt(run)["va"].kept != "joint"
    return run


def mean_risk(run, client):
    return fb.Predictor(run, client).probabilities("new.csv")[:, 1].mean()


def test_an_update_adapts_again_and_says_so(adapted, cli):
    Path("sites/switzerland.csv").unlink()
    status, output, error = cli("fit --init_from first --run_dir second --trainer.devices 1")
    assert status == 0 and f"{kept_model(fb.Run('second'), 'va')} for va" in error
    assert "lacks these clients of first: switzerland" in output
    assert mean_risk("second", "va") == pytest.approx(mean_risk(adapted, "va"), abs=0.05)
    assert mean_risk("second", "va") > mean_risk("second", None) + 0.15

    error = cli("predict second --input new.csv")[2]
    assert "This is the joint model" in error and "va" in error
    error = cli("predict second --input sites --client va")[2]
    assert "`adapt` has kept" in error and "rows of cleveland also get" in error
    assert len(read_rows("predictions.csv")) == 150


@pytest.mark.parametrize("option", ["init_from", "from_run"])
def test_a_run_that_builds_on_another_adapts_again_in_python_too(option):
    write_hospitals(Path("sites"))
    parts = fb.FedAvg(PLAN), fb.FederatedData("sites/va.csv", clients=1, holdout=0.5)
    first = fit(*parts)
    (client,) = fb.adapt(first)
    second = fit(*parts, **{option: first.path})
    assert choices_of(second)[client]["rows"] == choices_of(first)[client]["rows"] > 0


@pytest.mark.slow
def test_an_update_that_stops_before_it_adapts_serves_no_other_model(adapted, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fedbeat.inference.adapting.adapt.train_alone", interrupt)
        assert cli("fit --init_from first --run_dir second --trainer.devices 1")[0] == 130
    shutil.rmtree("first")
    status, _, error = cli("predict second --input new.csv --client va")
    assert status == 2 and "fedbeat adapt second" in error
    assert cli("fit --run_dir second --trainer.devices 1")[0] == 0
    assert mean_risk("second", "va") > mean_risk("second", None) + 0.15


def test_a_sites_update_adapts_again_by_the_method_that_was_chosen(caplog):
    write_hospitals(Path("sites"))
    data, chosen = fb.FederatedData("sites/va.csv", clients=1, holdout=0.5), fb.FedProx(PLAN)
    first, second = (fit(fb.FedAvg(PLAN), data) for _ in range(2))  # No site records init_from.
    (client,) = fb.adapt(first, method=chosen)
    fb.Predictor(second, client)
    assert "gets the joint model" in caplog.text
    finish_site_update(second.path, first.path)
    assert choices_of(second)[client]["rows"] == choices_of(first)[client]["rows"]
    assert fb.Run(second.path / f"adapted/clients/{client}/alone").summary["method"] == "FedProx"


def test_an_update_names_the_options_and_columns_that_it_leaves_behind(cli):
    write_hospitals(Path("sites"))
    data = fb.FederatedData("sites/va.csv", clients=2)
    fit(fb.FedAvg(PLAN), data, trainer={"clip": 2.0}, run_dir="first")
    pd.read_csv("sites/va.csv").drop(columns="chol").to_csv("fewer.csv", index=False)
    Path("other.yaml").write_text("method: FedAvg\ndata: {source: fewer.csv, clients: 2}")
    flags = "--method.train.rounds 1 --trainer.devices 1"
    status, output, error = cli("fit --init_from first --config other.yaml", flags)
    assert status == 0, error
    assert "trainer.clip: was 2.0" in output and "columns of first: chol" in output
    assert "cannot be compared on this data: it needs the columns chol" in error
