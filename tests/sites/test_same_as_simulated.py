"""Each kind of method and of input gives the simulation's model between real sites."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from fedbeat.runs.choices import choices_of
from fedbeat.settings import plain
from tests.hospitals import write_hospitals
from tests.own import read_rows, write_patients, write_photos, write_rows
from tests.pretrained import bert, resnet
from tests.runs import assert_same_weights, fit, weights
from tests.sites.federations import NAMES, config_of
from tests.study_files import write_mapping
from tests.toys import Halving, Trimmed

pytestmark = pytest.mark.slow
SHORT = fb.Plan(rounds=2, batch_size=16, lr=0.03)


@pytest.mark.parametrize(
    "method",
    [
        fb.FedCorr(SHORT, SHORT, SHORT),
        fb.FedNoRo(SHORT, SHORT),
        fb.FedELC(SHORT, SHORT),
        fb.BLTM(replace(SHORT, epochs=3), 0.0, SHORT, SHORT),
        fb.RHFL([], SHORT, SHORT, SHORT),
        fb.Local(SHORT),
    ],
    ids=lambda method: type(method).__name__,
)
def test_a_baseline_with_private_state(federation, method):
    federation.opt_out()
    public = {"public": "public.npz"} if isinstance(method, fb.RHFL) else {}
    federation.serve(config_of(method, **public), "--sites", 3)
    for name in NAMES:
        federation.join(name)
    federation.finish()
    at_sites = {key: each for name in NAMES for key, each in weights(name).items()}
    simulated = fit(method, fb.FederatedData("all.npz", **public))
    torch.testing.assert_close(at_sites, weights(simulated), rtol=0, atol=0)


def reviews():
    rows = [{**row, "client": NAMES[i % 3]} for i, row in enumerate(read_rows(bert()))]
    write_rows("all.csv", rows)
    for name in NAMES:
        write_rows(f"{name}.csv", [row for row in rows if row["client"] == name])
    return "all.csv", "{}.csv"


def photos():
    resnet()
    write_photos("all", NAMES)
    return "all", "all/{}"


@pytest.mark.parametrize("finetune", [False, True], ids=["frozen", "tuned"])
@pytest.mark.parametrize("make", [reviews, photos])
def test_an_encoder_that_each_party_keeps_in_another_folder(federation, make, finetune):
    federation.opt_out()
    method, (everything, own) = fb.JointTransition(SHORT, joint=SHORT), make()
    federation.serve(config_of(method, encoder="model", finetune=finetune), "--sites", 3)
    for name in NAMES:
        encoder = shutil.copytree("model", f"model-{name}")
        flags = ("--name", name, "--data.source", own.format(name), "--data.encoder", encoder)
        federation.join(name, *flags)
    federation.finish()
    simulated = fit(method, fb.FederatedData(everything, encoder="model", finetune=finetune))
    assert_same_weights("east", simulated)
    predicted = fb.Predictor(simulated)(own.format("east"))
    shutil.rmtree("model")
    assert fb.Predictor("east")(own.format("east")) == predicted


@pytest.mark.parametrize("kind", ["table", "secure_table", "texts"])
def test_auto_fits_the_same_model(federation, kind):
    reviews() if kind == "texts" else write_patients("all.csv")
    options = {"privacy": fb.Privacy(secure=True)} if kind == "secure_table" else {}
    if not options:
        federation.opt_out()
    federation.serve(config_of(fb.Auto()), "--sites", 3)
    for name in NAMES:
        write_rows(f"{name}.csv", [row for row in read_rows("all.csv") if row["client"] == name])
        federation.join(name, "--data.source", f"{name}.csv")
    federation.finish()
    simulated = fit(fb.Auto(), fb.FederatedData("all.csv"), trainer=options)
    assert_same_weights("north", simulated)
    assert fb.audit("north").noise_rates["north"] == fb.audit(simulated).noise_rates["north"]


def test_a_table_with_every_option_and_a_site_in_another_unit(federation):
    federation.opt_out()
    write_patients("all.csv")
    rows = [
        {**row, "dose": float(row["dose"]) * (1000 if row["client"] == "east" else 1)}
        | {"seen": 1_700_000_000 + 7 * number % 60}
        for number, row in enumerate(read_rows("all.csv"))
    ]
    write_rows("all.csv", rows)
    mapping = write_mapping("east.yaml", "dose: {accept: true}")
    method, options = fb.JointTransition(SHORT, SHORT), {"compress": "int8", "personal": "head"}
    options |= {"server_optimizer": "adam", "steps": [Halving(), Trimmed()]}
    federation.serve({**config_of(method), "trainer": plain(options)}, "--sites", 3)
    for name in NAMES:
        write_rows(f"{name}.csv", [row for row in rows if row["client"] == name])
        flags = ["--allow", "tests.toys.Halving", *["--data.mapping", mapping] * (name == "east")]
        federation.join(name, "--data.source", f"{name}.csv", *flags)
    federation.finish()
    simulated = fit(method, fb.FederatedData("all.csv", mapping=mapping), trainer=options)
    assert_same_weights("coordinator", simulated)
    assert fb.Predictor("north")("north.csv") == fb.Predictor(simulated, "north")("north.csv")


def test_a_site_tests_adapts_reports_and_updates_in_its_own_folder(federation, cli):
    federation.opt_out()
    write_hospitals(Path("sites"))
    names, method = ("cleveland", "hungarian", "va"), fb.Calibrated(fb.FedAvg(SHORT))
    Path("sites/switzerland.csv").unlink()

    def run(*flags, suffix=""):
        federation.serve(config_of(method, holdout=0.5), "--sites", 3, *flags)
        for name in names:
            own = ["--init_from", name, "--run_dir", name + suffix] * bool(suffix)
            federation.join(name, "--name", name, "--data.source", f"sites/{name}.csv", *own)
        federation.finish()

    run()
    simulated = fit(method, fb.FederatedData("sites", holdout=0.5))
    assert fb.Predictor("va")("sites/va.csv") == fb.Predictor(simulated)("sites/va.csv")
    assert fb.adapt("va") == {"va": fb.adapt(simulated)["va"]}
    assert "held-out rows" in cli("test va")[1]
    assert "AUROC" in cli("test va --data.test sites/hungarian.csv")[1]
    assert cli("report va")[0] == cli("audit va --output review.html")[0] == 0
    assert "cleveland" not in Path("report.html").read_text()
    assert cli("report coordinator")[0] == 0 and "its own run folder" in cli("adapt coordinator")[2]
    run("--init_from", "coordinator", "--run_dir", "second", suffix="2")
    assert "The new one is" in federation.said("va")
    updated = fit(method, fb.FederatedData("sites", holdout=0.5), init_from=simulated.path)
    torch.testing.assert_close(
        weights("second"), {key: weights(updated)[key] for key in weights("second")}, rtol=0, atol=0
    )
    assert "Adapted again" in federation.said("va") and not Path("cleveland2/adapted").exists()
    assert choices_of(fb.Run("va2"))["va"] == choices_of(updated)["va"]


def test_sites_that_have_the_model_take_part_in_more_rounds(federation):
    def run(rounds, *flags):
        method = fb.Calibrated(
            fb.JointTransition(SHORT, replace(SHORT, rounds=rounds), annealing=0)
        )
        federation.serve(config_of(method), "--sites", 3)
        for name in NAMES:
            federation.join(name, *flags)
        federation.finish()
        return method

    run(1)
    before = weights("east")
    method = run(3, "--reopen", "true")
    assert "--reopen true" in federation.said("coordinator")
    torch.testing.assert_close(weights("east/earlier/1"), before, rtol=0, atol=0)
    shutil.rmtree("east/earlier")
    secure = {"privacy": fb.Privacy(secure=True)}
    assert_same_weights("east", fit(method, fb.FederatedData("all.npz"), trainer=secure))
    assert fb.Run("east").figure("joint/rounds") == 3
