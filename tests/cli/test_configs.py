"""Every shipped config runs for a few steps, on small files in the published formats."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import fedbeat as fb
from fedbeat.cli import demo
from fedbeat.cli.comparison_file import ComparisonFile
from fedbeat.cli.configs import SHIPPED
from fedbeat.cli.experiment import Experiment
from fedbeat.data.readers.named import TORCHVISION
from tests.published import write_glove, write_sentiment140, write_set

PLANS = {
    "FedAvg": ["train"],
    "FedCorr": ["identify", "finetune", "train"],
    "FedELC": ["warmup", "train"],
    "FedNoRo": ["warmup", "train"],
    "FedBeat": ["warmup", "estimate", "correct"],
    "FedMD": ["public", "private", "collaborate", "digest", "pooled"],
}
EVERYTHING = [path.relative_to(SHIPPED).as_posix() for path in sorted(SHIPPED.rglob("*.yaml"))]
COMPARISONS = [name for name in EVERYTHING if name.startswith("compare/")]
# These take long, and differ little from one that is always run.
SLOW = re.compile(r"paper/(?!cifar10_iid_idn30|svhn_noniid_idn50)|fedmd_cifar|fedmd_letters_batch")
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * bool(SLOW.match(name)))
    for name in EVERYTHING
    if name not in COMPARISONS
]


def shrunk(config, root, monkeypatch):
    """Write the data that the config names, and return the flags that cut it down."""
    data, method = config["data"], config["method"]["class_path"]
    flags = [f"--data.root {root} --data.test_samples 4"]
    for name in {data["source"].removesuffix("_merged"), data.get("public")} & set(TORCHVISION):
        _, labels = write_set(name, root, monkeypatch, count=200)
    if data["source"].endswith(".csv"):
        write_sentiment140(root / data["source"])
        write_glove(root / "glove.twitter.27B.25d.txt")
    else:
        participants = len(config["method"].get("init_args", {}).get("participants", [0, 0]))
        flags.append(f"--data.clients {participants} --data.samples_per_client 1")
    if "SomeClasses" in str(data):
        flags.append("--data.samples_per_client 4")
    if "DirichletByClass" in str(data):
        flags.append("--data.samples_per_client 20 --data.split.min_samples 2")
    if "Given" in str(data):
        torch.save({"worse_label": (labels + 1) % 10}, data["noise"]["init_args"]["path"])
    flags += [f"--method.{plan}.rounds 1 --method.{plan}.max_steps 1" for plan in PLANS[method]]
    if method == "FedBeat":
        flags.append("--method.threshold 0 --method.ensemble 1")
    if method == "FedMD":
        flags.append("--method.alignment 4")
    return flags


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_shipped_config_runs(name, cli, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: [path.unlink() for path in tmp_path.rglob("*.ckpt")])
    flags = shrunk(yaml.safe_load((SHIPPED / name).read_text()), tmp_path, monkeypatch)
    status, _, error = cli("fit --config", name, *flags, "--run_dir run")
    assert status == 0, error
    assert "left out" not in error
    summary = fb.Run("run").summary
    assert summary["finished"]
    assert 0 <= summary["test_accuracy"] <= 1


@pytest.mark.parametrize("name", COMPARISONS)
@pytest.mark.slow
def test_each_method_and_each_setting_of_a_shipped_comparison_is_valid(name):
    flags = ComparisonFile.read(SHIPPED / name).flags
    first = next(iter(flags))
    cells = [Experiment(own) for key, own in flags.items() if set(key) & set(first)]
    assert len({repr((cell.parts, cell.trainer.recorded)) for cell in cells}) == len(cells)


@pytest.mark.slow
def test_the_demo_ends_with_a_table_and_a_report(cli, monkeypatch):
    shorter = ["--network=MLP", "--data.clients=2"]
    monkeypatch.setattr(demo, "run_file", partial(demo.run_file, seeds=[1], overrides=shorter))
    status, output, error = cli("demo")
    assert status == 0, error
    assert all(name in output for name in ("FedAvg", "FedBeat", "JointTransition", " to "))
    assert output.split()[-1] == Path("runs/demo/report.html").absolute().as_uri()
    assert Path("runs/demo/report.html").exists()


def test_configs_are_listed_and_a_users_own_file_comes_first(cli):
    assert "paper/cifar10_iid_idn30" in cli("configs")[1]
    assert "source: digits" in cli("configs demo")[1]
    Path("demo.yaml").write_text("mine")
    assert cli("configs demo.yaml")[1] == "mine"
