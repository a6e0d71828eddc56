import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.encoders.frozen import frozen_encoder
from tests import pretrained
from tests.own import write_photos
from tests.pretrained import bert, resnet, vit
from tests.runs import fit

PLAN = fb.Plan(rounds=1, max_steps=1, optimizer="Adam", lr=0.01)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield
    frozen_encoder.cache_clear()


def test_text_features_are_the_mean_state_whatever_the_padding():
    import transformers

    population = load(fb.FederatedData(bert(), encoder="model", clients=1), 0)
    model = transformers.AutoModel.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    for row in range(5):
        states = model(**tokenizer(population.source.x[row], return_tensors="pt")).last_hidden_state
        torch.testing.assert_close(population.pooled.inputs.values[row], states[0].mean(0))


@pytest.mark.parametrize("make", [bert, vit, resnet])
@pytest.mark.slow
def test_a_frozen_encoder_sees_each_sample_once_and_is_exported_too(make):
    source = make()
    run = fit(fb.Auto(correct=False), fb.FederatedData(source, encoder="model", clients=2))
    encoder, calls = fb.Description.from_plain(run.data["description"]).encoder.module, []
    hook = encoder.register_forward_hook(lambda *_: calls.append(1))
    fit(fb.FedAvg(PLAN), fb.FederatedData(source, encoder="model", clients=3), seed=5)
    assert len(fb.Predictor(run)(source)) == len(fb.audit(run).rows)
    assert not calls
    hook.remove()
    assert fb.export(run, "model.onnx").exists()


def test_other_weights_under_the_same_name_are_refused():
    run = fit(fb.FedAvg(PLAN), fb.FederatedData(resnet(), encoder="model", clients=2))
    weights = load_file("model/model.safetensors")
    save_file({name: each + 1 for name, each in weights.items()}, "model/model.safetensors")
    frozen_encoder.cache_clear()
    with pytest.raises(fb.UserError, match="not those that the run was trained on"):
        fb.Predictor(run)(np.zeros((1, 9, 9, 3), np.uint8))


@pytest.mark.parametrize(
    ("make", "name"), [(bert, "embeddings.LayerNorm.bias"), (resnet, "conv1.0.weight")]
)
def test_a_fine_tuned_encoder_starts_pretrained_and_learns_at_a_twentieth(make, name):
    source = make()
    run = fit(fb.FedAvg(PLAN), fb.FederatedData(source, encoder="model", finetune=True, clients=1))
    after = torch.load(run.checkpoint("train"))["state_dict"][f"network.encoder.model.{name}"]
    step = (after - load_file("model/model.safetensors")[name]).abs().max()
    assert step == pytest.approx(0.01 / 20, rel=0.01)  # Adam's first step is the rate itself.
    assert fb.Predictor(run)(source)[0]["label"] in fb.Predictor(run).classes


def test_an_encoder_for_another_kind_of_input_is_explained():
    bert()
    write_photos("photos")
    with pytest.raises(fb.UserError, match=r"the encoder \S*model for this kind of input"):
        load(fb.FederatedData("photos", encoder="model"), 0)


@pytest.mark.parametrize("make", [pretrained.clip, pretrained.masked_autoencoder])
def test_an_encoder_gives_a_sample_one_vector_whatever_is_in_the_cache(make):
    data = fb.FederatedData(make(), clients=2, encoder="model", root="cache")
    run = fit(fb.FedAvg(fb.Plan(rounds=1)), data)
    first = fb.Predictor(run).probabilities(data.source)
    with closing(sqlite3.connect(next(Path("cache").rglob("*.sqlite")))) as store, store:
        store.execute("UPDATE vectors SET value = randomblob(length(value))")
    np.testing.assert_allclose(fb.Predictor(run).probabilities(data.source), first, atol=1e-5)


def test_a_size_that_the_encoder_cannot_take_is_named():
    data = fb.FederatedData(pretrained.vit(), clients=2, encoder="model", image_size=3)
    with pytest.raises(fb.UserError, match="for images of 3 pixels"):
        fit(fb.FedAvg(), data)


def test_following_the_notes_of_an_export_gives_what_predict_gives():
    data = fb.FederatedData(pretrained.bert(), clients=2, encoder="model")
    run = fit(fb.FedAvg(fb.Plan(rounds=1)), data)
    session = onnxruntime.InferenceSession(fb.export(run, "out/model.onnx"))
    notes = json.loads(Path("out/model.json").read_text())
    tokenizer = tokenizers.Tokenizer.from_file(f"out/{notes['preprocessing']['tokenizer_file']}")
    for example in notes["examples"]:
        assert [each + 1 for each in tokenizer.encode(example["text"]).ids] == example["input"]
        (found,) = session.run(None, {"input": np.array([example["input"]])})
        expected = fb.Predictor(run).probabilities([example["text"]])
        np.testing.assert_allclose([*found, example["probabilities"]], [*expected] * 2, atol=1e-4)
