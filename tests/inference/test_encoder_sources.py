"""Where an encoder's files come from, and how a run knows them again."""

import hashlib
import json
import shutil
import socket
import stat
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import fedbeat as fb
from fedbeat.data.inputs.feature_cache import Encoder
from fedbeat.encoders import hub
from fedbeat.encoders.frozen import frozen_encoder
from fedbeat.runs.migration import migrate_data
from tests.pretrained import bert, bertweet, resnet, sentence_model
from tests.runs import finish, fit, start

ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))
FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40


@pytest.fixture
def no_hub(monkeypatch):
    """The Hub is a closed loopback port, and its cache is empty. Gives the retries' waits."""
    waits = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", waits.append)
        hub._hub_outage.cache_clear()
        yield waits
    hub._hub_outage.cache_clear()
    frozen_encoder.cache_clear()


def publish(repository, commit):
    """Put the folder `model` into the Hub's cache, as the repository's latest commit."""
    folder = Path("hub", f"models--{repository.replace('/', '--')}")
    shutil.copytree("model", folder / "snapshots" / commit)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)


def change_weights():
    weights = load_file("model/model.safetensors")
    save_file({name: each + 1 for name, each in weights.items()}, "model/model.safetensors")
    frozen_encoder.cache_clear()


@pytest.mark.parametrize(
    ("make", "name", "repository"),
    [
        (bert, "owner/bert", "owner/bert"),
        (resnet, "timm/tiny", "timm/tiny"),
        (resnet, "test_resnet", "timm/test_resnet.r160_in1k"),
    ],
)
def test_a_cached_model_needs_no_hub_and_a_run_keeps_its_revision(no_hub, make, name, repository):
    data = fb.FederatedData(make(), encoder=name, clients=2)
    publish(repository, FIRST_COMMIT)
    run = fit(ONE_ROUND, data, run_dir="run")
    assert run.data["description"]["encoder"]["name"] == f"{name}@{FIRST_COMMIT}"
    expected = fb.Predictor(run).probabilities(data.source)

    change_weights()
    publish(repository, SECOND_COMMIT)
    shutil.rmtree(".cache")
    np.testing.assert_allclose(fb.Predictor(run).probabilities(data.source), expected, atol=1e-5)
    assert fit(ONE_ROUND, data, run_dir="run").data == run.data
    assert Encoder.find(name, make is bert).name == f"{name}@{SECOND_COMMIT}"
    assert not any(wait >= 1 for wait in no_hub)


def test_a_cached_sentence_model_keeps_its_pooling_without_the_hub(no_hub, caplog):
    bert()
    publish("owner/plain", FIRST_COMMIT)
    sentence_model({"pooling_mode": "cls"})
    publish("owner/sentences", FIRST_COMMIT)
    encoder = Encoder.find("owner/sentences", is_text=True).for_inputs((), None, frozen=True)
    assert encoder.module.settings.poolings == ("cls",) and "no telling" not in caplog.text
    assert not Encoder.find("owner/plain", is_text=True).as_sentence_model
    assert "no telling whether owner/plain" in caplog.text


def test_a_model_that_is_not_cached_is_refused_at_once_with_the_cause(no_hub):
    with pytest.raises(fb.UserError, match=r"not in the cache, and the .* cannot be reached"):
        Encoder.find("owner/bert", is_text=True)
    assert not no_hub


def test_a_model_without_its_tokenizer_is_refused():
    source = bert()
    for path in Path("model").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(fb.UserError, match="files of its tokenizer are missing"):
        fit(ONE_ROUND, fb.FederatedData(source, encoder="model"))


def as_another_processor(monkeypatch):
    """Layers that the files lack are then filled with other numbers."""
    seed = torch.manual_seed
    monkeypatch.setattr(torch, "manual_seed", lambda number: seed(number + 1))
    frozen_encoder.cache_clear()


def test_the_digest_covers_the_stored_weights_and_no_others(monkeypatch):
    bertweet()
    stored = asdict(Encoder.find("model", is_text=True).for_inputs((), None, frozen=True))
    pooler = Encoder(**stored).module.model.pooler.dense.weight
    as_another_processor(monkeypatch)
    assert not Encoder(**stored).module.model.pooler.dense.weight.equal(pooler)
    change_weights()
    with pytest.raises(fb.UserError, match="not those that the run was trained on"):
        _ = Encoder(**stored).module


def encoder_as_stored_by_version_0_2():
    module = frozen_encoder("model", True, None, False)
    tensors = (each.numpy().tobytes() for each in (*module.parameters(), *module.buffers()))
    digest = hashlib.sha256(b"".join(tensors)).hexdigest()[:24]
    encoder = {"name": str(Path("model").absolute()), "shape": [], "size": None, "digest": digest}
    facts = {"format_version": 2, "description": {"edition": 2, "encoder": encoder}}
    return migrate_data(facts, {"holdout": 0.1, "client_test_share": 0})["description"]["encoder"]


def test_an_earlier_digest_over_random_layers_does_not_lock_a_run_to_its_processor(
    monkeypatch, caplog
):
    bertweet()
    stored = encoder_as_stored_by_version_0_2()
    assert Encoder(**stored).module and "Cannot tell" not in caplog.text
    as_another_processor(monkeypatch)
    assert Encoder(**stored).for_inputs((), None, frozen=True).digest == stored["digest"]
    assert "Cannot tell" in caplog.text


def test_an_earlier_digest_of_a_complete_model_still_refuses_other_weights():
    bert()
    stored = encoder_as_stored_by_version_0_2()
    change_weights()
    with pytest.raises(fb.UserError, match="not those that the run was trained on"):
        _ = Encoder(**stored).module


@pytest.mark.slow
def test_a_run_predicts_under_another_cpu_capability(monkeypatch):
    source = bertweet()
    run = fit(ONE_ROUND, fb.FederatedData(source, encoder="model", clients=2), run_dir="run")
    expected = fb.Predictor(run).probabilities(source)
    shutil.rmtree(".cache")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    script = f"import fedbeat; print(fedbeat.Predictor('run').probabilities({source!r}).tolist())"
    output = finish(start(script, program=["-c"]))
    assert "Cannot tell" not in output
    np.testing.assert_allclose(json.loads(output.splitlines()[-1]), expected, atol=1e-4)


def test_cached_features_are_for_their_owner_alone():
    fit(ONE_ROUND, fb.FederatedData(bert(), encoder="model", clients=2, root="cache"))
    (path,) = Path("cache/features").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
