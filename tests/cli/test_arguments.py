import pytest

import fedbeat as fb
from fedbeat.cli.experiment import Experiment


@pytest.mark.parametrize("name", ["FedProx", "BLTM", "fedbeat.BLTM", "{class_path: FedProx}"])
@pytest.mark.parametrize("before", ["--data.source digits", "--config demo"])
def test_another_method_starts_from_its_own_defaults(before, name):
    method, _, _ = Experiment([*before.split(), f"--method={name}"]).parts
    assert method == (fb.FedProx() if "FedProx" in name else fb.BLTM())


def test_a_configs_method_gets_nothing_from_the_default_method(tmp_path):
    (tmp_path / "own.yaml").write_text("{method: FedProx, data: {source: digits}}")
    assert Experiment(["--config", "own.yaml"]).parts[0] == fb.FedProx()


def test_naming_the_configs_own_method_keeps_its_options():
    method, _, _ = Experiment(["--config", "demo", "--method", "FedBeat"]).parts
    assert method == Experiment(["--config", "demo"]).parts[0] != fb.FedBeat()


def test_another_network_starts_from_its_own_defaults():
    flags = "--data.source digits --network SmallCNN --network.dropout 0.5 --network MLP"
    assert Experiment(flags.split()).parts[2].init_args["dropout"] == 0


def test_a_second_config_with_another_method_starts_from_its_defaults(tmp_path):
    (tmp_path / "own.yaml").write_text("method: FedProx")
    assert Experiment(["--config", "demo", "--config", "own.yaml"]).parts[0] == fb.FedProx()


def test_a_callbacks_arguments_are_flags():
    flags = "--trainer.callbacks tests.releases.commands.Stop --trainer.callbacks.after 3"
    (callback,) = Experiment(["--data.source", "digits", *flags.split()]).trainer.callbacks
    assert callback.left == 3


def test_options_never_choose_the_method():
    flags = "--data.source digits --method.joint.rounds 1 --trainer.compress int8"
    assert type(Experiment(flags.split()).parts[0]) is fb.Auto
