"""On a real GPU, runs learn what they learn on a CPU."""

from dataclasses import fields, replace

import pytest
import torch

import fedbeat as fb
from tests.federation.test_pretend_gpu import METHODS, OPTIONS, short
from tests.own import read_rows, write_patients, write_photos, write_reviews
from tests.runs import GPU, finish, fit, start, weights

pytestmark = GPU

ON_GPU = {"accelerator": "gpu", "min_replies": 9}
CNN = fb.Blueprint("SmallCNN", channels=[8], hidden=0)
# The largest `error` for each precision. In 32-true, convolutions round to TF32. In 16-mixed, the
# loss scaler may skip steps. bf16 on a CPU gives 0.01 to 0.05.
TOLERANCES = {"32-true": 0.05, "bf16-mixed": 0.15, "16-mixed": 0.3}


class Interruption(Exception):
    """A callback that raises itself after the first round of each stage."""

    def on_round_end(self, row):
        if row["round"] == 1:
            raise self


def with_plans(name, **changes):
    method = short(name)
    plans = {each.name: getattr(method, each.name) for each in fields(method)}
    plans = {key: plan for key, plan in plans.items() if isinstance(plan, fb.Plan)}
    changes = {"batch_size": 16, "max_steps": None, **changes}
    return replace(method, **{key: replace(plan, **changes) for key, plan in plans.items()})


def images(sites):
    options = {"clients": 3, "split": fb.IID(), "test_samples": 64, "public_samples": 64}
    noise = {"noise": fb.Symmetric(0.2), "augment": fb.Augment(1)}
    return fb.FederatedData(**sites, public=sites["test"], **options, **noise)


def error(run, reference, untrained):
    """The distance of a run from the reference, as a share of how far the reference has moved."""
    found, expected, initial = map(weights, (run, reference, untrained))
    learned = [key for key in expected if key[1].endswith(("weight", "bias"))]

    def distance(other):
        return torch.cat([(other[key] - expected[key]).flatten() for key in learned]).norm()

    share = float(distance(found) / distance(initial))
    print(f"error {share:.5f}")
    return share


def interrupted_fit(*arguments, **options):
    for _ in range(20):
        try:
            return fit(*arguments, callbacks=[Interruption()], run_dir="interrupted", **options)
        except Interruption:
            continue
    raise AssertionError("The run does not advance.")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", METHODS)
def test_a_method_resumes_and_agrees_with_the_cpu(sites, name, precision):
    data, method = images(sites), with_plans(name)
    untrained = fit(with_plans(name, lr=1e-12), data, CNN)
    run = interrupted_fit(method, data, CNN, trainer={**ON_GPU, "precision": precision})
    assert error(run, fit(method, data, CNN), untrained) < TOLERANCES[precision]


@pytest.mark.parametrize("option", [*OPTIONS.values(), {"privacy": fb.Privacy(secure=True)}])
def test_an_option_of_the_trainer_resumes_and_agrees_with_the_cpu(sites, option):
    data, method = images(sites), with_plans("FedAvg")
    untrained = fit(with_plans("FedAvg", lr=1e-12), data, CNN)
    run = interrupted_fit(method, data, CNN, trainer={"accelerator": "gpu", **option})
    assert error(run, fit(method, data, CNN, trainer=option), untrained) < 0.3


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "network",
    [
        fb.Blueprint("TextBag", pairs=16),
        fb.Blueprint("TextMLP"),
        fb.Blueprint("TextLSTM", hidden=4, bidirectional=True),
        fb.Blueprint("TextLSTM", hidden=4, recurrent_dropout=0.1),
    ],
    ids=repr,
)
def test_a_text_network_has_the_cpus_loss(network, precision):
    write_reviews("reviews.csv")
    data, method = fb.FederatedData("reviews.csv", clients=2), with_plans("FedAvg")
    run = fit(method, data, network, trainer={**ON_GPU, "precision": precision})
    expected = fit(method, data, network).metrics[-1]["loss"]
    assert run.metrics[-1]["loss"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("write", "source"),
    [(write_patients, "rows.csv"), (write_reviews, "rows.csv"), (write_photos, "photos")],
)
def test_the_default_method_trains_and_its_model_is_used(cli, write, source, precision):
    write(source)
    options = f"--trainer.precision {precision} --run_dir run"
    for command in (
        f"fit --data.source {source} --data.clients 2 {options}",
        f"predict run --input {source} --output predictions.csv",
        "audit run --output audit.csv",
    ):
        status, _, message = cli(command)
        assert status == 0, message
    assert read_rows("predictions.csv")


def test_a_network_trains_under_differential_privacy(sites):
    data = fb.FederatedData(**sites, classes=list("0123456789"))
    trainer = {"accelerator": "gpu", "privacy": fb.Privacy(epsilon=50.0)}
    assert fit(fb.FedAvg(fb.Plan(rounds=20)), data, "MLP", trainer=trainer).test_accuracy > 0.2


def test_two_workers_on_a_gpu_agree_with_one(sites):
    command = ["fit", "--data.source", sites["source"], "--method", "FedAvg", "--network", "MLP"]
    command += ["--method.train.rounds", 2]
    runs = {
        "two": ["--trainer.workers_per_device", 2],
        "one": [],
        "untrained": ["--method.train.lr", 1e-12],
    }
    for process in [start(*command, *flags, "--run_dir", name) for name, flags in runs.items()]:
        finish(process)
    assert error(*runs) < 1e-3
