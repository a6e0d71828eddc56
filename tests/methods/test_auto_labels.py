"""Auto on several tags a row: tables with missing tags, texts, and a frozen encoder."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import fedbeat as fb
from tests.own import WORDS
from tests.pretrained import bert
from tests.runs import fit

pytestmark = pytest.mark.slow


def join_tags(has_tag, names):
    return ["|".join(np.array(names)[row]) or "|" for row in has_tag]


def test_checks_restore_the_probabilities_of_two_tags_that_are_often_missing():
    random = np.random.default_rng(0)
    inputs = pd.DataFrame(random.normal(size=(1500, 2)).round(2), columns=["x", "y"])
    truth = random.random(inputs.shape) < expit(4 * inputs.to_numpy())
    given = truth & (random.random(truth.shape) < 0.6)
    inputs.assign(label=join_tags(given, ["a", "b"])).to_csv("rows.csv", index=False)
    data = fb.FederatedData("rows.csv", target="labels", clients=2)
    first = fit(fb.Auto(), data, run_dir="first")
    fb.audit(first).write("review.csv", budget=200)
    lines = pd.read_csv("review.csv", dtype=str, keep_default_na=False)
    verdicts = join_tags(truth[lines.row.astype(int)], ["a", "b"])
    lines.assign(corrected=verdicts).to_csv("review.csv", index=False)
    data = replace(data, corrections="review.csv")
    second = fit(fb.Auto(), data, run_dir="second", init_from=first.path)

    before, after = (fb.Predictor(run).probabilities(inputs) for run in (first, second))
    assert before.mean(0) == pytest.approx(given.mean(0), abs=0.02)
    assert after.mean(0) == pytest.approx(truth.mean(0), abs=0.07)


@pytest.mark.parametrize("has_encoder", [False, True])
def test_texts_get_the_tags_of_their_words(has_encoder):
    words = [*WORDS["good"][:2], WORDS["bad"][0]]
    has_word = np.random.default_rng(0).random((300, 3)) < 0.4
    texts = [" ".join([*np.array(words)[row], WORDS["bad"][1]]) for row in has_word]
    tags = join_tags(has_word, ["a", "b", "c"])
    pd.DataFrame({"text": texts, "label": tags}).to_csv("texts.csv", index=False)
    if has_encoder:
        torch.manual_seed(0)
        bert()
    encoder = "model" if has_encoder else None
    data = fb.FederatedData("texts.csv", target="labels", clients=2, encoder=encoder)
    predictions = fb.Predictor(fit(fb.Auto(), data, run_dir="run"))(texts)
    assert [prediction["label"] or "|" for prediction in predictions] == tags
