import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

import fedbeat as fb
from tests.runs import ROOT, assert_same_weights, contents, finish, fit, small_fedbeat, start

QUICK = (
    "--data.source digits --data.clients 3 --data.samples_per_client 60 --method FedBeat "
    "--method.threshold 0.1 "
    "--method.ensemble 2 --method.warmup.rounds 2 --method.estimate.rounds 2 "
    "--method.correct.rounds 2 --network MLP --trainer.accelerator cpu"
)


def test_stage_commands_need_only_the_run_dir_and_equal_fit(cli):
    assert cli("warmup", QUICK, "--run_dir parts")[0] == 0
    for command in ("extract", "estimate", "correct"):
        assert cli(command, "--run_dir=parts")[0] == 0
    status, table, progress = cli("fit", QUICK, "--run_dir whole")
    assert status == 0
    assert f"{fb.Run('whole').test_accuracy:.1%}" in table
    assert "Step 4 of 4, training through the label noise" in progress
    assert_same_weights("parts", "whole")


def test_fedmds_phases_are_commands_and_default_to_fedmd(cli):
    data = (
        "--data.source digits --data.clients 2 --data.samples_per_client 20 --data.public_share 0.1"
    )
    assert cli("public", data, "--network MLP --method.collaborate.rounds 1 --run_dir run")[0] == 0
    for command in ("private", "collaborate", "control", "pooled"):
        assert cli(command, "--run_dir run")[0] == 0
    assert fb.Run("run").finished == ["public", "private", "collaborate", "control", "pooled"]
    assert f"{fb.Run('run').test_accuracy:.1%}" in cli("test run")[1]


def test_from_run_brings_its_config(cli):
    cli("warmup", QUICK, "--run_dir first")
    assert cli("extract --from_run first --run_dir second --method.threshold 0.12")[0] == 0
    assert fb.Run("second").details("extract")["settings"]["threshold"] == 0.12


def test_the_config_of_a_run_from_python_gives_the_same_run_anywhere(cli, sites, monkeypatch):
    data = fb.FederatedData("sites.npz", noise=fb.PairFlip(0.1), split=fb.Dirichlet(2.0), clients=3)
    method = small_fedbeat(head=fb.Blueprint(fb.LowRankHead, rank=2))
    first = fit(
        method, data, fb.Blueprint("MLP", hidden=[9]), seed=4, run_dir=Path("run").absolute()
    )
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert cli("fit --config ../run/config.yaml --run_dir again --trainer.accelerator cpu")[0] == 0
    assert_same_weights(first, "again")
    assert cli("fit --config ../run/config.yaml --run_dir ../run")[0] == 0


def test_test_scores_a_run_or_a_stage_on_any_test_data_and_writes_nothing(cli, sites):
    cli("fit", QUICK, "--run_dir run")
    before, stages = contents("run"), fb.Run("run").summary["stages"]
    assert f"{stages['correct']['test_accuracy']:.1%}" in cli("test run")[1]
    assert f"{stages['warmup']['test_accuracy']:.1%}" in cli("test run --stage warmup")[1]
    blank = np.zeros((10, 8, 8), np.uint8)
    np.savez("blank.npz", x=blank, y=np.arange(10))
    assert "10.0%" in cli("test run --data.test blank.npz")[1]
    assert contents("run") == before


