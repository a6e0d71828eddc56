"""Each kind of method and of input gives the simulation's model between real sites."""

import shutil
from dataclasses import replace

import pytest
import torch

import fedbeat as fb
from tests.own import read_rows, write_photos, write_rows
from tests.pretrained import bert, resnet
from tests.runs import assert_same_weights, fit, weights
from tests.sites.federations import NAMES, config_of

pytestmark = pytest.mark.slow
SHORT = fb.Plan(rounds=2, batch_size=16, lr=0.03)


@pytest.mark.parametrize(
    "method",
    [
        fb.FedCorr(SHORT, SHORT, SHORT),
        fb.BLTM(replace(SHORT, epochs=3), 0.0, SHORT, SHORT),
        fb.Local(SHORT),
    ],
    ids=lambda method: type(method).__name__,
)
def test_a_baseline_with_private_state(federation, method):
    federation.serve(config_of(method), "--sites", 3)
    for name in NAMES:
        federation.join(name)
    federation.finish()
    at_sites = {key: each for name in NAMES for key, each in weights(name).items()}
    simulated = fit(method, fb.FederatedData("all.npz"))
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
