"""Every method plays two rounds on a pretend GPU, with each option of the trainer."""

import math
from dataclasses import fields, replace

import pytest
import torch

import fedbeat as fb
from fedbeat.methods.stages.auto import blending
from tests.own import write_patients, write_reviews
from tests.pretend import pretend_gpu
from tests.runs import fit
from tests.toys import Halving, Trimmed

TWO_ROUNDS = fb.Plan(rounds=2, max_steps=2, batch_size=4, momentum=0)
OWN_OPTIONS = {
    "FedBeat": {"ensemble": 2},
    "BLTM": {"max_rate": 0.0},
    "FedMD": {"consensus": fb.Consensus(weights="quality"), "with_pooled": True}
    | {"loss": fb.Blueprint("LogitAdjustedCrossEntropy")},
}
METHODS = [
    name
    for name in fb.__all__
    if isinstance(kind := getattr(fb, name), type)
    and fb.Method in kind.__mro__[1:]
    and name not in ("Auto", "BoostedTrees", "Calibrated", "GLM")
]
OPTIONS = {
    "plain": {},
    "clip, int8, yogi": {"clip": 0.01, "compress": "int8", "server_optimizer": "yogi"},
    "topk, adam, personal, steps": {
        **{"compress": "topk", "server_optimizer": "adam"},
        **{"personal": "head", "steps": [Halving(), Trimmed()]},
    },
    "median, resident, half": {"merge": "median", "data_on_device": True, "precision": "bf16"},
    "fp16, momentum": {"compress": "fp16", "server_optimizer": "momentum"},
}
TINY = fb.Blueprint("SmallCNN", channels=[2], hidden=0, dropout=0.1)


def short(name):
    kind = getattr(fb, name)
    plans = {each.name: TWO_ROUNDS for each in fields(kind) if isinstance(each.default, fb.Plan)}
    return kind(**plans, **OWN_OPTIONS.get(name, {}))


def faults_of(monkeypatch, method, data, network, **trainer):
    with pretend_gpu(monkeypatch) as gpu:
        fit(method, data, network, trainer={"accelerator": "mps", "min_replies": 9, **trainer})
    assert gpu.steps and gpu.seeds
    return " | ".join(sorted(gpu.faults))


def images(sites):
    options = {"samples_per_client": 12, "test_samples": 8, "public_samples": 8}
    split = {"split": fb.IID(), "clients": 3, "noise": fb.Symmetric(0.2), "augment": fb.Augment(1)}
    return fb.FederatedData(**sites, public=sites["test"], **options, **split)


# These merge single replies themselves, and so refuse the trainer's other options.
ACCEPTED = dict.fromkeys(("FedELC", "FedNoRo"), ("plain", "median, resident, half"))
ACCEPTED["RHFL"] = ("plain",)


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, option) for name in METHODS for option in ACCEPTED.get(name, OPTIONS)],
)
def test_a_method_has_no_fault(sites, monkeypatch, name, option):
    assert faults_of(monkeypatch, short(name), images(sites), TINY, **OPTIONS[option]) == ""


@pytest.mark.parametrize(
    "network",
    [
        fb.Blueprint("TextBag", pairs=16, dropout=0.1),
        fb.Blueprint("TextMLP"),
        fb.Blueprint("TextLSTM", hidden=4, bidirectional=True, recurrent_dropout=0.1),
    ],
    ids=repr,
)
def test_a_text_network_has_no_fault(monkeypatch, network):
    write_reviews("reviews.csv", count=20)
    data = fb.FederatedData("reviews.csv", clients=2, text=fb.Text(vocabulary_size=32))
    assert faults_of(monkeypatch, short("FedBeat"), data, network) == ""


@pytest.mark.parametrize("write", [write_patients, write_reviews])
def test_auto_has_no_fault(monkeypatch, write):
    write("rows.csv", count=60)
    monkeypatch.setattr(blending, "MIN_EVIDENCE", -math.inf)  # So that its rounds are played too.
    monkeypatch.setattr(blending, "THOROUGH", blending.BRIEF)
    with pretend_gpu(monkeypatch) as gpu:
        fit(fb.Auto(), fb.FederatedData("rows.csv", clients=2), trainer={"accelerator": "mps"})
    assert not gpu.faults


@pytest.mark.parametrize("name", ["FedBeat", "FedMD", "SCAFFOLD"])
def test_secure_sums_have_no_fault(sites, monkeypatch, name):
    """The methods sum variances, weighted means and plain tensors, beside batch-norm statistics."""
    method = short(name)
    if name == "FedMD":
        method = replace(method, consensus=fb.Consensus(), with_pooled=False)
    options = {"privacy": fb.Privacy(secure=True), "clip": 0.01, "min_replies": 1}
    assert faults_of(monkeypatch, method, images(sites), TINY, **options) == ""


@pytest.mark.parametrize("epsilon", [None, 8.0])
def test_a_private_auto_has_no_fault(monkeypatch, epsilon):
    write_patients("rows.csv", count=60)
    data = fb.FederatedData("rows.csv", clients=3, classes=["-1", "=ill"], categorical=["ward"])
    trainer = {"accelerator": "mps", "privacy": fb.Privacy(secure=True, epsilon=epsilon)}
    with pretend_gpu(monkeypatch) as gpu:
        fit(fb.Auto(trees=False), data, trainer=trainer)
    assert not gpu.faults


def test_calibration_has_no_fault(sites, monkeypatch):
    method = fb.Calibrated(short("JointTransition"))
    assert faults_of(monkeypatch, method, images(sites), TINY, personal="head") == ""


@pytest.mark.parametrize(
    ("mistake", "found"),
    [
        (lambda x: x + torch.ones(x.shape), "mixed devices"),
        (lambda x: x.double().float(), "float64"),
        (lambda x: x * x.sum().item(), "a wait for item"),
        (lambda x: x[torch.arange(len(x))], "a wait for an index"),
    ],
)
def test_each_kind_of_fault_is_found(sites, monkeypatch, mistake, found):
    forward = fb.SmallCNN.forward
    monkeypatch.setattr(fb.SmallCNN, "forward", lambda self, x: mistake(forward(self, x)))
    assert found in faults_of(monkeypatch, short("FedAvg"), images(sites), TINY)