def test_a_users_own_network_method_and_callback_are_found_by_class_path(cli):
    network = "--network tests.toys.ViewingNetwork --network.width 3"
    callback = '--trainer.callbacks+={"class_path":"tests.runs.Wiretap"}'
    assert cli("fit", QUICK, network, callback, "--run_dir run")[0] == 0
    module = fb.CorrectedClassifier.load_from_checkpoint("run/correct/final.ckpt")
    assert module.network.conv.out_channels == 3
    assert cli("fit --data.source digits --method tests.toys.Ledger --run_dir toy")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --data.source digits --method.thresold 0.5", "thresold"),
        ("fit --data.source digits --epochs 3", "--epochs"),
        ("fit --data.source digits --method Fedbet", "FedBeat"),
        ("fit --data.source digits --network Resnet", "ResNet18"),
        ("fit --data.source digits --network TextLSTM", "does not run on images"),
        ("warmup --data.source digits --method.threshold 1.5", "threshold must be between 0 and 1"),
        ("fit --data.source digits --method.warmup.rounds 0", "rounds must be at least 1"),
        ("fit --data.source digits --method.warmup.optimizer Adamm", "torch.optim.Adamm"),
        ("warmup --data.source digits --method.head Dense", "Cannot find the class Dense"),
        ("fit --data.source digits --data.noise Symmetric --data.noise.rate 30", "between 0 and 1"),
        ("fit --data.source digits --data.clients 2000", "2000 clients need at least 2000 samples"),
        ("fit --data.source digits --trainer.precision 8", "precision must be"),
        ("fit --data.source digits --trainer.accelerator abacus", "abacus"),
        ("fit --data.source digits --trainer.callbacks ModelCheckpoint", "Fabric callback"),
        ("fit --trainer.callbacks.after 3", "CLASS_PATH before"),
        ("fit --data.source digits --method.tilt 0", "--method JointTransition"),
        ("fit --data.source nowhere.npz", "no file or folder nowhere.npz"),
        ("fit --config nowhere.yaml", "no config nowhere.yaml"),
        ("fit", "data.source"),
        ("estimate --data.source digits --run_dir run", "comes after warmup and extract"),
        ("warmup --data.source digits --method FedAvg", "no stage 'warmup'"),
        ("correct --from_run nowhere", "not a run folder"),
        ("test nowhere", "not a run folder"),
    ],
)
def test_a_mistake_ends_with_status_2_and_a_few_lines_and_writes_nothing(cli, arguments, message):
    status, output, error = cli(arguments)
    assert (status, output) == (2, "")
    assert message in error
    assert len(error.splitlines()) <= 8
    assert not list(Path().iterdir())


def test_help_and_print_config_come_from_the_signatures(cli):
    short = cli("fit --help")[1]
    assert len(short.splitlines()) < 60 and "--data.source" in short and "ReLU" not in short
    assert "--data.samples_per_client" in cli("fit --data.help")[1]
    assert "--trainer.server_lr" in cli("fit --trainer.help")[1]
    assert "The confidence, τ, that a pseudo-label needs" in cli("fit --method.help FedBeat")[1]
    printed = yaml.safe_load(cli("fit --config demo --method.ensemble 3 --print_config")[1])
    assert printed["method"]["init_args"]["ensemble"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_ctrl_c_on_two_devices_prints_a_command_that_goes_on_and_wandb_ran_once(cli, strategy):
    signal = "{class_path: tests.runs.Signal, init_args: {stage: correct, round: 2, task: train, name: SIGINT}}"  # noqa: E501
    flags = ["--trainer.devices=2", "--trainer.logger=true", f"--trainer.callbacks=[{signal}]"]
    flags.append(f"--trainer.strategy={strategy}")
    output = finish(start("fit", *QUICK.split(), *flags), status=130)
    assert "Traceback" not in output
    again = [each for each in shlex.split(output.rpartition("To go on:")[2]) if each not in flags]
    assert again[0] == "fedbeat"
    (run,) = Path("runs").iterdir()
    assert len(list(run.glob("wandb/offline-run-*"))) == 1

    status, _, progress = cli(*again[1:])
    assert (status, progress) == (0, "Step 4 of 4, training through the label noise.\n")
    cli("fit", QUICK, "--run_dir whole")
    assert_same_weights(run, "whole")


def test_the_package_and_its_help_import_no_torch():
    code = (
        "import sys, fedbeat; from fedbeat.cli.main import main; fedbeat.Run\n"
        "try: main(['--help'])\n"
        "finally: assert not {'torch', 'wandb'} & set(sys.modules)"
    )
    assert "warmup" in finish(start(program=["-c", code]))


def test_the_wheel_holds_the_configs_and_finds_them(tmp_path, monkeypatch):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    monkeypatch.chdir("site")
    code = "from fedbeat.cli.configs import find_config as f; print(f('configs/paper/svhn_iid_idn30.yaml'))"  # noqa: E501
    found = finish(start(program=["-c", code])).strip()
    assert Path(found) == tmp_path / "site/fedbeat/configs/paper/svhn_iid_idn30.yaml"
