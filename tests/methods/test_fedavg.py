from statistics import median

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.data.readers.dispatch import read
from tests.published import write_sentiment140
from tests.runs import Wiretap, assert_same_weights, fit


def test_the_reported_accuracy_is_that_of_the_checkpoint(sites):
    run = fit(fb.FedAvg(fb.Plan(rounds=2)), fb.FederatedData(**sites))
    test, description = read(sites["test"]), fb.Description.from_plain(run.data["description"])
    module = fb.NoisyClassifier.load_from_checkpoint(run.checkpoint("train")).eval()
    right = module(description.prepare(torch.from_numpy(test.x))).argmax(1).numpy() == test.y
    assert run.test_accuracy == right.mean()
    recall = [right[test.y == label].mean() for label in range(10)]
    assert run.details("train")["arrays"]["class_recall"] == pytest.approx(recall)


def test_keep_best_hands_over_the_round_that_agrees_most_with_held_out_labels(sites):
    data = fb.FederatedData(**sites, noise=fb.Symmetric(0.6), holdout=0.3)
    run = fit(fb.FedAvg(fb.Plan(rounds=12, epochs=5, lr=0.05), keep_best=True), data, "MLP")
    best = max(reversed(run.metrics), key=lambda row: row["holdout_agreement"])
    assert run.summary["stages"]["train"]["chosen_round"] == best["round"] < 12
    assert run.test_accuracy == best["test_accuracy"]


def test_fedprox_is_fedavg_at_zero_and_holds_clients_back_above(sites):
    data, plan = fb.FederatedData(**sites), fb.Plan(rounds=1, epochs=3)
    assert_same_weights(fit(fb.FedProx(plan, proximal=0), data), fit(fb.FedAvg(plan), data))
    drifts = []
    for proximal in (0, 10):
        tap, name = Wiretap(), "network.head.weight"
        fit(fb.FedProx(plan, proximal=proximal), data, callbacks=[tap])
        _, sent, reply = tap.of("train", "train")[0]
        drifts.append((reply.tensors[name] - sent.tensors[name]).norm())
    assert drifts[1] < drifts[0] / 2


def test_all_methods_start_from_the_same_weights_within_a_seed(sites):
    first = []
    for method, stage in [(fb.FedAvg(fb.Plan(1)), "train"), (fb.FedBeat(fb.Plan(1)), "warmup")]:
        tap = Wiretap()
        fit(method, fb.FederatedData(**sites), callbacks=[tap], stage=stage)
        first.append(tap.of(stage, "train")[0][1].tensors)
    torch.testing.assert_close(*first, rtol=0, atol=0)


def test_leafs_baseline_makes_a_client_of_each_user_and_reports_their_median(tmp_path):
    path = write_sentiment140(tmp_path / "tweets.csv", count=600, users=150)
    _, tweets = np.unique(read(str(path)).fields["user"], return_counts=True)
    data = fb.FederatedData(path, split=fb.ByField("user", 4), client_test_share=0.2, holdout=0)
    plan = fb.Plan(rounds=2, participation=0.2, lr=0.5)
    run = fit(fb.FedAvg(plan), data, fb.Blueprint("TextBag", pairs=0))
    stage = run.summary["stages"]["train"]
    accuracies = [own["client_accuracy"] for own in stage["clients"].values()]
    assert len(accuracies) == (tweets >= 4).sum()
    assert stage["median_client_accuracy"] == median(accuracies)
    assert stage["client_accuracy"] == pytest.approx(stage["test_accuracy"])
    assert not any(name.startswith("client/") for name in run.metrics[-1])
