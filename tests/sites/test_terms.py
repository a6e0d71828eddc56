"""What is checked without any connection."""

import json
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from fedbeat.cli.configs import SHIPPED
from fedbeat.cli.experiment import Experiment
from fedbeat.settings import plain
from fedbeat.sites import wire
from fedbeat.sites.classes import agree_on_classes
from fedbeat.sites.keys import load_public_keys, make_keys
from fedbeat.sites.terms import require_trusted
from fedbeat.sites.transport import are_valid_metrics


def test_a_site_may_lack_a_class_but_not_have_one_alone():
    held = {"a": ["2", "10"], "b": ["2", "10", "x"], "c": ["10", "x"]}
    assert agree_on_classes(held, None) == ["2", "10", "x"]
    held["c"].append("X")
    with pytest.raises(fb.UserError, match="only site c has 'X'"):
        agree_on_classes(held, None)
    assert agree_on_classes(held, ["X", 0]) == ["X", "2"]


@pytest.mark.parametrize("name", ["demo", "fedmd_letters", "paper/cifar10_iid_idn30"])
def test_the_shipped_configs_are_trusted(name):
    method, _, network = Experiment(["--config", str(SHIPPED / f"{name}.yaml")]).parts
    options = plain([method, network])
    require_trusted(options, [])
    with pytest.raises(fb.UserError):
        require_trusted(json.loads(json.dumps(options).replace('"fedbeat.', '"other.')), [])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"class_path": "subprocess.Popen"}, "subprocess.Popen"),
        ({"class_path": "Linear"}, "Linear"),
        ({"class_path": "fedbeat.cli.main.main"}, "fedbeat.cli.main.main"),
        ({"class_path": "fedbeat.Predictor"}, "fedbeat.Predictor"),
        ({"train": {"optimizer": "os.system"}}, "os.system"),
        ({"participants": [{"network": "pkg:Net"}]}, "pkg:Net"),
        ({"train": "/etc/plan.yaml"}, "/etc/plan.yaml"),
        ({"glove": "secrets"}, "secrets"),
        ({"loss.class_path": "x"}, "loss.class_path"),
    ],
)
def test_any_other_class_or_file_needs_the_sites_own_word(options, text):
    with pytest.raises(fb.UserError, match=f"--allow {text}"):
        require_trusted(options, [])
    require_trusted(options, [text])


def test_every_type_of_tensor_crosses_unchanged():
    tensors = {str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in wire.DTYPES}
    tensors |= {"single": torch.tensor(3), "turned": torch.rand(2, 3).T}
    sent = fb.Message(
        {**tensors, "again": tensors["torch.bool"], "empty": torch.empty(0, 4)}, {"é": [1, None]}
    )
    arrived = wire.from_bytes(wire.to_bytes(sent))
    torch.testing.assert_close(arrived.tensors, sent.tensors, rtol=0, atol=0)
    assert arrived.scalars == sent.scalars


@pytest.mark.parametrize("size", [-3, 0, 5, 20])
def test_a_garbled_message_is_refused(size):
    with pytest.raises(wire.MalformedMessage):
        wire.from_bytes(wire.to_bytes(fb.Message({"w": torch.ones(4)}))[:size])


def test_only_counts_pass_for_metrics():
    assert are_valid_metrics({"loss": [1.5, 3], "n": [2, None], "rows": [[[1, 2]], [[3]]]})
    for odd in (None, [], {"a": 1}, {"a": ["x", 1]}, {"a": [None, 1]}, {"a": [1, [1, 2]]}):
        assert not are_valid_metrics(odd)


def test_keys_are_private_and_never_replaced():
    make_keys(Path("keys"), ["north", "south"], ["example.org"])
    assert list(load_public_keys(Path("keys/coordinator"))) == ["north", "south"]
    assert {path.stat().st_mode & 0o777 for path in Path("keys").rglob("*.key")} == {0o600}
    with pytest.raises(fb.UserError, match="never replaced"):
        make_keys(Path("keys"), ["north"], ["example.org"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve --sites 2 --address 0.0.0.0:9092", "needs TLS and site keys"),
        ("join --address 192.0.2.1:9092", "needs TLS and site keys"),
        ("serve --sites 2 --address 9092", "HOST:PORT"),
        ("serve", "--sites"),
        ("serve --sites 2 --keys nowhere", "lacks server.crt"),
        ("serve --sites 2 --method Pooled", "all sites' samples"),
        ("serve --sites 2 --method TrueLabels", "true labels"),
        ("serve --sites 2 --method Oracle", "true transition"),
        ("serve --sites 2 --method FedMD --method.with_pooled true", "with_pooled false"),
        ("serve --sites 1", "No sum can hide"),
        ("serve --sites 3 --trainer.merge median", "with --trainer.privacy.secure false"),
        ("serve --sites 3 --method FedCorr", "with --trainer.privacy.secure false"),
        ("join --data.source sites.npz", "several clients: east, north"),
        ("keys ../north", "cannot name a site"),
    ],
)
def test_a_mistake_is_refused_before_anything_listens(sites, cli, command, message):
    status, _, error = cli(command)
    assert (status, message in error) == (2, True), error
    assert not Path("runs").exists()


def test_a_site_accepts_the_optimiser_that_a_checkpoint_names():
    require_trusted(plain(fb.Plan(optimizer="AdamW").optimizer_blueprint()), [])
