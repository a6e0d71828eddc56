"""Models of sentence-transformers, whose expected vectors are worked out from the token states."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch

import fedbeat as fb
from fedbeat.data.inputs.feature_cache import Encoder, compute_features
from tests.own import WORDS
from tests.pretrained import bert, bertweet, sentence_model
from tests.runs import fit

GOOD, BAD = WORDS["good"], WORDS["bad"]
TEXTS = [GOOD[0], " ".join(BAD), " ".join(GOOD * 9)]
ONE_ROUND = fb.FedAvg(fb.Plan(rounds=1))


def features_of(texts):
    encoder = Encoder.find("model", is_text=True).for_inputs((), None, frozen=True)
    tokens = encoder.tokenizer(fb.Text())(texts)
    return compute_features(tokens, torch.arange(len(texts)), encoder, "cache").values


def states_of(texts, **options):
    """Each text's last states [L, F], from transformers alone and without padding."""
    import transformers

    model = transformers.AutoModel.from_pretrained("model").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    ids = (torch.tensor([tokenizer.encode(text, **options)]) for text in texts)
    return [model(each).last_hidden_state[0] for each in ids]


def mean_weighted_by_position(states):
    positions = torch.arange(1.0, len(states) + 1)
    return positions @ states / positions.sum()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode_weightedmean_tokens": True}, mean_weighted_by_position),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda s: s.sum(0) / len(s) ** 0.5),
        ({"pooling_mode": ["mean", "max"]}, lambda s: torch.cat([s.mean(0), s.amax(0)])),
    ],
)
def test_tokens_are_pooled_as_the_model_says(pooling, pool):
    bert()
    sentence_model(pooling)
    expected = torch.stack([pool(states) for states in states_of(TEXTS)])
    torch.testing.assert_close(features_of(TEXTS), expected)


@pytest.mark.parametrize(("pools_prompt", "first"), [(True, 0), (False, 3)])
def test_the_prompt_the_length_and_the_last_layers_apply(pools_prompt, first):
    bert()
    prompt = f"{BAD[0]} {BAD[1]} "  # With [CLS], three tokens.
    pooling = {"pooling_mode": "mean", "include_prompt": pools_prompt}
    sentence_model(pooling, ["Dense", "Normalize"], prompt, max_seq_length=9)
    states = states_of([prompt + text for text in TEXTS], truncation=True, max_length=9)
    dense = torch.stack([(2 * each[first:].mean(0)[:4] + 1).tanh() for each in states])
    torch.testing.assert_close(features_of(TEXTS), dense / dense.norm(dim=1, keepdim=True))


def test_a_layer_that_cannot_be_run_is_refused_with_a_remedy_that_works():
    bert()
    sentence_model({"pooling_mode": "mean"}, ["LSTM"])
    with pytest.raises(fb.UserError, match=r"the layer 2_LSTM, .* without modules\.json"):
        features_of(TEXTS)
    Path("model/modules.json").unlink()
    assert features_of(TEXTS).shape == (3, 8)


@pytest.mark.parametrize("finetune", [False, True])
def test_a_stored_run_keeps_the_mean_that_it_was_trained_with(finetune):
    """Version 0.2.0 did not look at these files, so its runs are like one made without them."""
    data = fb.FederatedData(bert(), encoder="model", finetune=finetune, clients=2)
    run = fit(ONE_ROUND, data, run_dir="run")
    stored = json.loads(Path("run/data.json").read_text())
    del stored["description"]["encoder"]["digest_version"]
    for part in ("encoder", "tokenizer"):
        del stored["description"][part]["as_sentence_model"]
    Path("run/data.json").write_text(json.dumps(stored))
    probabilities, audit = fb.Predictor("run").probabilities(TEXTS), fb.audit(run).rows

    sentence_model({"pooling_mode": "cls"}, ["Dense"], f"{BAD[0]} ", max_seq_length=4)
    shutil.rmtree(".cache", ignore_errors=True)
    np.testing.assert_allclose(fb.Predictor("run").probabilities(TEXTS), probabilities, atol=1e-6)
    assert fb.audit("run").rows == audit
    later = [fit(ONE_ROUND, data, **given) for given in ({"run_dir": "run"}, {"init_from": "run"})]
    fresh = fit(ONE_ROUND, data)
    encoders = [each.data["description"]["encoder"] for each in (*later, fresh)]
    assert [each.get("as_sentence_model", False) for each in encoders] == [False, False, True]


def test_a_fine_tuned_sentence_model_trains_its_layers_and_is_not_normalised():
    data = fb.FederatedData(bert(), encoder="model", finetune=True, clients=1)
    sentence_model({"pooling_mode": "cls"}, ["Dense", "Normalize"])
    run = fit(ONE_ROUND, data)
    network = fb.NoisyClassifier.load_from_checkpoint(run.checkpoint("train")).network.eval()
    (dense,) = network.encoder.layers
    assert not dense[0].bias.equal(torch.ones(4))
    assert fb.Predictor(run).probabilities(TEXTS).shape == (3, 2)


def test_a_tokenizer_in_python_works_and_cuts_where_the_positions_end():
    bertweet()
    states = states_of(TEXTS, truncation=True, max_length=16)  # Positions 2 to 17.
    torch.testing.assert_close(features_of(TEXTS), torch.stack([each.mean(0) for each in states]))


@pytest.mark.slow
def test_the_export_of_a_model_with_a_prompt_gives_what_predict_gives():
    data = fb.FederatedData(bert(), clients=2, encoder="model")
    pooling = {"pooling_mode": ["cls", "lasttoken", "max"], "include_prompt": False}
    sentence_model(pooling, ["Normalize"], f"{BAD[0]} ", max_seq_length=9)
    run = fit(ONE_ROUND, data)
    session = onnxruntime.InferenceSession(fb.export(run, "out.onnx"))
    steps = json.loads(Path("out.json").read_text())["preprocessing"]
    tokenizer = tokenizers.Tokenizer.from_file(steps["tokenizer_file"])
    for text, expected in zip(TEXTS, fb.Predictor(run).probabilities(TEXTS), strict=True):
        ids = np.array([tokenizer.encode(steps["prompt"] + text).ids]) + 1
        np.testing.assert_allclose(session.run(None, {"input": ids})[0][0], expected, atol=1e-4)


@pytest.mark.slow
def test_the_export_of_a_tokenizer_in_python_names_it():
    run = fit(ONE_ROUND, fb.FederatedData(bertweet(), clients=2, encoder="model"))
    fb.export(run, "out.onnx")
    steps = json.loads(Path("out.json").read_text())["preprocessing"]
    assert "AutoTokenizer" in steps["steps"] and "tokenizer_file" not in steps
    assert (steps["tokenizer"], steps["max_tokens"]) == ("model", 16)
